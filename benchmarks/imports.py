"""Times `import hostglobal` and `hostglobal --help` beside `import jax`, each in a new Python.

Each should take under a third of the time. Run it as `python -m benchmarks.imports`.
"""

import resource
import statistics
import subprocess
import sys

COMMANDS = {
    "import jax": ["-c", "import jax"],
    "import hostglobal": ["-c", "import hostglobal"],
    "hostglobal --help": ["-m", "hostglobal", "--help"],
}


def seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def seconds_of(arguments):
    """The processor time of one Python, from its start to its exit."""
    before = seconds_of_children()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return seconds_of_children() - before


def main(rounds=5):
    samples = {name: [] for name in COMMANDS}
    for _ in range(rounds):  # in turns, so that a noisy machine treats them alike
        for name, arguments in COMMANDS.items():
            samples[name].append(seconds_of(arguments))

    of_jax = statistics.median(samples["import jax"])
    for name, seconds in samples.items():
        median = statistics.median(seconds)
        print(f"{name:<20}{1000 * median:>6.0f} ms{median / of_jax:>7.2f} of import jax")


if __name__ == "__main__":
    main()
