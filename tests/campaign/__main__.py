"""Repeats one run of the fault campaign."""

import argparse
import json
import sys

from tests import campaign

parser = argparse.ArgumentParser("python -m tests.campaign", description=__doc__)
parser.add_argument("seed", type=int)
parser.add_argument("--healthy", action="store_true", help="inject no fault")
parser.add_argument("--times", type=int, default=1)
args = parser.parse_args()
plans = [(args.seed, not args.healthy)] * args.times
report = campaign.run_plans(plans, timeout=240 + 10 * args.times)
print(json.dumps(report, indent=1))
sys.exit(not report["passed"])
