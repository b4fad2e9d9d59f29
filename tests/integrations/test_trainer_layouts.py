"""What MaxText and AXLearn do with their input, on their own names for axes and leaves."""

import enum

import grain
import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import hostglobal as hg
from tests.helpers import assert_stores, make_mesh, outcome

MAXTEXT_AXES = (
    *("diloco", "data", "stage", "fsdp", "fsdp_transpose", "context", "context_usp_ulysses"),
    *("context_autoregressive", "tensor", "tensor_sequence", "expert", "autoregressive"),
)
MAXTEXT_SPEC = P(
    ("data", "stage", "fsdp", "fsdp_transpose", "expert"),
    ("tensor_sequence", "context", "context_usp_ulysses"),
)
MAXTEXT_LEAVES = [a + b for a in ("inputs", "targets") for b in ("", "_segmentation", "_position")]
AXLEARN_AXES = ("pipeline", "data", "expert", "fsdp", "seq", "model")
WHOLE = np.arange(3 * 4 * 8, dtype=np.int32).reshape(3, 4, 8)


@pytest.mark.parametrize(
    "sizes",
    [{"fsdp": 4}, {"data": 2, "context": 2}, {"context": 2, "expert": 2}, {"fsdp": 2, "tensor": 2}],
)
def test_maxtexts_evaluation_loop_gets_batches_that_need_no_resharding(run_hosts, sizes):
    def host():
        mesh = hg.make_mesh(dict.fromkeys(MAXTEXT_AXES, 1) | sizes)
        sharding = NamedSharding(mesh, MAXTEXT_SPEC)
        rows = hg.host_shard(partition=sharding).rows(4)
        dataset = [dict.fromkeys(MAXTEXT_LEAVES, step[rows]) for step in WHOLE]
        batches = hg.GlobalIterator(dataset, partition=sharding, holds="examples")
        seen = 0
        for most_steps in (2, 9, 9):
            batches.reset()
            for step, batch in enumerate(batches):
                if step >= most_steps:
                    break
                assert {leaf.sharding for leaf in batch.values()} == {sharding}
                assert_stores(batch["targets_position"], WHOLE[step])
                seen += 1
        return seen

    assert run_hosts(host, hosts=4) == [8] * 4


def test_axlearns_calls_work_under_its_mesh_and_say_so_without_one(run_hosts):
    theirs = enum.Enum("DataPartitionType", {"FULL": "full", "REPLICATED": "replicated"})

    def host():
        no_mesh = outcome(lambda: hg.data_partition_type_to_spec(theirs.FULL))
        with hg.make_mesh(dict.fromkeys(AXLEARN_AXES, 1) | {"fsdp": 2, "seq": 2}):
            assert hg.data_partition_type_to_spec(theirs.FULL) == P(AXLEARN_AXES)
            for partition in (theirs.FULL, "batch", P(("data", "expert", "fsdp"), "seq")):
                own = WHOLE[0, hg.host_shard(partition=partition).rows(4)]
                lifted = hg.host_to_global_array({"input_ids": own}, partition=partition)
                assert_stores(lifted["input_ids"], WHOLE[0])
                assert np.array_equal(hg.global_to_host_array(lifted)["input_ids"], own)
        return no_mesh

    for error in run_hosts(host, hosts=2, devices=2):
        assert "there is no mesh" in str(error)


class Restarts:
    """An iterator that is its own iterable, as hand-written ones are."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.left = iter(WHOLE)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.left)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        lambda: WHOLE,
        lambda: grain.MapDataset.source(WHOLE),
        lambda: iter(grain.MapDataset.source(WHOLE)),
        Restarts,
    ],
)
def test_an_exhausted_iterator_refuses_a_loop_until_it_is_reset(make, prefetch):
    batches = hg.GlobalIterator(make(), mesh=make_mesh(data=2), prefetch=prefetch)
    first = next(iter(batches))  # a loop that is left early may be taken up again
    assert np.array_equal([first, *batches], WHOLE)
    for _ in range(2):
        with pytest.raises(hg.StateError, match=r"exhausted.*reset\(\)"):
            list(batches)
    batches.reset()
    assert np.array_equal(list(batches), WHOLE)


def test_what_cannot_start_again_refuses_a_reset():
    class Hides:
        once = iter(WHOLE)

        def __iter__(self):
            return self.once

    generator = hg.GlobalIterator((step for step in WHOLE), mesh=make_mesh(data=2))
    for batches in (generator, hg.GlobalIterator(Hides(), mesh=make_mesh(data=2))):
        next(batches)
        with pytest.raises(hg.StateError, match="cannot start again"):
            batches.reset()
    assert np.array_equal(list(generator), WHOLE[1:])


def test_a_named_sharding_brings_its_mesh_and_memory_kind(run_hosts):
    def host():
        pinned = NamedSharding(make_mesh(), P("data"), memory_kind="pinned_host")
        plain = NamedSharding(make_mesh(), P("data"))
        me = jax.process_index()
        partition = {"a": pinned, "b": plain, "c": "full"}
        own = WHOLE[0, 2 * me : 2 * me + 2]
        batch = dict.fromkeys(partition, own)
        options = {"partition": partition, "batch_size": 4, "remainder": "pad", "with_valid": True}
        found = [
            hg.host_to_global_array(batch, partition=partition),
            next(hg.Loader(dict.fromkeys(partition, WHOLE[0]), **options))[0],
            hg.scatter_from_host(
                None if me else dict.fromkeys(partition, WHOLE[0]), partition=partition
            ),
            {"a": hg.from_shards([(np.s_[:, :], WHOLE[0])], shape=(4, 8), partition=pinned)},
        ]
        for each in found:
            assert_stores(each["a"], WHOLE[0])
        found.append(next(hg.GlobalIterator([batch] * me, **options))[0])  # host 0 is dry
        for each in [*found, hg.host_to_global_specs(batch, partition=partition)]:
            assert [x.sharding for x in each.values()] == [pinned, plain, plain][: len(each)]
        assert hg.data_partition_type_to_spec(pinned) == P("data")
        assert hg.all_reduce(1, partition=plain) == 2
        return outcome(hg.GlobalIterator([own], partition=[pinned, plain][me]).__next__)

    for error in run_hosts(host):
        assert "in pinned_host memory" in str(error)


def test_a_named_sharding_outranks_the_ambient_mesh_but_not_a_given_one():
    sharding = NamedSharding(make_mesh(data=2), P("data"))
    with jax.set_mesh(make_mesh(data=4)):
        assert hg.host_to_global_array(WHOLE[0], partition=sharding).sharding == sharding
    with pytest.raises(hg.PartitionError, match="Use one mesh"):
        hg.host_to_global_array(WHOLE[0], partition=sharding, mesh=make_mesh([1, 0], data=2))


def test_only_axes_that_the_user_named_must_be_in_the_mesh():
    def spec_under(partition):
        mesh = make_mesh(data=2, context=2)
        return hg.host_to_global_array(WHOLE[0], partition=partition, mesh=mesh).sharding.spec

    assert spec_under("batch") == spec_under(hg.BatchAxes()) == P("data")
    assert spec_under(hg.BatchAxes(seq="context")) == P("data", "context")
    with pytest.raises(hg.PartitionError, match='"contxt", which the mesh lacks.*mean "context"'):
        spec_under(hg.BatchAxes(seq="contxt"))
    with pytest.raises(hg.PartitionError, match='"fsdp", which the mesh lacks'):
        spec_under(hg.BatchAxes(rows=("data", "fsdp")))
