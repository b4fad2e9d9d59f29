"""The rules of agreement: the verdict on a round, as a pure function of the hosts' reports.

`judge` goes through the steps that every host has ready, and `_judge_step` has the rules for one,
in the order in which they apply. Neither sees a clock, the store or which host runs them. So it
makes no difference who arrives last, or how steps fall into rounds, and the rules can be tested
for a thousand hosts in one process.

*Replicas* are hosts that supply the same rows, or the same part of a leaf, and so must match.
"""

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

# Each distinct report on one step, with the hosts that gave it. There are few, however many hosts.
HostsByReport = dict[StepReport, list[int]]

# For each row that was left out as bad: how many hosts read it, and what was wrong.
LostRows = dict[int, tuple[int, str]]


@dataclass(frozen=True)
class Remainder:
    """What the verdict needs to know to drop or pad."""

    mode: str  # "drop" or "pad"
    batch_size: int  # of the global batch
    shares: Shares  # which hosts hold which shards of its rows


def judge(
    reports: Mapping[int, Report], step: int, remainder: Remainder | None, skip_bad: int = 0
) -> Verdict:
    """Settles the steps that every host has ready, up to the first that cannot be settled.

    Args:
      reports: Each host's report.
      step: The number of the first step in them, for messages.
      remainder: None if a short step is an error.
      skip_bad: How many bad examples one step may lose.
    """
    settings = {host: report.settings for host, report in reports.items() if report.settings}
    ending = messages.different_settings(settings)
    if ending is not None:
        return Verdict(ending=ending)

    # Hosts with the same steps are grouped once, so that no step needs a pass over all hosts.
    hosts_by_steps: dict[tuple[StepReport, ...], list[int]] = {}
    for host, report in reports.items():
        hosts_by_steps.setdefault(report.steps, []).append(host)
    ready_everywhere = min(map(len, hosts_by_steps))
    details = {host: report.detail for host, report in reports.items() if report.detail}

    verdict = Verdict()
    actions = ""
    terms: list[tuple[list[int], int]] = []
    has_terms = False
    for index in range(ready_everywhere):
        hosts_by_report: HostsByReport = {}
        for steps, hosts in hosts_by_steps.items():
            hosts_by_report.setdefault(steps[index], []).extend(hosts)
        lost_rows = _lost_rows(hosts_by_report)

        outcome = _judge_step(hosts_by_report, lost_rows, details, step, remainder, skip_bad)
        if isinstance(outcome, Verdict):
            verdict = outcome
            break
        actions += outcome
        if outcome == DELIVER:
            step += 1
        details = {}  # they describe only the round's first step

        lengths = _longest_lengths(hosts_by_report)
        terms.append((lengths, len(lost_rows)))
        if lengths or lost_rows:
            has_terms = True
    return verdict._replace(actions=actions, terms=terms if has_terms else None)


def _judge_step(
    hosts_by_report: HostsByReport,
    lost_rows: LostRows,
    details: Mapping[int, Detail],
    step: int,
    remainder: Remainder | None,
    skip_bad: int,
) -> str | Verdict:
    """Returns DELIVER or SKIP for one step, or else a verdict that stops the round at it."""
    kinds = {report.kind for report in hosts_by_report}

    # An exception comes first, since it is the likely cause of any other difference.
    if "failed" in kinds:
        return Verdict(ending=messages.failed(step, _errors(hosts_by_report)))

    # The end of the data. A stream of only a few steps is checked for sharding here.
    if kinds == {"dry"}:
        not_sharded = _judge_openings(hosts_by_report, step)
        return Verdict(ending=not_sharded or Ending("end"))
    if "dry" in kinds and remainder is None:
        return Verdict(ending=_uneven_end(hosts_by_report, step))

    # A host that has built another wave than its peers has other rows, whatever their shapes.
    ending = _judge_waves(hosts_by_report, step)
    if ending is not None:
        return Verdict(ending=ending)

    # Examples that could not be decoded.
    if lost_rows:
        ending = _judge_lost_rows(hosts_by_report, lost_rows, step, skip_bad)
        if ending is not None:
            return Verdict(ending=ending)

    # Trees, shapes and dtypes. A batch that is unfit, or is short and to be dropped, has no
    # signature. If no host could lift its batch, the fault is not that they differ.
    signatures = {report.signature for report in hosts_by_report if report.kind != "dry"} - {""}
    if "unfit" in kinds and not signatures:
        return Verdict(ending=messages.failed(step, _errors(hosts_by_report)))
    if "unfit" in kinds or len(signatures) > 1:
        return _judge_different_batches(hosts_by_report, details, step)

    # Some hosts are short or dry, and the user has said what to do about that.
    if remainder is not None and kinds != {"batch"}:
        rows_by_host = _unequal_replica_rows(hosts_by_report, remainder)
        if rows_by_host:
            return Verdict(ending=messages.different_replica_rows(step, rows_by_host))
        if remainder.mode == "drop":
            # A dry host can never fill a step again, but a short one may.
            return Verdict(ending=Ending("end")) if "dry" in kinds else SKIP

        # A dry host pads like its own last batch. If it had none, or its peers' shapes have
        # changed since, one round fetches their layout and the next passes it on.
        if any(report.signature not in signatures for report in hosts_by_report):
            if not details:
                return Verdict(wants_detail=True)
            peer_detail = next(iter(details.values()))
            return Verdict(layout=peer_detail.layout)

    # Values, on the steps that have digests of them: replicas must match, and shards must not.
    ending = _judge_replica_values(hosts_by_report, step)
    if ending is None and "dry" not in kinds:
        ending = _judge_openings(hosts_by_report, step)
    if ending is not None:
        return Verdict(ending=ending)
    return DELIVER


