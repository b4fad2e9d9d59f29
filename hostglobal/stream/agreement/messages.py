"""The words for each way in which a stream can end: what, on which hosts, and the fix.

Each public function makes one `Ending`. One host words it, and every host raises the same text, so
that any host's log is enough to find the fault. Hosts that found the same thing share a line, which
keeps the message short however many there are.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hostglobal.base.errors import array_type, host_table, name_hosts, printable
from hostglobal.stream.agreement.reports import ON_HOST, Detail, Ending, LeafType

# Starts the name of a setting that holds the digest of one leaf of a loader's sampled examples.
SAMPLED_LEAF = "sampled leaf "
# Is in the name of each setting that holds a digest of those examples as a whole.
SAMPLED_EXAMPLES = "sampled examples"

_MOST_LEAVES_NAMED = 6

_REMAINDER_FIX = (
    'Pass the global batch_size with remainder="drop" to skip what does not fill a step, or with '
    'remainder="pad" and with_valid=True to keep every row.'
)
_SHARD_FIX = (
    "Split the data by hg.host_shard(partition=...).index and .count, which replicas share, and "
    "not by jax.process_index(); seed any randomness from that index too."
)


def different_settings(settings: Mapping[int, Mapping[str, Any]]) -> Ending | None:
    """The ending for the first setting on which hosts differ, if there is one."""
    # A dict keeps the names in the order of the settings, which decides the one that is reported.
    names: dict[str, Any] = {}
    for host_settings in settings.values():
        names.update(host_settings)

    for name in names:
        hosts = list(settings)
        is_sampled_leaf = name.startswith(SAMPLED_LEAF)
        if is_sampled_leaf:
            # A host leaves out a leaf that it found to be random, which is no mismatch.
            hosts = [host for host in hosts if name in settings[host]]
        values = {host: json.dumps(settings[host].get(name)) for host in hosts}
        if len(set(values.values())) == 1:
            continue

        message = (
            f"before any step, hosts disagree on the {name}:\n{host_table(values)}\n"
            "Give every host the same arguments, and restore all of them from the same step. "
            "A loader needs the same whole source on each: it shards and shuffles it itself."
        )
        if is_sampled_leaf or SAMPLED_EXAMPLES in name:
            message += ' If its examples are random by design, pass check="shapes".'
        return Ending("mismatch", message)
    return None


def failed(step: int, errors: dict[int, str]) -> Ending:
    return Ending("failed", f"at step {step}, input failed on other hosts:\n{host_table(errors)}")


def not_made(host: int, error: str) -> Ending:
    return Ending("failed", f"host {host} could not make this iterator: {error}")


def closed(step: int, host: int) -> Ending:
    return Ending(
        "closed",
        f"host {host} closed this iterator, restored it or exited, and never agreed to step "
        f"{step}. If it raised, its log says why. Otherwise, make every host break out of its "
        "loop at the same step.",
    )


def uneven_end(step: int, dry_hosts: Sequence[int], other_hosts: Sequence[int]) -> Ending:
    findings = dict.fromkeys(dry_hosts, "ran out of batches")
    findings |= dict.fromkeys(other_hosts, "another batch")
    return Ending(
        "mismatch",
        f"at step {step}, hosts disagree on the end:\n{host_table(findings)}\n{_REMAINDER_FIX}",
    )


class _Difference(NamedTuple):
    """The one thing to show of batches that differ."""

    subject: str
    findings: dict[int, str]  # how each host has it
    fix: str


def different_batches(step: int, details: Mapping[int, Detail], errors: dict[int, str]) -> Ending:
    """The ending for batches whose signatures differ. `errors` has those of the unfit ones."""
    paths = _lifted_paths(details)
    difference = _in_keys(details, paths) or _in_one_leaf(details, paths) or _in_tree(details)
    lines = [
        f"at step {step}, hosts disagree on {difference.subject}:",
        host_table(difference.findings),
        difference.fix,
    ]
    if errors:
        lines += ["These could not lift theirs:", host_table(errors, most=3)]
    return Ending("mismatch", "\n".join(lines))


def _lifted_paths(details: Mapping[int, Detail]) -> list[str]:
    """The names of the leaves that any host lifts, each once and in order."""
    paths = []
    for detail in details.values():
        paths += [path for path, leaf in detail.leaves.items() if leaf != ON_HOST]
    return list(dict.fromkeys(paths))


def _in_keys(details: Mapping[int, Detail], paths: Sequence[str]) -> _Difference | None:
    """The leaves that some hosts lack, if there are any."""
    missing_paths = []
    for path in paths:
        if any(path not in detail.leaves for detail in details.values()):
            missing_paths.append(path)
    if not missing_paths:
        return None

    shown = missing_paths[:_MOST_LEAVES_NAMED]
    findings = {}
    for host, detail in details.items():
        findings[host] = ", ".join(f"{path} {detail.leaves.get(path, 'missing')}" for path in shown)
    return _Difference(
        "the batch's leaves", findings, "Give the batch the same keys on every host."
    )


def _in_one_leaf(details: Mapping[int, Detail], paths: Sequence[str]) -> _Difference | None:
    """The first leaf whose dtype, shape or sharding differs, if there is one."""
    lifted_by_host = {host: detail.lifted() for host, detail in details.items() if detail.layout}
    some_are_unfit = len(lifted_by_host) < len(details)

    for path in paths:
        local_types = {host: detail.leaves[path] for host, detail in details.items()}
        layouts = {host: lifted[path] for host, lifted in lifted_by_host.items()}
        differs_locally = len(set(local_types.values())) > 1
        differs_globally = len(set(map(str, layouts.values()))) > 1

        # Hosts with unequal shares differ locally by right. So a local difference counts only if
        # the global arrays differ too, or if some host could not make one.
        if differs_locally and (differs_globally or some_are_unfit):
            findings = {host: str(leaf) for host, leaf in local_types.items()}
            return _Difference(path, findings, _fix_for(list(local_types.values())))
        if differs_globally:
            findings = {
                host: f"{local_types[host]}, lifted as {_describe_layout(leaf_layout)}"
                for host, leaf_layout in layouts.items()
            }
            fix = "Use one partition on every host, and size batches by hg.host_shard."
            return _Difference(path, findings, fix)
    return None


def _in_tree(details: Mapping[int, Detail]) -> _Difference:
    """The containers, which are all that can differ if every leaf matches."""
    trees = {host: detail.tree for host, detail in details.items()}
    fix = "Use the same containers and partition on every host."
    return _Difference("the batch's tree", trees, fix)


def _describe_layout(leaf_layout: list[Any] | None) -> str:
    if leaf_layout is None:
        return "nothing"
    dtype, shape, split, memory_kind = leaf_layout
    return f"{array_type(dtype, shape)} over {split} in {memory_kind} memory"


def _fix_for(leaves: Sequence[LeafType]) -> str:
    """The fix for a leaf that hosts have in these different types."""
    if len({leaf.dtype for leaf in leaves}) > 1:
        return "Cast it to the same dtype on every host."
    row_shapes = {leaf.shape[1:] for leaf in leaves}
    if len(row_shapes) > 1:
        return (
            "Pad or cut it to the same shape on every host. If its rows differ in length, pass "
            "pad=hg.Pad({KEY: 0}, lengths=(...)), and hosts agree on a width."
        )
    return f"Some batch is short. {_REMAINDER_FIX}"


def different_replica_rows(step: int, rows: Mapping[int, int]) -> Ending:
    table = host_table({host: f"{count} rows" for host, count in rows.items()})
    return Ending(
        "mismatch",
        f"at step {step}, replicas of the same rows have batches of different lengths:\n"
        f"{table}\n{_SHARD_FIX}",
    )


def different_replicas(step: int, path: str, digests: Mapping[int, str]) -> Ending:
    table = host_table({host: f"values with digest {digest}" for host, digest in digests.items()})
    return Ending(
        "mismatch",
        f"at step {step}, replicas supply different values for the same part of {path}:\n{table}\n"
        f'{_SHARD_FIX} A value that is meant to differ by host needs the partition "host".',
    )


def different_waves(step: int, findings: dict[int, str]) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, hosts disagree on a wave:\n{host_table(findings)}\n"
        "Give every host the same files and the same versions of libraries, and a function whose "
        "result depends on its files alone.",
    )


def lost_by_some(step: int, hosts: Sequence[int], reason: str) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, replicas disagree on whether an example is bad. Only on "
        f"{name_hosts(hosts)}, {printable(reason)}\nGive every host the same data and the same "
        "versions of its decoders.",
    )


def too_many_lost(step: int, reasons: Sequence[str], skip_bad: int) -> Ending:
    return Ending(
        "lost",
        f"at step {step}, {len(reasons)} examples are bad, but skip_bad is {skip_bad}. "
        f"Mend them, or raise it. The first: {'; '.join(reasons[:3])}",
    )


def not_sharded(step: int, hosts: Sequence[int]) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, {name_hosts(hosts)} hold different rows but have supplied the same "
        "batches: the data was not sharded. Read only part hg.host_shard(partition=...).index of "
        '.count. If the copies are meant, as with synthetic data, pass allow="equal-leaves".',
    )


def equal_leaves(step: int, paths: Sequence[str]) -> Ending:
    leaves = ", ".join(paths[:_MOST_LEAVES_NAMED])
    return Ending(
        "mismatch",
        f"at step {step}, hosts hold different rows but have all supplied the same values for "
        f"{leaves}: the data was not sharded, or every host draws the same random "
        "numbers. Read only part hg.host_shard(partition=...).index of .count, and seed any "
        'randomness from that index. If the copies are meant, pass allow="equal-leaves".',
    )


def timed_out(step: int, late: Sequence[int], waited: float) -> Ending:
    fix = "Look there for a stuck loader, or raise timeout if it is only slow."
    if step == 0:
        # Streams that are not paired (see `channel`) each wait in a folder of their own.
        fix += " Hosts also miss each other if iterators differ in mesh, name, check or order made."
    return Ending(
        "timeout", f"at step {step}, {name_hosts(late)} had no batch after {waited:.1f} s. {fix}"
    )


def coordinator_silent(coordinator: str, step: int, waited: float) -> Ending:
    """The ending that a host gives itself alone, when the store cannot carry one."""
    return Ending(
        "timeout",
        f"at step {step}, {coordinator} has not answered after {waited:.1f} s. "
        "That host is frozen, gone or cut off; restart the job.",
    )
