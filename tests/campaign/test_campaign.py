import json
import subprocess
import sys

import pytest

from tests import campaign
from tests.helpers import ROOT


@pytest.mark.program
def test_a_slice_of_the_fault_campaign(run_hosts):
    runs = len(campaign.KINDS)  # so each kind of fault once
    report = campaign.run(runs, run_hosts=run_hosts)
    assert report["failures"] == []
    assert report["faulty"] == report["healthy"] == {"as expected": runs}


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
