"""Data that was not sharded is found, and leaves that hosts have alike by right are let through."""

import jax
import numpy as np

import hostglobal as hg
from tests.helpers import drain, logged, make_mesh

STEPS = 20


def noise(step, rows):
    """Values that no other host or step has."""
    return np.random.default_rng([jax.process_index(), step]).random((rows, 3), np.float32)


def beside_noise(leaf_at, steps=STEPS):
    """Batches in which `leaf_at(step)` is the same on every host, and another leaf is not."""
    leaves = [leaf_at(step) for step in range(steps)]
    return [{"leaf": leaf, "noise": noise(step, len(leaf))} for step, leaf in enumerate(leaves)]


def ids(step, rows=4):
    return np.arange(rows) + rows * step


def tokens(step, rows):
    return np.random.default_rng(step).integers(3, 12, (rows, 16))


def ending_of(batches, **options):
    """How many steps were given, and the message of the mismatch that ended them, if any."""
    with logged() as lines:
        stream = hg.GlobalIterator(batches, **{"mesh": make_mesh(), "timeout": 60} | options)
        steps, error = drain(stream, lambda _: None)
    assert error is None or isinstance(error, hg.HostMismatchError), error
    assert not lines
    return len(steps), error and str(error)


def test_one_leaf_that_all_hosts_supply_alike_is_refused_unless_it_is_allowed(run_hosts):
    def host():
        streams = {
            "ids": beside_noise(ids),
            "ids, two at a time": beside_noise(lambda step: ids(step, 2)),
            "tokens": beside_noise(lambda step: tokens(step, 2)),
            "tokens, one row at a time": beside_noise(lambda step: tokens(step, 1)),
            "labels of 100 classes": beside_noise(
                lambda step: np.random.default_rng(step).integers(0, 100, 64)
            ),
            "two steps of ids": beside_noise(lambda step: ids(step, 8), steps=2),
        }
        refused = {name: ending_of(batches) for name, batches in streams.items()}
        return (
            refused,
            ending_of(streams["ids"], check="all"),
            ending_of(streams["ids"], allow="equal-leaves"),
        )

    for refused, under_all, allowed in run_hosts(host):
        assert {name: steps for name, (steps, _) in refused.items()} == {
            "ids": 2,
            "ids, two at a time": 16,
            "tokens": 2,
            "tokens, one row at a time": 16,
            "labels of 100 classes": 2,
            "two steps of ids": 2,
        }
        for _, message in [*refused.values(), under_all]:
            assert 'the same values for batch["leaf"]:' in message
            assert 'allow="equal-leaves"' in message
        assert allowed == (STEPS, None)


def test_a_stream_of_under_three_steps_is_refused_at_its_end(run_hosts):
    def host():
        padding = {"batch_size": 8, "remainder": "pad", "with_valid": True}
        own = 100 * jax.process_index()
        synthetic = {"tokens": np.ones((4, 8)), "positions": np.tile(np.arange(8), (4, 1))}
        refused = [
            ending_of([ids(0)]),
            ending_of([ids(0), ids(1)]),
            ending_of([ids(0), ids(1)[:3]], **padding),
        ]
        fine = [
            ending_of([ids(0) + own, ids(1) + own]),
            ending_of([ids(0), ids(1)], allow="equal-leaves"),
            ending_of([ids(0), ids(1)], partition="replicated"),
            ending_of([np.ones(3), np.ones(1)], **padding),
            ending_of([synthetic, synthetic]),
        ]
        return refused, fine

    for refused, fine in run_hosts(host):
        assert [steps for steps, _ in refused] == [1, 2, 2]
        for _, message in refused:
            assert "the data was not sharded" in message
            assert 'allow="equal-leaves"' in message
        assert fine == [(2, None)] * 5


def test_leaves_that_are_alike_by_right_are_let_through(run_hosts):
    def lengths(step):
        return (ids(step, 32) * 7 % 250 + 1)[:, None]

    def shuffled(step, values):
        return np.random.default_rng(step).permutation(values)

    columns = np.arange(256)
    leaves = {
        "positions": lambda step: np.tile(np.arange(8 + step % 3), (32, 1)),
        "packed positions": lambda step: columns % lengths(step),
        "segment ids": lambda step: columns // lengths(step) + 1,
        "a mask": lambda step: columns < lengths(step),
        "an additive mask": lambda step: np.where(columns < lengths(step), 0, -np.inf),
        "weights": lambda step: (columns < lengths(step)) / lengths(step),
        "one label": lambda step: np.full(32, 7),
        "the step": lambda step: np.full(32, step),
        "ten classes in turn": lambda step: ids(step, 4) % 10,
        "ten classes in turn, two at a time": lambda step: ids(step, 2) % 10,
        "the part of a mix": lambda step: shuffled(step, np.arange(64) % 20),
        "sorted classes": lambda step: ids(step, 64) // 2,
        "the row's number": lambda step: np.arange(32 + 16 * min(step, 2)),
        "the partner of each row": lambda step: shuffled(step, 64),
        "one table for each batch": lambda step: tokens(0, 32),
    }

    def host():
        endings = {name: ending_of(beside_noise(leaf_at)) for name, leaf_at in leaves.items()}
        endings["a replicated leaf"] = ending_of(
            beside_noise(lambda step: ids(step, 32)),
            partition={"leaf": "replicated", "noise": "full"},
        )
        endings["rows of padding"] = ending_of(
            beside_noise(lambda step: np.arange(1, 64 if step == 1 else 65)),
            batch_size=128,
            remainder="pad",
            with_valid=True,
        )
        return endings

    for endings in run_hosts(host):
        assert endings == dict.fromkeys(endings, (STEPS, None))


def test_replicas_may_be_alike_but_not_the_hosts_of_other_rows(run_hosts):
    def host():
        options = {"mesh": make_mesh(data=2, model=2), "partition": "batch"}
        shard = hg.host_shard(**options)

        def batches(offset):
            own_noise = np.random.default_rng(shard.index).random((STEPS, 4))
            return [{"id": ids(step) + offset, "noise": own_noise[step]} for step in range(STEPS)]

        # Here hosts have the same rows, and each supplies its own columns of them.
        by_columns = {"mesh": make_mesh(data=1, seq=4), "partition": "batch", "holds": "blocks"}
        return (
            ending_of(batches(1000 * shard.index), **options),
            ending_of(beside_noise(lambda step: tokens(step, 4)), **by_columns),
            ending_of(batches(0), **options),
        )

    for sharded, by_columns, (steps, message) in run_hosts(host, hosts=4):
        assert sharded == by_columns == (STEPS, None)
        assert steps == 2
        assert 'batch["id"]' in message