def _errors(hosts_by_report: HostsByReport) -> dict[int, str]:
    """The error of each host that reports one."""
    errors = {}
    for report, hosts in hosts_by_report.items():
        if report.error:
            errors.update(dict.fromkeys(hosts, report.error))
    return errors


def _longest_lengths(hosts_by_report: HostsByReport) -> list[int]:
    """For each `Pad`, the length that fits every host's rows."""
    needed = [report.lengths for report in hosts_by_report if report.lengths]
    if not needed:
        return []
    return [max(lengths_of_pad) for lengths_of_pad in zip(*needed)]


def _uneven_end(hosts_by_report: HostsByReport, step: int) -> Ending:
    dry_hosts = []
    other_hosts = []
    for report, hosts in hosts_by_report.items():
        if report.kind == "dry":
            dry_hosts += hosts
        else:
            other_hosts += hosts
    return messages.uneven_end(step, dry_hosts, other_hosts)


def _judge_waves(hosts_by_report: HostsByReport, step: int) -> Ending | None:
    """The ending for a step at which hosts begin different waves, if they do."""
    lifted = {report: hosts for report, hosts in hosts_by_report.items() if report.kind != "unfit"}
    distinct_waves = {report.waves for report in lifted}
    if len(distinct_waves) < 2:
        return None

    # Only the waves that some host lacks, or has in another form, are worth naming.
    common = set.intersection(*map(set, distinct_waves))
    findings = {}
    for report, hosts in lifted.items():
        own = [f"{name} has {facts}" for name, facts in report.waves if (name, facts) not in common]
        findings.update(dict.fromkeys(hosts, own[0] if own else "no such wave begins"))
    return messages.different_waves(step, findings)


# Rows that `skip_bad` left out.


def _lost_rows(hosts_by_report: HostsByReport) -> LostRows:
    lost_rows = {}
    for report in hosts_by_report:
        for row, reader_count, reason in report.lost:
            lost_rows[row] = (reader_count, reason)
    return lost_rows


def _judge_lost_rows(
    hosts_by_report: HostsByReport, lost_rows: LostRows, step: int, skip_bad: int
) -> Ending | None:
    """The ending for a step whose bad rows cannot be passed over, if they cannot."""
    hosts_that_lost: dict[int, list[int]] = {}
    for report, hosts in hosts_by_report.items():
        for row, _, _ in report.lost:
            hosts_that_lost.setdefault(row, []).extend(hosts)

    # A row that only some of its readers lost would be padding on those, and data on the others.
    reasons = []
    for row, (reader_count, reason) in sorted(lost_rows.items()):
        if len(hosts_that_lost[row]) < reader_count:
            return messages.lost_by_some(step, hosts_that_lost[row], reason)
        reasons.append(reason)

    # The limit is on the global batch, so it does not depend on how many hosts there are.
    if len(lost_rows) > skip_bad:
        return messages.too_many_lost(step, reasons, skip_bad)
    return None


# Batches whose signatures differ.


def _judge_different_batches(
    hosts_by_report: HostsByReport, details: Mapping[int, Detail], step: int
) -> Verdict:
    """Asks how batches differ, and then mends the difference or ends the stream."""
    if not details:
        return Verdict(wants_detail=True)

    # Two differences come only from which rows a host happened to get. One host with all of the
    # rows would not see them, so they are mended.
    if not any(report.kind == "unfit" for report in hosts_by_report):
        forms = _forms_for_blanks(details)
        if forms:
            return Verdict(forms=forms)
        dtypes = _wider_dtypes(details)
        if dtypes:
            return Verdict(dtypes=dtypes)
    return Verdict(ending=messages.different_batches(step, details, _errors(hosts_by_report)))


def _forms_for_blanks(details: Mapping[int, Detail]) -> dict[str, list[Any]]:
    """For leaves whose rows are all empty on some hosts, their dtype and shape on another."""
    blank_somewhere: set[str] = set()
    for detail in details.values():
        blank_somewhere.update(detail.blank or ())

    forms = {}
    for detail in details.values():
        known_here = blank_somewhere.difference(detail.blank or ())
        for path, leaf_layout in detail.lifted().items():
            if leaf_layout is not None and path in known_here:
                dtype, shape, *_ = leaf_layout
                forms[path] = [dtype, shape]
    return forms


