"""The verdict on a round: a pure function of the hosts' reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hostglobal.arrays.plan.grid import Shares
from hostglobal.base.dtypes import common_dtype
from hostglobal.stream.agreement import messages
from hostglobal.stream.agreement.reports import (
    DELIVER,
    SKIP,
    Detail,
    Ending,
    Report,
    StepReport,
    Verdict,
)

Said = dict[StepReport, list[int]]  # each distinct report on a step, with the hosts that gave it


@dataclass(frozen=True)
class Remainder:
    """What the verdict needs to know to drop or pad."""

    mode: str
    batch_size: int
    shares: Shares


def judge(
    reports: Mapping[int, Report], step: int, remainder: Remainder | None, skip_bad: int = 0
) -> Verdict:
    """Settles as many steps as every host has ready, up to the first that ends the stream.

    `step` numbers the first of them, for messages. `remainder` is None for `"error"`.
    """
    settings = {host: report.settings for host, report in reports.items() if report.settings}
    if fault := messages.different_settings(settings):
        return Verdict(ending=fault)
    groups: dict[tuple[StepReport, ...], list[int]] = {}
    for host, report in reports.items():
        groups.setdefault(report.steps, []).append(host)
    details = {host: report.detail for host, report in reports.items() if report.detail}

    actions, terms = "", list[tuple[list[int], int]]()
    last = Verdict()
    for i in range(min(map(len, groups))):
        said: Said = {}
        for steps, hosts in groups.items():
            said.setdefault(steps[i], []).extend(hosts)
        outcome = _judge_step(said, details if i == 0 else {}, step, remainder, skip_bad)
        if isinstance(outcome, Verdict):
            last = outcome
            break
        actions += outcome
        step += outcome == DELIVER
        lengths = zip(*(report.lengths for report in said if report.lengths))
        terms.append((list(map(max, lengths)), len(_lost_rows(said))))
    return last._replace(actions=actions, terms=terms if any(map(any, terms)) else None)


def _judge_step(
    said: Said, details: Mapping[int, Detail], step: int, remainder: Remainder | None, skip_bad: int
) -> str | Verdict:
    """An action, or a verdict that stops at this step."""
    kinds = {report.kind for report in said}
    if "failed" in kinds:
        return Verdict(ending=messages.failed(step, _errors(said)))
    if kinds == {"dry"}:
        return Verdict(ending=_judge_openings(said, step) or Ending("end"))
    if "dry" in kinds and remainder is None:
        return Verdict(
            ending=messages.uneven_end(step, _hosts(said, dry=True), _hosts(said, False))
        )

    lost = _lost_rows(said)
    ending = _judge_losses(said, lost, step, skip_bad) if lost else None
    if ending is not None:
        return Verdict(ending=ending)

    signatures = {report.signature for report in said if report.kind != "dry"} - {""}
    if "unfit" in kinds and not signatures:
        return Verdict(ending=messages.failed(step, _errors(said)))
    if "unfit" in kinds or len(signatures) > 1:
        if not details:
            return Verdict(wants_detail=True)
        if "unfit" not in kinds:
            # Hosts can mend two differences: rows that are all empty, and Python numbers.
            forms = _forms_for_blanks(details)
            if forms:
                return Verdict(forms=forms)
            dtypes = _wider_dtypes(details)
            if dtypes:
                return Verdict(dtypes=dtypes)
        return Verdict(ending=messages.different_batches(step, details, _errors(said)))

    if remainder is not None and kinds != {"batch"}:
        rows = _unequal_replica_rows(said, remainder)
        if rows:
            return Verdict(ending=messages.different_replica_rows(step, rows))
        if remainder.mode == "drop":
            return Verdict(ending=Ending("end")) if "dry" in kinds else SKIP
        if any(report.signature not in signatures for report in said):
            layouts = [detail.layout for detail in details.values()]
            return Verdict(layout=layouts[0]) if layouts else Verdict(wants_detail=True)

    unequal = _unequal_replicas(said)
    if unequal is not None:
        return Verdict(ending=messages.different_replicas(step, *unequal))
    not_sharded = None if "dry" in kinds else _judge_openings(said, step)
    if not_sharded is not None:
        return Verdict(ending=not_sharded)
    return DELIVER


def _lost_rows(said: Said) -> dict[int, tuple[int, str]]:
    return {row: (readers, fate) for report in said for row, readers, fate in report.lost}


def _judge_losses(
    said: Said, lost: Mapping[int, tuple[int, str]], step: int, skip_bad: int
) -> Ending | None:
    losers: dict[int, list[int]] = {}
    for report, hosts in said.items():
        for row, _, _ in report.lost:
            losers.setdefault(row, []).extend(hosts)
    for row, (readers, fate) in sorted(lost.items()):
        if len(losers[row]) < readers:
            return messages.lost_by_some(step, losers[row], fate)
    if len(lost) > skip_bad:
        return messages.too_many_lost(step, [lost[row][1] for row in sorted(lost)], skip_bad)
    return None


def _forms_for_blanks(details: Mapping[int, Detail]) -> dict[str, list[Any]]:
    """For leaves whose rows are all empty on some hosts, their dtype and shape on another."""
    blank = {path for detail in details.values() for path in detail.blank or ()}
    return {
        path: leaf[:2]
        for detail in details.values()
        for path, leaf in detail.lifted().items()
        if leaf is not None and path in blank and path not in (detail.blank or ())
    }


def _wider_dtypes(details: Mapping[int, Detail]) -> dict[str, str]:
    """For leaves of Python numbers on which hosts differ, the dtype that one host would find."""
    found: dict[str, set[tuple[str, bool]]] = {}
    for detail in details.values():
        for path, leaf in detail.lifted().items():
            if leaf is not None:
                found.setdefault(path, set()).add((leaf[0], path in (detail.loose or ())))
    joined = {p: common_dtype(each) for p, each in found.items() if len(dict(each)) > 1}
    return {path: dtype for path, dtype in joined.items() if dtype is not None}


def _hosts(said: Said, dry: bool) -> list[int]:
    return [h for report, hosts in said.items() if (report.kind == "dry") == dry for h in hosts]


def _errors(said: Said) -> dict[int, str]:
    return {host: report.error for report, hosts in said.items() if report.error for host in hosts}


def _unequal_replica_rows(said: Said, remainder: Remainder) -> dict[int, int]:
    """How many rows each holder has, for the first row shard that its holders fill unequally."""
    shares, each = remainder.shares, remainder.batch_size // remainder.shares.count
    rows = np.zeros(shares.grid.hosts[-1] + 1, np.int64)
    for report, hosts in said.items():
        rows[hosts] = remainder.batch_size if report.kind == "batch" else report.rows
    # A host's rows fill its shards in order.
    rank = np.arange(len(shares.pair_hosts)) - np.searchsorted(shares.pair_hosts, shares.pair_hosts)
    filled = np.clip(rows[shares.pair_hosts] - rank * each, 0, each)
    some_holder = np.zeros(shares.count, np.int64)
    some_holder[shares.pair_shards] = filled
    unequal = shares.pair_shards[filled != some_holder[shares.pair_shards]]
    if not unequal.size:
        return {}
    holders = shares.pair_hosts[shares.pair_shards == unequal.min()].tolist()
    return {host: min(int(rows[host]), each * len(shares.held(host))) for host in holders}


def _unequal_replicas(said: Said) -> tuple[str, dict[int, str]] | None:
    """The first leaf with a region on which its suppliers differ, and each supplier's digest."""
    regions: dict[tuple[str, int], dict[str, list[int]]] = {}
    for report, hosts in said.items():
        for path, region, digest in report.common:
            regions.setdefault((path, region), {}).setdefault(digest, []).extend(hosts)
    unequal = [key for key, digests in regions.items() if len(digests) > 1]
    if not unequal:
        return None
    first = min(unequal)
    return first[0], {host: digest for digest, hosts in regions[first].items() for host in hosts}


def _judge_openings(said: Said, step: int) -> Ending | None:
    """The ending for data that was not sharded, if the hosts' opening steps show that."""
    copies = _copies(said)
    if copies:
        return messages.not_sharded(step, copies)

    # One leaf must be alike on all hosts, since among many hosts some two may be alike by chance.
    leaves_by_report = [set(report.opening.leaves) if report.opening else set() for report in said]
    equal_leaves = set.intersection(*leaves_by_report)
    if equal_leaves:
        return messages.equal_leaves(step, sorted(path for path, _ in equal_leaves))
    return None


def _copies(said: Said) -> list[int]:
    """The hosts whose first batches equal those of a host with another share."""
    by_batches: dict[str, dict[str, list[int]]] = {}
    for report, hosts in said.items():
        if report.opening and report.opening.batches:
            by_share = by_batches.setdefault(report.opening.batches, {})
            by_share.setdefault(report.opening.share, []).extend(hosts)
    copied = [by_share for by_share in by_batches.values() if len(by_share) > 1]
    return [host for by_share in copied for hosts in by_share.values() for host in hosts]
