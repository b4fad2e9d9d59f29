"""The words for each way in which a stream can end: what, on which hosts, and the fix."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.errors import array_type, host_table, name_hosts, printable
from hostglobal.stream.agreement.reports import ON_HOST, Detail, Ending

# Starts the name of a setting that holds the digest of one leaf of a loader's sampled examples.
SAMPLED_LEAF = "sampled leaf "

_REMAINDER = (
    'Pass the global batch_size with remainder="drop" to skip what does not fill a step, or with '
    'remainder="pad" and with_valid=True to keep every row.'
)
_SHARD = (
    "Split the data by hg.host_shard(partition=...).index and .count, which replicas share, and "
    "not by jax.process_index(); seed any randomness from that index too."
)


def different_settings(settings: Mapping[int, Mapping[str, Any]]) -> Ending | None:
    """The ending for the first setting on which hosts differ, if there is one."""
    keys = dict.fromkeys(key for of_host in settings.values() for key in of_host)
    for key in keys:
        hosts = list(settings)
        if key.startswith(SAMPLED_LEAF):
            # A host leaves out a leaf that it found to be random, which is no mismatch.
            hosts = [host for host in hosts if key in settings[host]]
        values = {host: json.dumps(settings[host].get(key)) for host in hosts}
        if len(set(values.values())) == 1:
            continue

        message = (
            f"before any step, hosts disagree on the {key}:\n{host_table(values)}\n"
            "Give every host the same arguments, and restore all of them from the same step. "
            "A loader needs the same whole source on each: it shards and shuffles it itself."
        )
        if "sampled examples" in key or key.startswith(SAMPLED_LEAF):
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


def uneven_end(step: int, dry: Sequence[int], others: Sequence[int]) -> Ending:
    found = dict.fromkeys(dry, "ran out of batches") | dict.fromkeys(others, "another batch")
    return Ending(
        "mismatch", f"at step {step}, hosts disagree on the end:\n{host_table(found)}\n{_REMAINDER}"
    )


def different_batches(step: int, details: Mapping[int, Detail], errors: dict[int, str]) -> Ending:
    subject, found, fix = _difference(details)
    lines = [f"at step {step}, hosts disagree on {subject}:", host_table(found), fix]
    if errors:
        lines += ["These could not lift theirs:", host_table(errors, most=3)]
    return Ending("mismatch", "\n".join(lines))


def _difference(details: Mapping[int, Detail]) -> tuple[str, dict[int, str], str]:
    """What to show of batches that differ, how each host has it, and the fix."""
    lifted = (p for each in details.values() for p, text in each.leaves.items() if text != ON_HOST)
    paths = list(dict.fromkeys(lifted))
    odd = [path for path in paths if any(path not in each.leaves for each in details.values())]
    if odd:
        found = {
            host: ", ".join(f"{path} {each.leaves.get(path, 'missing')}" for path in odd[:6])
            for host, each in details.items()
        }
        return "the batch's leaves", found, "Give the batch the same keys on every host."

    # Compare global layouts where there are any, since unequal shares differ locally by right.
    planned = {host: each.lifted() for host, each in details.items() if each.layout}
    for path in paths:
        found = {host: each.leaves[path] for host, each in details.items()}
        layouts = {host: each[path] for host, each in planned.items()}
        differs = len(set(map(str, layouts.values()))) > 1
        if len(set(found.values())) > 1 and (differs or len(planned) < len(details)):
            return path, found, _fix_for(list(found.values()))
        if differs:
            found = {h: f"{found[h]}, lifted as {_lifted(x)}" for h, x in layouts.items()}
            return (
                path,
                found,
                "Use one partition on every host, and size batches by hg.host_shard.",
            )
    found = {host: each.tree for host, each in details.items()}
    return "the batch's tree", found, "Use the same containers and partition on every host."


def _lifted(leaf: Any) -> str:
    return (
        f"{array_type(leaf[0], leaf[1])} over {leaf[2]} in {leaf[3]} memory" if leaf else "nothing"
    )


def _fix_for(types: Sequence[str]) -> str:
    """The fix for a leaf that hosts have as these, each like `int32[8, 2048]`."""
    if len({text.partition("[")[0] for text in types}) > 1:
        return "Cast it to the same dtype on every host."
    if len({text.partition(",")[2] for text in types}) > 1:
        return (
            "Pad or cut it to the same shape on every host. If its rows differ in length, pass "
            "pad=hg.Pad({KEY: 0}, lengths=(...)), and hosts agree on a width."
        )
    return f"Some batch is short. {_REMAINDER}"


def different_replica_rows(step: int, rows: Mapping[int, int]) -> Ending:
    table = host_table({host: f"{count} rows" for host, count in rows.items()})
    return Ending(
        "mismatch",
        f"at step {step}, replicas of the same rows have batches of different lengths:\n"
        f"{table}\n{_SHARD}",
    )


def different_replicas(step: int, path: str, digests: Mapping[int, str]) -> Ending:
    table = host_table({host: f"values with digest {digest}" for host, digest in digests.items()})
    return Ending(
        "mismatch",
        f"at step {step}, replicas supply different values for the same part of {path}:\n{table}\n"
        f'{_SHARD} A value that is meant to differ by host needs the partition "host".',
    )


def lost_by_some(step: int, hosts: Sequence[int], fate: str) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, replicas disagree on whether an example is bad. Only on "
        f"{name_hosts(hosts)}, {printable(fate)}\nGive every host the same data and the same "
        "versions of its decoders.",
    )


def too_many_lost(step: int, fates: Sequence[str], skip_bad: int) -> Ending:
    return Ending(
        "lost",
        f"at step {step}, {len(fates)} examples are bad, but skip_bad is {skip_bad}. Mend them, or "
        f"raise it. The first: {'; '.join(fates[:3])}",
    )


def not_sharded(step: int, hosts: Sequence[int]) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, {name_hosts(hosts)} hold different rows but have supplied the same "
        "batches: the data was not sharded. Read only part hg.host_shard(partition=...).index of "
        '.count. If the copies are meant, as with synthetic data, pass allow="equal-leaves".',
    )


def equal_leaves(step: int, paths: Sequence[str]) -> Ending:
    return Ending(
        "mismatch",
        f"at step {step}, hosts hold different rows but have all supplied the same values for "
        f"{', '.join(paths[:6])}: the data was not sharded, or every host draws the same random "
        "numbers. Read only part hg.host_shard(partition=...).index of .count, and seed any "
        'randomness from that index. If the copies are meant, pass allow="equal-leaves".',
    )


def timed_out(step: int, late: Sequence[int], waited: float) -> Ending:
    fix = "Look there for a stuck loader, or raise timeout if it is only slow."
    if step == 0:
        fix += " Hosts also miss each other if iterators differ in mesh, name, check or order made."
    return Ending(
        "timeout", f"at step {step}, {name_hosts(late)} had no batch after {waited:.1f} s. {fix}"
    )


def coordinator_silent(step: int, waited: float) -> Ending:
    return Ending(
        "timeout",
        f"at step {step}, the coordinator on host 0 has not answered after {waited:.1f} s. "
        "That host is frozen, gone or cut off; restart the job.",
    )
