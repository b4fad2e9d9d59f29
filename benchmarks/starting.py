"""How soon a `Rolling` starts, from raw Parquet and an empty cache, beside Zephon and litdata.

Every sample is a new process, with a new home, cache and folder of files. starting_runs.py is what
it runs, and starting_setup.py makes the corpus and installs the peers. A *report* is what one such
process found: for the most part, the seconds from its launch to each event.
"""

import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import starting_setup as setup
from benchmarks.starting_runs import STEP_SECONDS
from benchmarks.timing import compare

FILES = 200
SMALL_FILE = 4_500_000  # characters
LARGE_FILE = 500_000_000
TOKENS = 10_000_000
DEFAULT_FILES = {"files": 16}

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "JAX_PLATFORMS": "cpu",
}


@dataclasses.dataclass
class Contender:
    """A loader of starting_runs.py, where to run it, and the settings among which its best is."""

    loader: str
    python: str | Path
    settings: list[dict]
    tokenizers: str | Path = ""  # a folder with a version other than its environment's


def zephon_setting(runner, threads, fetched_at_once, shuffle):
    return {
        "runner": runner,
        "threads": threads,
        "fetched_at_once": fetched_at_once,
        "shuffle": shuffle,
    }


ZEPHON_SETTINGS = [
    zephon_setting("inline", 1, 64, "block"),
    zephon_setting("inline", 1, 1024, "block"),
    zephon_setting("threads", 2, 1024, "block"),
    zephon_setting("threads", 2, 1024, "file"),
]
LITDATA_SETTINGS = [
    {"library": library, "lanes": count, "threads": count}
    for library in ("tokenizers", "fastokens", "tuetoken")
    for count in (1, 2)
]

OURS = {
    "files=16": Contender("hostglobal", sys.executable, [DEFAULT_FILES]),
    "its best": Contender("hostglobal", sys.executable, [{"files": n} for n in (1, 2, 5)]),
}
OURS_ON_OLD_TOKENIZERS = Contender(
    "hostglobal", sys.executable, [{"files": 1}], setup.OLD_TOKENIZERS
)
PEERS = {
    "Zephon": Contender("zephon", setup.ZEPHON / "bin/python", ZEPHON_SETTINGS),
    "Zephon, adapted to tokenizers 1.0": Contender(
        "zephon", setup.ZEPHON / "bin/python", ZEPHON_SETTINGS, setup.NEW_TOKENIZERS
    ),
    "litdata": Contender("litdata", setup.LITDATA / "bin/python", LITDATA_SETTINGS),
}


def launch(corpus, paths, contender, setting, **job):
    """Runs a job on some files, checks its rows, and gives its report, with those as `batches`."""
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as name:
        # A peer may leave an index beside the files, so each run has its own links to them.
        folder = Path(name)
        (folder / "corpus").mkdir()
        for number, path in enumerate(paths):
            os.link(path, folder / "corpus" / f"{number:05}.parquet")

        environment = os.environ | QUIET | {"PYTHONPATH": str(contender.tokenizers)}
        environment |= dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME"], name)
        environment["HOSTGLOBAL_CACHE"] = f"{name}/cache"
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # pip has compiled the peers
        job |= {
            "loader": contender.loader,
            "setting": setting,
            "folder": name,
            "corpus": f"{name}/corpus",
            "tokenizer": corpus.tokenizer_path,
            "launched_at": time.monotonic(),
        }
        command = [contender.python, "-m", "benchmarks.starting_runs", json.dumps(job)]
        ended = subprocess.run(
            command, cwd=setup.ROOT, env=environment, capture_output=True, text=True, check=False
        )
        if ended.returncode:
            raise RuntimeError(f"{contender.loader} failed with {setting}:\n{ended.stderr}")

        batches = dict(np.load(folder / "batches.npz"))
        corpus.check(batches)
        return json.loads((folder / "report.json").read_text()) | {"batches": batches["inputs"]}


def in_turns(launchers, rounds):
    """Each launcher's reports. As in timing.py, each round starts with another."""
    reports = {name: [] for name in launchers}
    for number in range(rounds):
        for name in np.roll(list(launchers), number).tolist():
            reports[name].append(launchers[name]())
    return reports


def values(reports, event):
    return np.array([report[event] for report in reports])


def after_imports(reports, event):
    return values(reports, event) - values(reports, "imports")


