"""The loader on real hosts."""

import itertools

import grain
import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import check_resumes_exactly, make_mesh, outcome, whole_of


class Counted:
    fingerprint = "counted"

    def __init__(self, length):
        self.length, self.reads = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        return {"x": np.arange(4) + 10 * index, "y": index + 1, "id": f"#{index}"}


def augment(example, rng):
    return example | {"x": example["x"] + 1000 * rng.integers(100)}


def global_batches(mesh, partition):
    options = {"shuffle": True, "seed": 5, "epochs": 2, "remainder": "pad", "with_valid": True}
    partition = partition | {"id": "skip"}
    loader = hg.Loader(
        Counted(13), batch_size=8, mesh=mesh, partition=partition, transform=augment, **options
    )
    return [jax.tree.map(lambda x: whole_of(x).tolist(), step) for step in loader]


@pytest.mark.parametrize(
    ("hosts", "devices", "mesh", "partition"),
    [
        (2, 2, {"data": 4}, {"*": "full"}),
        (2, 2, {"seq": 2, "data": 2}, {"*": "batch"}),
        (2, 2, {"model": 2, "data": 2}, {"x": "full", "y": "batch"}),
        (2, 2, {"data": 4, "order": [0, 2, 3, 1]}, {"x": "full", "y": "replicated"}),
        (4, 1, {"data": 2, "model": 2}, {"x": jax.P("data", "model"), "y": "batch"}),
        (4, 1, {"data": 4}, {"*": "full"}),
    ],
)
def test_batches_are_the_same_on_any_topology(run_hosts, hosts, devices, mesh, partition):
    expected = global_batches(make_mesh(data=1), {"*": "full"})
    assert sorted(y for batch, _ in expected for y in batch["y"]) == sorted(
        [0] * 6 + [*range(1, 14)] * 2
    )
    found = run_hosts(
        lambda: global_batches(make_mesh(**mesh), partition), hosts=hosts, devices=devices
    )
    assert found == [expected] * hosts


def test_each_host_reads_only_its_rows(run_hosts):
    def host():
        source, partition = Counted(8), {"*": "batch", "id": "host"}
        loader = hg.Loader(
            source, batch_size=4, mesh=make_mesh(pipe=2, data=2), partition=partition
        )
        return [name for batch in loader for name in batch["id"].value], source.reads

    even, odd = [0, 1, 4, 5], [2, 3, 6, 7]
    assert run_hosts(host, hosts=4) == [([f"#{i}" for i in own], own) for own in (even, odd) * 2]


def test_state_from_two_hosts_restores_a_loader_on_one_but_not_an_iterator(run_hosts):
    def make():
        return hg.Loader(np.arange(32), batch_size=4, mesh=make_mesh(data=2), shuffle=True)

    def wrap():
        shard = hg.host_shard(partition="full", mesh=make_mesh(data=2))
        dataset = grain.MapDataset.range(32)[shard.index :: shard.count].batch(shard.batch_size(4))
        return hg.GlobalIterator(dataset, mesh=make_mesh(data=2))

    def host():
        def read(batch):
            return whole_of(batch).tolist()

        check_resumes_exactly(wrap, read, steps=8, after=3)
        batches = check_resumes_exactly(make, read, steps=8, after=3)
        loader = make()
        list(itertools.islice(loader, 3))
        return batches, loader.get_state(), wrap().get_state()

    (batches, state, wrapped), (_, same, _) = run_hosts(host, hosts=2)
    assert state == same
    loader = make()
    loader.set_state(state)
    assert [batch.tolist() for batch in loader] == batches[3:]
    with pytest.raises(hg.StateError, match="shard 0 of 2, but host 0 reads shard 0 of 1"):
        wrap().set_state(wrapped)


def test_hosts_with_other_seeds_sources_or_positions_fail_at_the_first_step(run_hosts):
    def host():
        me, options = jax.process_index(), {"batch_size": 4, "mesh": make_mesh(), "shuffle": True}
        seeded = hg.Loader(np.arange(8), seed=me, **options)
        sharded = hg.Loader(np.arange(16)[me::2], **options)
        restored = hg.Loader(np.arange(8), **options)
        next(restored)
        restored.set_state(restored.get_state() | {"position": 4 * me})
        return [outcome(loader.__next__) for loader in (seeded, sharded, restored)]

    for errors in run_hosts(host, hosts=2):
        for error, what in zip(errors, ["seed", "source's fingerprint", "position"], strict=True):
            assert isinstance(error, hg.HostMismatchError)
            assert f"hosts disagree on the {what}" in str(error)


def test_a_dataset_that_each_host_sharded_or_shuffled_itself_is_found(run_hosts):
    def host():
        import datasets

        me, table = jax.process_index(), datasets.Dataset.from_dict({"x": list(range(32))})
        sources = [
            table.shuffle(seed=me),
            grain.MapDataset.range(32)[me::2],
            [{"x": i} for i in range(me, 32, 2)],
            table.with_transform(lambda rows: {"x": [x + me for x in rows["x"]]}),
        ]
        loaders = [hg.Loader(source, batch_size=8, mesh=make_mesh()) for source in sources]
        loaders += [hg.Loader(sources[1], batch_size=8, mesh=make_mesh(), check="shapes")]
        return [isinstance(outcome(each.__next__), hg.HostMismatchError) for each in loaders]

    assert run_hosts(host, hosts=2) == [[True, True, True, False, False]] * 2


def test_both_hosts_see_both_parts_of_a_mix(run_hosts):
    def host():
        mix = hg.Mix({"a": np.arange(10), "b": np.arange(100, 1100)}, weights={"a": 1, "b": 1})
        loader = hg.Loader(mix, batch_size=4, mesh=make_mesh(), shuffle=True, epochs=None)
        return np.concatenate([hg.global_to_host_array(b) for b in itertools.islice(loader, 30)])

    for values in run_hosts(host, hosts=2):
        assert ((values < 10).sum(), (values >= 100).sum()) == (30, 30)


def test_a_source_that_repeats_within_a_batch_is_no_false_alarm(run_hosts):
    def host():
        return len(list(hg.Loader(np.arange(2), batch_size=4, mesh=make_mesh(), epochs=10)))

    assert run_hosts(host, hosts=2) == [5, 5]