def _wider_dtypes(details: Mapping[int, Detail]) -> dict[str, str]:
    """For leaves of Python numbers on which hosts differ, the dtype that one host would find."""
    candidates_by_path: dict[str, set[tuple[str, bool]]] = {}
    for detail in details.values():
        for path, leaf_layout in detail.lifted().items():
            if leaf_layout is not None:
                dtype = leaf_layout[0]
                can_widen = path in (detail.untyped_leaves or ())
                candidates_by_path.setdefault(path, set()).add((dtype, can_widen))

    wider_dtypes = {}
    for path, candidates in candidates_by_path.items():
        if len({dtype for dtype, _ in candidates}) == 1:
            continue
        widest = common_dtype(candidates)
        if widest is not None:
            wider_dtypes[path] = widest
    return wider_dtypes


# Replicas.


def _unequal_replica_rows(hosts_by_report: HostsByReport, remainder: Remainder) -> dict[int, int]:
    """How many rows each holder has, for the first row shard that its holders fill unequally."""
    shares = remainder.shares
    shard_rows = remainder.batch_size // shares.count

    # A full batch does not report its rows. The global size stands for them, as it fills any share.
    host_rows = np.zeros(shares.grid.hosts[-1] + 1, np.int64)
    for report, hosts in hosts_by_report.items():
        host_rows[hosts] = remainder.batch_size if report.kind == "batch" else report.rows

    # The arrays below have an entry for each pair of a host and a shard that it holds. A host's
    # rows fill its shards in order: 5 rows in three shards of 4 fill them with 4, 1 and 0.
    pair_hosts = shares.pair_hosts
    pair_shards = shares.pair_shards
    first_pair_of_host = np.searchsorted(pair_hosts, pair_hosts)
    earlier_shards = np.arange(len(pair_hosts)) - first_pair_of_host
    filled = np.clip(host_rows[pair_hosts] - earlier_shards * shard_rows, 0, shard_rows)

    # All holders of a shard agree exactly if each agrees with an arbitrary one of them.
    filled_by_one_holder = np.zeros(shares.count, np.int64)
    filled_by_one_holder[pair_shards] = filled
    unequal_shards = pair_shards[filled != filled_by_one_holder[pair_shards]]
    if not unequal_shards.size:
        return {}

    rows_by_holder = {}
    for host in pair_hosts[pair_shards == unequal_shards.min()].tolist():
        full_share = shard_rows * len(shares.held(host))
        rows_by_holder[host] = min(int(host_rows[host]), full_share)
    return rows_by_holder


def _judge_replica_values(hosts_by_report: HostsByReport, step: int) -> Ending | None:
    """The ending for the first part of a leaf on which replicas differ, if there is one."""
    digests_by_part: dict[tuple[str, int], dict[str, list[int]]] = {}
    for report, hosts in hosts_by_report.items():
        for path, region, digest in report.replica_digests:
            hosts_by_digest = digests_by_part.setdefault((path, region), {})
            hosts_by_digest.setdefault(digest, []).extend(hosts)

    unequal_parts = [part for part, digests in digests_by_part.items() if len(digests) > 1]
    if not unequal_parts:
        return None

    path, region = min(unequal_parts)
    digest_by_host = {}
    for digest, hosts in digests_by_part[path, region].items():
        digest_by_host.update(dict.fromkeys(hosts, digest))
    return messages.different_replicas(step, path, digest_by_host)


# Data that was not sharded. `contents.Openings` makes the digests, and explains the two signs.


def _judge_openings(hosts_by_report: HostsByReport, step: int) -> Ending | None:
    """The ending for data that was not sharded, if the hosts' opening steps show that."""
    openings = [report.opening for report in hosts_by_report if report.opening is not None]
    if not openings:
        return None

    copying_hosts = _hosts_with_copied_batches(hosts_by_report)
    if copying_hosts:
        return messages.not_sharded(step, copying_hosts)

    # One leaf must be alike on all hosts, since among many hosts some two may be alike by chance.
    if len(openings) < len(hosts_by_report):
        return None
    equal_leaves = set.intersection(*(set(opening.leaves) for opening in openings))
    if equal_leaves:
        return messages.equal_leaves(step, sorted(path for path, _ in equal_leaves))
    return None


def _hosts_with_copied_batches(hosts_by_report: HostsByReport) -> list[int]:
    """The hosts whose first batches equal those of a host that is not their replica."""
    shares_by_batches: dict[str, set[str]] = {}
    hosts_by_batches: dict[str, list[int]] = {}
    for report, hosts in hosts_by_report.items():
        opening = report.opening
        if opening is not None and opening.batches:
            shares_by_batches.setdefault(opening.batches, set()).add(opening.share)
            hosts_by_batches.setdefault(opening.batches, []).extend(hosts)

    copying_hosts = []
    for batches, shares in shares_by_batches.items():
        if len(shares) > 1:
            copying_hosts += hosts_by_batches[batches]
    return copying_hosts