def race(work, corpus, paths, contenders, rounds, *, target, **job):
    """The time to the first batch, or to some `tokens`, with each contender at its best setting."""
    event = "tokens" if "tokens" in job else "first batch"
    tries = 1 if "tokens" in job else 3  # of each setting. A short time is a noisy one
    launchers = {}
    figures = []
    for name, contender in contenders.items():
        choices = [
            functools.partial(launch, corpus, paths, contender, setting, **job)
            for setting in contender.settings
        ]
        best = 0
        if len(choices) > 1:
            # Imports are left out of the choice, since they differ between settings mostly by luck.
            seconds = [
                after_imports([choice() for _ in range(tries)], event).min() for choice in choices
            ]
            best = np.argmin(seconds)
            tried = [f"{setting} {s:.2f} s" for setting, s in zip(contender.settings, seconds)]
            figures.append(f"{work}, {name}: {contender.settings[best]}, of {'; '.join(tried)}")
        launchers[name] = choices[best]
    reports = in_turns(launchers, rounds)

    results = []
    for counted, seconds_of in {"with imports": values, "after imports": after_imports}.items():
        samples = {name: seconds_of(reports[name], event) for name in reports}
        for ours in contenders:
            if ours not in PEERS:
                targets = dict.fromkeys(PEERS, target if ours == "its best" else None)
                results += compare(f"{work}, {counted}, at {ours}", samples, targets, ours)
    return results, figures


def on_large_files(corpus, rounds):
    """A default wave of these takes minutes, so it is timed once, and not beside the others."""
    paths = setup.multiplied(corpus.write_files(1, LARGE_FILE), DEFAULT_FILES["files"])
    contenders = {"files=1": Contender("hostglobal", sys.executable, [{"files": 1}]), **PEERS}
    work = "the first batch from files of 500 MB"
    results, figures = race(work, corpus, paths, contenders, rounds, target=None)

    report = launch(corpus, paths, OURS["files=16"], DEFAULT_FILES)
    figures.append(
        f"{work} takes {report['first batch']:.1f} s at files=16, with {report['imports']:.1f} s "
        f"of imports, and {report['peak']:.0f} MiB"
    )
    return results, figures


def on_ten_times_the_files(corpus, paths, rounds):
    """A run that stops in its third wave, and a restore of its state on an empty cache."""

    def stop_and_restore(paths):
        start = functools.partial(launch, corpus, paths, OURS["files=16"], DEFAULT_FILES)
        stopped = start(tokens=8 * TOKENS, saves_state=True)
        assert present_wave(stopped) >= 2
        restored = start(state=stopped["state"])
        assert np.array_equal(restored["batches"][0], stopped["batches"][1])
        return {
            "the first batch": stopped["first batch"] - stopped["imports"],
            "a restore": restored["first batch"] - restored["imports"],
            "peak": stopped["peak"],
        }

    # A wave has at most 16 files, so with 200 it would have fewer than with 2,000.
    paths = paths[: len(paths) // 16 * 16]
    fewer = f"the same on {len(paths)}"
    launchers = {
        "hostglobal": functools.partial(stop_and_restore, setup.multiplied(paths, 10)),
        fewer: functools.partial(stop_and_restore, paths),
    }
    reports = in_turns(launchers, rounds)

    results = []
    for event in ("the first batch", "a restore"):
        samples = {name: values(reports[name], event) for name in reports}
        work = f"{event} on {10 * len(paths):,} files, after imports"
        results += compare(work, samples, {fewer: 1 / 1.2})
    peak, peak_on_fewer = (np.median(values(reports[name], "peak")) for name in launchers)
    return results, [
        f"three waves peak at {peak:.0f} MiB on {10 * len(paths):,} files, and at "
        f"{peak_on_fewer:.0f} on {len(paths)} (target: within 1.2 times)"
    ]


def present_wave(report):
    (part,) = report["state"]["fingerprint"]["parts"]
    return part["waves"]["present"]["wave"]


def beside_a_step(corpus, paths, setting, steps):
    """All of a loop's time that is not its steps counts as lost, and so does any late waking."""
    report = launch(corpus, paths, OURS["its best"], setting, steps=steps, saves_state=True)
    lost = 1 - steps * STEP_SECONDS / report["loop"]
    return (
        f"at files={setting['files']}, {steps:,} steps of 50 ms in {present_wave(report) + 1} "
        f"waves lose {lost:.2%} of the loop's time (target 2%), of which "
        f"{report['in next'] / report['loop']:.2%} is in `next`"
    )


def run(rounds, folder):
    setup.install_peers()
    corpus = setup.Corpus(folder, FILES * SMALL_FILE)
    paths = corpus.write_files(FILES, SMALL_FILE)
    for contender in (OURS["its best"], *PEERS.values()):
        launch(corpus, paths, contender, contender.settings[0])  # brings its code into memory

    few = min(rounds, 3)
    with_old = {**OURS, "files=1 on tokenizers 0.23": OURS_ON_OLD_TOKENIZERS, **PEERS}
    parts = [
        race("the first batch", corpus, paths, OURS | PEERS, rounds, target=1),
        race("10 million tokens", corpus, paths, with_old, few, target=5, tokens=TOKENS),
        on_ten_times_the_files(corpus, paths, min(rounds, 7)),
        on_large_files(corpus, few),
    ]
    results = [result for part_results, _ in parts for result in part_results]
    figures = [f"the files are dealt from {corpus.characters / 1e6:.0f} million characters"]
    figures += [figure for _, part_figures in parts for figure in part_figures]
    figures.append(beside_a_step(corpus, paths, DEFAULT_FILES, steps=1600))
    figures.append(beside_a_step(corpus, paths, {"files": 1}, steps=300))
    return results, figures
