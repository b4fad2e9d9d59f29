"""Runs the fault campaign and the endurance benchmarks, and writes a JSON file for each."""

import argparse
import json
import sys
from pathlib import Path

import jax

from benchmarks import deaths, endurance
from tests import campaign
from tests.campaign import interruptions, killed_builds

PARTS = {
    "campaign": campaign.run,
    "interruptions": interruptions.run,
    "killed_builds": killed_builds.run,
    "deaths": deaths.run,
    "soak": endurance.soak,
    "churn": endurance.churn,
    "crowd": endurance.crowd,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("out"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in args.only:
        report = {"jax": jax.__version__} | PARTS[name]()
        (args.out / f"{name}.json").write_text(json.dumps(report, indent=1))
        print(name, json.dumps(report), flush=True)
        if not report["passed"]:
            failed.append(name)
    if failed:
        sys.exit(f"missed: {failed}")


if __name__ == "__main__":
    main()
