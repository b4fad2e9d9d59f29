import json
import subprocess
import sys

import pytest

from tests import campaign
from tests.helpers import ROOT


@pytest.mark.program
def test_a_slice_of_the_fault_campaign(run_hosts):
    kinds = len(campaign.KINDS)
    # Runs with waves come last, and are slow. Their faults follow healthy phases anyway.
    healthy_runs = kinds - len(campaign.waves.FAULTS) + 2
    plans = [(seed, seed < kinds) for seed in range(kinds + healthy_runs)]
    report = campaign.run_plans(plans, timeout=600, run_hosts=run_hosts)
    assert report["failures"] == []
    assert report["faulty"] == {"as expected": kinds}
    assert report["healthy"] == {"as expected": healthy_runs}


@pytest.mark.program
def test_a_job_that_is_killed_while_it_builds_a_wave_resumes():
    # This seed has a shared cache, packed tokens, and a victim that is not the coordinator.
    command = [sys.executable, "-m", "tests.campaign.killed_builds", "13", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.stdout.startswith("{"), done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] and "a shared cache" in report["runs with"]


def test_the_report_keeps_every_failing_seed():
    def run_hosts(_, hosts, args, timeout):
        plans, _ = args
        outcomes = ["wrong error: x" if seed else "as expected" for seed, _ in plans]
        return [[(outcome, set(), []) for outcome in outcomes]]

    report = campaign.run(15, run_hosts=run_hosts)
    assert report["failing seeds"] == {"faulty": [*range(1, 15)], "healthy": [*range(15, 30)]}
    assert len(report["failures"]) == 29
