"""Runs every speed comparison, and writes a table, `speed.json` and `speed.png`."""

import argparse
import importlib.util
import json
import os
import tempfile
from pathlib import Path

import jax

import hostglobal as hg
from benchmarks import (
    buckets,
    chats,
    cliffs,
    files,
    lengths,
    lift,
    loaders,
    overlap,
    preparing,
    scale,
    text,
    transforms,
    views,
)
from benchmarks.timing import machine

# Each group's packages beyond jax and numpy, and its comparisons.
GROUPS = {
    "lift": ([], lambda n, _: lift.small_leaves(2 * n) + lift.images(n)),
    "loader": (["grain"], loaders.arrays_and_tokens),
    "tfds": (["grain", "tensorflow_datasets"], loaders.tfds_records),
    "overlap": (["grain"], overlap.run),
    "scale": ([], lambda n, folder: scale.many_hosts(n) + scale.restore_and_start(n, folder)),
    "cliffs": (["tensorflow_datasets"], cliffs.run),
    "files": (["datasets", "webdataset"], files.run),
}
# Each gives comparisons and further figures, and has all the cores.
ON_ONE_HOST = {
    "preparing": preparing.run,
    "text": text.run,
    "chats": chats.run,
    "views": views.run,
    "lengths": lengths.run,
    "transforms": transforms.run,
    "images": transforms.random_crops,
}


def measure(groups, rounds):
    results = []
    for name in groups:
        needs, run = GROUPS[name]
        if missing := [package for package in needs if not importlib.util.find_spec(package)]:
            print(f"skipping {name}, which needs {missing}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            results += run(rounds, Path(folder))
    return {"machine": machine(), "results": results}


def is_missed(result):
    return result["target"] is not None and result["ratio"] < result["target"]


def table(results):
    lines = [
        "| work | beside | ours, ms | peer, ms | peer ÷ ours (quartiles) | target |",
        "|---" * 6 + "|",
    ]
    for r in results:
        target = (
            "" if r["target"] is None else f"{r['target']:.3g}" + ", **missed**" * int(is_missed(r))
        )
        ratio = "{:.3g} ({:.3g} to {:.3g})".format(r["ratio"], *r["quartiles"])
        cells = [r["work"], r["peer"], f"{r['ours_ms']:.3g}", f"{r['peer_ms']:.4g}", ratio, target]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure((12, 1 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, r in enumerate(results):
        axes.barh(row, r["ratio"] - 1, left=1, color="tab:red" if is_missed(r) else "tab:blue")
        axes.plot(r["quartiles"], [row, row], color="black")
        if r["target"]:
            axes.plot(r["target"], row, "|", color="tab:orange", markersize=12, markeredgewidth=2)
    axes.set_yticks(range(len(results)), [f"{r['work']}  vs  {r['peer']}" for r in results], size=8)
    axes.set(xscale="log", ylim=(len(results), -1))
    axes.set_xlabel("peer's time ÷ ours (black: quartiles; orange: target)")
    figure.savefig(path, dpi=100)


def main():
    choices = [*GROUPS, "buckets", *ON_ONE_HOST]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--on",
        choices=["loopback", "process", "cluster"],
        default="loopback",
        help="2 CPU hosts × 8 devices; this process's own devices; or as one host of a cluster",
    )
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    cache = tempfile.TemporaryDirectory()
    os.environ["HOSTGLOBAL_CACHE"] = cache.name
    job = [name for name in args.only if name in GROUPS], args.rounds
    if args.on == "loopback":
        report = hg.testing.run_hosts(measure, hosts=2, devices=8, args=job, timeout=1800)[0]
        if "scale" in args.only:
            with tempfile.TemporaryDirectory() as folder:
                report["memory"] = scale.memory(Path(folder))
        if "buckets" in args.only:
            with tempfile.TemporaryDirectory() as folder:
                results, report["buckets"] = buckets.run(Path(folder))
            report["results"] += results
    else:
        if args.on == "cluster":
            jax.distributed.initialize()
        report = measure(*job)
        if jax.process_index():
            return
    for name in (each for each in ON_ONE_HOST if each in args.only and args.on != "cluster"):
        with tempfile.TemporaryDirectory() as folder:
            run, job = ON_ONE_HOST[name], (args.rounds, Path(folder))
            if args.on == "loopback":
                results, report[name] = hg.testing.run_hosts(run, hosts=1, args=job, timeout=1800)[
                    0
                ]
            else:
                results, report[name] = run(*job)
        report["results"] += results
    figures = [
        line for name in ("memory", "buckets", *ON_ONE_HOST) for line in report.get(name, ())
    ]
    print(report["machine"], table(report["results"]), *figures, sep="\n")
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "speed.json").write_text(json.dumps(report, indent=1))
    if importlib.util.find_spec("matplotlib"):
        chart(report["results"], args.out / "speed.png")


if __name__ == "__main__":
    main()
