"""The verdict over many simulated hosts, against a plain restatement of the rules."""

import random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hostglobal.arrays.plan.grid import HostGrid
from hostglobal.base.errors import host_table, with_machines
from hostglobal.stream.agreement.reports import Detail, LeafType, Report, StepReport, Verdict
from hostglobal.stream.agreement.rounds import Rounds
from hostglobal.stream.agreement.verdict import Remainder, judge

FULL = StepReport("batch", "sig")
FAULTS = {
    "failed": StepReport("failed", error="OSError: gone"),
    "other shape": StepReport("batch", "other"),
    "dry": StepReport("dry", "sig"),
    "short": StepReport("short", "sig", rows=1),
}


def run_rounds(streams, remainder, rng):
    """Plays rounds in which each host has a random number of steps ready."""
    actions = ""
    verdict = Verdict()
    while verdict.ending is None:
        reports = {}
        for host, stream in streams.items():
            steps = stream[len(actions) :][: rng.randint(1, 5)]
            rows = 3 if steps[0].signature == "other" else 2
            layout = [None, [["int32", [rows], []]]]
            detail = Detail("*", {"batch": LeafType("int32", (rows,))}, layout)
            wanted = verdict.wants_detail and steps[0].kind != "dry"
            report = Report(tuple(steps), None, detail if wanted else None)
            reports[host] = Report.decode(report.encode())
            assert reports[host] == report
        verdict = Verdict.decode(judge(reports, actions.count("d"), remainder).encode())
        actions += verdict.actions
    return actions, verdict.ending


def expected(streams, mode, replicas):
    actions = ""
    for step in zip(*streams.values()):
        kinds = [report.kind for report in step]
        groups = [kinds[i : i + replicas] for i in range(0, len(kinds), replicas)]
        if "failed" in kinds:
            return actions, "failed"
        if set(kinds) == {"dry"}:
            return actions, "end"
        if (
            len({report.signature for report in step if report.kind != "dry"}) > 1
            or any(len(set(group)) > 1 for group in groups)
            or (mode == "error" and "dry" in kinds)
        ):
            return actions, "mismatch"
        if mode == "drop" and "dry" in kinds:
            return actions, "end"
        actions += "s" if mode == "drop" and "short" in kinds else "d"
    raise AssertionError("every stream ends dry")


@settings(max_examples=200)
@given(
    st.sampled_from([2, 3, 16, 125]),
    st.sampled_from([1, 2]),
    st.sampled_from(["error", "drop", "pad"]),
    st.lists(
        st.tuples(
            st.sampled_from(sorted(FAULTS)), st.integers(0, 999), st.integers(0, 7), st.booleans()
        ),
        max_size=3,
    ),
    st.integers(),
)
def test_the_outcome_follows_the_rules_whatever_the_timing(shards, replicas, mode, faults, seed):
    hosts = shards * replicas
    streams = {host: [FULL] * 8 + [FAULTS["dry"]] for host in range(hosts)}
    for kind, host, step, with_replicas in faults:
        first_replica = host % hosts // replicas * replicas
        victims = (
            range(first_replica, first_replica + replicas) if with_replicas else [host % hosts]
        )
        for victim in victims:
            if kind == "dry":
                streams[victim][step:] = [FAULTS["dry"]] * (9 - step)
            elif streams[victim][step].kind != "dry" and (kind != "short" or mode != "error"):
                streams[victim][step] = FAULTS[kind]
    if mode == "pad" and any(
        {s.signature for s in step if s.kind != "dry"} == {"other"}
        for step in zip(*streams.values())
    ):
        return  # the dry hosts would have to learn new shapes, which real hosts are tested on
    grid = HostGrid(["data", "model"], np.arange(hosts).reshape(shards, replicas))
    remainder = None if mode == "error" else Remainder(mode, 2 * shards, grid.shares(("data",)))
    actions, ending = run_rounds(streams, remainder, random.Random(seed))
    assert (actions, ending.kind) == expected(streams, mode, replicas)


@given(st.integers(1, 40), st.integers(2, 4), st.integers(0, 999), st.booleans())
def test_one_replica_with_other_contents_is_found(shards, replicas, odd, spoiled):
    odd %= shards * replicas

    def report(host):
        digest = "odd" if spoiled and host == odd else f"shard {host // replicas}"
        return Report((FULL._replace(replica_digests=(("batch", host // replicas, digest),)),))

    verdict = judge({host: report(host) for host in range(shards * replicas)}, 0, None)
    assert verdict.actions == ("" if spoiled else "d")
    assert not spoiled or f"host {odd} " in verdict.ending.message


def test_many_waiting_hosts_do_not_swamp_the_coordinator():
    for hosts in (2, 1000, 4096):
        rounds = Rounds(str, 0, 0, range(hosts), timeout=600)
        assert hosts / rounds.least_pause <= 2000.001
        assert hosts / 1000 <= rounds.patience <= 10


def test_an_error_among_1000_hosts_fits_a_few_lines():
    def report(host):
        rows = 5 if host == 7 else 8
        detail = Detail("*", {'batch["tokens"]': LeafType("int32", (rows, 2048))}, [None, [[rows]]])
        return Report((StepReport("batch", str(rows)),), None, detail)

    lines = judge(
        {host: report(host) for host in range(1000)}, 41, None
    ).ending.message.splitlines()
    assert lines[:3] == [
        'at step 41, hosts disagree on batch["tokens"]:',
        "  hosts 0-6, 8-999   int32[8, 2048]",
        "  host 7             int32[5, 2048]",
    ]
    assert len(host_table({host: str(host) for host in range(1000)}).splitlines()) <= 9
    assert len(host_table({host: str(host % 2) for host in range(1000)})) < 200


def test_among_1000_machines_the_odd_one_is_named_first():
    table = host_table({host: "int32[5]" if host == 700 else "int32[8]" for host in range(1000)})
    last = with_machines(table, lambda host: f"w-{999 - host}").splitlines()[-1]
    assert last.startswith("Machines: host 700 (w-299), host 0 (w-999), host 1 ")
    assert last.endswith("host 6 (w-993), and others.")
