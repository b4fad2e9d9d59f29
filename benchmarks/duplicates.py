"""`unique` on 10 million texts: its time, and the peak memory of a process that does only that.

Run it alone with `python -m benchmarks.duplicates`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.views import COUNT, write_corpus

TARGET_MB = 500

# A new process, so that the peak has nothing of JAX or of writing the corpus.
PROGRAM = """
import json, sys, time
import hostglobal as hg

texts = hg.sources.parquet(sys.argv[1])
start = time.perf_counter()
cpu_start = time.process_time()
figure = {"kept": len(texts.unique(by="text"))}
figure["seconds"] = time.perf_counter() - start
figure["CPU seconds"] = time.process_time() - cpu_start
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
figure["peak MB"] = int(peak.split()[1]) * 1024 / 1e6
print(json.dumps(figure))
"""


def measure(corpus, cache):
    command = [sys.executable, "-c", PROGRAM, str(corpus)]
    environment = os.environ | {"HOSTGLOBAL_CACHE": str(cache)}
    return json.loads(subprocess.check_output(command, env=environment))


def run(rounds, folder):
    """It gives only figures, and measures each once, since a peak of memory hardly varies."""
    corpus = write_corpus(folder / "texts", COUNT)
    figures = []
    for cache in ("an empty cache", "a warm cache"):
        work = {"work": f"unique of {COUNT:,} texts, on {cache}", "target MB": TARGET_MB}
        figures.append(work | measure(corpus, folder / "cache"))
    return [], figures


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _, figures = run(1, Path(folder))
    print(*figures, sep="\n")
