"""Runs every speed comparison, and writes a table, `speed.json` and `speed.png`.

A group's function takes the number of rounds and an empty folder. Those in `GROUPS` run on every
host, and return results. Those in `ON_ONE_HOST` return results and figures.
"""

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
    duplicates,
    fields,
    files,
    lengths,
    lift,
    loaders,
    overlap,
    preparing,
    robots,
    scale,
    starting,
    steering,
    text,
    tokenizing,
    transforms,
    views,
    vision,
)
from benchmarks.timing import machine


def many_hosts_and_examples(rounds, folder):
    return scale.many_hosts(rounds) + scale.restore_and_start(rounds, folder)


# Each group's packages beyond jax and numpy, and its comparisons.
GROUPS = {
    "lift": ([], lift.run),
    "loader": (["grain"], loaders.arrays_and_tokens),
    "tfds": (["grain", "tensorflow_datasets"], loaders.tfds_records),
    "overlap": (["grain"], overlap.run),
    "scale": ([], many_hosts_and_examples),
    "cliffs": (["tensorflow_datasets"], cliffs.run),
    "files": (["datasets", "webdataset"], files.run),
    "steering": ([], steering.on_hosts),
}
# Each gives comparisons and further figures, and has all the cores.
ON_ONE_HOST = {
    "tokenizing": tokenizing.run,
    "preparing": preparing.run,
    "starting": starting.run,
    "text": text.run,
    "chats": chats.run,
    "views": views.run,
    "duplicates": duplicates.run,
    "lengths": lengths.run,
    "history": steering.on_one_host,
    "transforms": transforms.run,
    "images": transforms.random_crops,
    "fields": fields.run,
    "robots": robots.run,
    "vision": vision.run,
}


def measure(groups, rounds):
    """Runs some of `GROUPS`, as one host of the job."""
    results = []
    for name in groups:
        needs, run = GROUPS[name]
        missing = [package for package in needs if not importlib.util.find_spec(package)]
        if missing:
            print(f"skipping {name}, which needs {missing}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            results += run(rounds, Path(folder))
    return {"machine": machine(), "results": results}


def measure_on_loopback(names, rounds):
    """Runs those of `GROUPS` on two hosts, and then what needs hosts or a store of its own."""
    args = ([name for name in names if name in GROUPS], rounds)
    report, _ = hg.testing.run_hosts(measure, hosts=2, devices=8, args=args, timeout=1800)
    if "scale" in names:
        with tempfile.TemporaryDirectory() as folder:
            report["memory"] = scale.memory(Path(folder)) + scale.warm_start(Path(folder))
    if "buckets" in names:
        with tempfile.TemporaryDirectory() as folder:
            results, report["buckets"] = buckets.run(Path(folder))
        report["results"] += results
    return report


def measure_on_one_host(name, rounds, *, in_new_process):
    """Runs one of `ON_ONE_HOST`, and returns its results and figures."""
    run = ON_ONE_HOST[name]
    with tempfile.TemporaryDirectory() as folder:
        args = (rounds, Path(folder))
        if in_new_process:
            return hg.testing.run_hosts(run, hosts=1, args=args, timeout=1800)[0]
        return run(*args)


def is_missed(result):
    return result["target"] is not None and result["ratio"] < result["target"]


def table(results):
    lines = [
        "| work | beside | ours, ms | peer, ms | peer ÷ ours (quartiles) | target |",
        "|---" * 6 + "|",
    ]
    for result in results:
        target = "" if result["target"] is None else f"{result['target']:.3g}"
        if is_missed(result):
            target += ", **missed**"
        low, high = result["quartiles"]
        cells = [
            result["work"],
            result["peer"],
            f"{result['ours_ms']:.3g}",
            f"{result['peer_ms']:.4g}",
            f"{result['ratio']:.3g} ({low:.3g} to {high:.3g})",
            target,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure((12, 1 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        colour = "tab:red" if is_missed(result) else "tab:blue"
        axes.barh(row, result["ratio"] - 1, left=1, color=colour)
        axes.plot(result["quartiles"], [row, row], color="black")
        target = result["target"]
        if target:
            axes.plot(target, row, "|", color="tab:orange", markersize=12, markeredgewidth=2)
    labels = [f"{result['work']}  vs  {result['peer']}" for result in results]
    axes.set_yticks(range(len(results)), labels, size=8)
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

    if args.on == "loopback":
        report = measure_on_loopback(args.only, args.rounds)
    else:
        if args.on == "cluster":
            jax.distributed.initialize()
        report = measure([name for name in args.only if name in GROUPS], args.rounds)
        if jax.process_index() != 0:
            return
    for name in ON_ONE_HOST:
        if name in args.only and args.on != "cluster":
            results, report[name] = measure_on_one_host(
                name, args.rounds, in_new_process=args.on == "loopback"
            )
            report["results"] += results

    print(report["machine"])
    print(table(report["results"]))
    for name in ("memory", "buckets", *ON_ONE_HOST):
        for figure in report.get(name, ()):
            print(figure)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "speed.json").write_text(json.dumps(report, indent=1))
    if importlib.util.find_spec("matplotlib"):
        chart(report["results"], args.out / "speed.png")


if __name__ == "__main__":
    main()
