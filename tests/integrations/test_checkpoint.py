"""Streams in Orbax's checkpoints, and the states of other libraries' loaders."""

import json
import os
import pkgutil
import shutil
import signal
import time
from unittest import mock

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath
from jax.experimental import multihost_utils
from orbax.checkpoint.experimental import v1

import hostglobal as hg
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh, outcome, whole_of


def loader():
    return hg.Loader(np.arange(64), batch_size=4, mesh=make_mesh(data=4), shuffle=True)


def wrapped(**sizes):
    options = {"mesh": make_mesh(**sizes or {"data": 4}), "partition": "batch"}
    shard = hg.host_shard(**options)
    dataset = grain.MapDataset.range(64)[shard.index :: shard.count].batch(shard.batch_size(4))
    return hg.GlobalIterator(dataset, prefetch=4, **options)


def take(stream, steps):
    return [whole_of(next(stream)).tolist() for _ in range(steps)]


def save_and_go_on(stream, folder, api):
    """Saves after three steps, and returns the next three, taken while it is still saving."""
    take(stream, 2)
    if api == "v1":
        take(stream, 1)
        saving = v1.save_checkpointables_async(folder, {"data": stream})
        following = take(stream, 3)
        saving.result()
        return following
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=api == "async")
    with ocp.CheckpointManager(folder, options=options) as manager:
        args = ocp.args.Composite(data=hg.checkpoint.Save(stream), n=ocp.args.JsonSave({"n": 3}))
        take(stream, 1)
        manager.save(3, args=args)
        return take(stream, 3)


def restore(stream, folder, api):
    if api == "v1":
        v1.load_checkpointables(folder, {"data": stream})
    else:
        with ocp.CheckpointManager(folder) as manager:
            manager.restore(3, args=ocp.args.Composite(data=hg.checkpoint.Restore(stream)))
    return take(stream, 3)


def files_in(folder):
    return sorted(path.name for path in next(folder.rglob("data")).glob("*.json"))


@pytest.mark.parametrize("api", ["async", "sync", "v1"])
def test_a_loader_saves_one_file_and_restores_on_other_host_counts(run_hosts, tmp_path, api):
    folder = tmp_path / "run"
    following, _ = run_hosts(lambda: save_and_go_on(loader(), folder, api), hosts=2, devices=2)
    assert following == take(loader(), 6)[3:]
    assert files_in(folder) == ["loader.json"]
    assert run_hosts(lambda: restore(loader(), folder, api), hosts=4) == [following] * 4
    assert restore(loader(), folder, api) == following


@pytest.mark.parametrize("api", ["async", "v1"])
def test_an_iterator_saves_a_file_for_each_shard_and_needs_as_many(run_hosts, tmp_path, api):
    folder = tmp_path / "run"
    following, *_ = run_hosts(
        lambda: save_and_go_on(wrapped(data=2, model=2), folder, api), hosts=4
    )
    assert following[0] == [12, 14, 13, 15]
    assert files_in(folder) == ["shard-00000-of-00002.json", "shard-00001-of-00002.json"]
    assert run_hosts(lambda: restore(wrapped(), folder, api), hosts=2, devices=2) == [following] * 2
    for other in (wrapped, loader):
        error = outcome(lambda: restore(other(), folder, api))  # noqa: B023
        assert "as many shards as it was saved from" in f"{error} {error.__cause__}"


@pytest.mark.parametrize("api", ["async", "sync", "v1"])
def test_with_a_folder_for_each_host_every_host_has_its_state(run_hosts, tmp_path, api):
    def make():
        return {"data": loader(), "split": wrapped(), "replicas": wrapped(model=2, data=2)}

    def with_v0(folder, first, second):
        options = ocp.CheckpointManagerOptions(
            enable_async_checkpointing=api == "async",
            enable_per_process_directory_creation=True,
            multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=None),
            create=False,
        )
        with ocp.CheckpointManager(folder, options=options) as manager:
            args = {name: hg.checkpoint.Save(stream) for name, stream in first.items()}
            manager.save(1, args=ocp.args.Composite(**args))
            following = [take(stream, 2) for stream in first.values()]  # while it is still saving
            manager.wait_until_finished()
            args = {name: hg.checkpoint.Restore(stream) for name, stream in second.items()}
            manager.restore(1, args=ocp.args.Composite(**args))
        return following

    def with_v1(folder, first, second):
        os.chdir(folder)
        path = "/proc/self/cwd/1"  # it wants one path on all hosts
        context = v1.Context()
        context.multiprocessing.primary_host = None
        with context:
            saving = v1.save_checkpointables_async(path, first)
            following = [take(stream, 2) for stream in first.values()]
            saving.result()
            v1.load_checkpointables(path, second)
        return following

    def host():
        folder = tmp_path / f"host-{jax.process_index()}"
        folder.mkdir()
        first = make()
        second = make()
        for stream in first.values():
            next(stream)
        following = (with_v1 if api == "v1" else with_v0)(folder, first, second)
        return following, [take(stream, 2) for stream in second.values()]

    expected = [
        take(loader(), 3)[1:],
        [[4, 6, 5, 7], [8, 10, 9, 11]],
        [[4, 5, 6, 7], [8, 9, 10, 11]],
    ]
    assert run_hosts(host, hosts=2, devices=2) == [(expected, expected)] * 2
    for host in range(2):
        assert sorted(path.name for path in tmp_path.glob(f"host-{host}/1/*/*.json")) == [
            "loader.json",
            "shard-00000-of-00001.json",
            f"shard-0000{host}-of-00002.json",
        ]


def test_in_a_shared_folder_one_host_writes_each_file_whichever_is_primary(run_hosts, tmp_path):
    def host():
        written = []
        kind = type(epath.Path(tmp_path))
        write_text = kind.write_text
        stream = loader()

        def counted(path, *args, **options):
            written.append(path.name)
            return write_text(path, *args, **options)

        with mock.patch.object(kind, "write_text", counted):
            for primary in (0, 1):
                hosts = ocp.options.MultiprocessingOptions(primary_host=primary)
                options = ocp.CheckpointManagerOptions(multiprocessing_options=hosts)
                with ocp.CheckpointManager(tmp_path / f"v0-{primary}", options=options) as manager:
                    manager.save(0, args=hg.checkpoint.Save(stream))
                context = v1.Context()
                context.multiprocessing.primary_host = primary
                with context:
                    v1.save_checkpointables(tmp_path / f"v1-{primary}", {"data": stream})
        return written.count("loader.json")

    assert run_hosts(host, hosts=2, devices=2) == [4, 0]
    assert len(list(tmp_path.rglob("loader.json"))) == 4


def test_a_v1_checkpoint_is_not_committed_before_a_slow_host_has_written(run_hosts, tmp_path):
    def host():
        kind = type(epath.Path(tmp_path))
        write_text = kind.write_text

        def slowly(path, *args, **options):
            time.sleep(jax.process_index() * path.name.startswith("shard"))
            return write_text(path, *args, **options)

        with mock.patch.object(kind, "write_text", slowly):
            v1.save_checkpointables(tmp_path / "1", {"data": wrapped()})

    run_hosts(host, hosts=2, devices=2)
    assert len(list(tmp_path.glob("1/data/shard-*"))) == 2


def test_mistakes_with_orbax_say_what_to_do(tmp_path):
    with pytest.raises(hg.ConfigError, match="Pass the stream itself"):
        hg.checkpoint.Save(loader().get_state())
    with ocp.CheckpointManager(tmp_path) as manager:
        with pytest.raises(hg.StateError, match="has no get_state"):
            manager.save(0, args=hg.checkpoint.Save(hg.GlobalIterator([], mesh=make_mesh())))
        manager.save(1, args=hg.checkpoint.Save(loader()))
    next(tmp_path.rglob("loader.json")).write_text('{"version": 1, "sta')
    with ocp.CheckpointManager(tmp_path) as manager, pytest.raises(hg.StateError, match="damaged"):
        manager.restore(1, args=hg.checkpoint.Restore(loader()))


ODD = {
    "plain": [1, 2.5, None, "é", {"$": True}],
    7: (b"\0\xff", np.uint64(2**63)),
    "key": np.arange(4, dtype=np.uint32).reshape(2, 2),
}


class Remembers:
    def __init__(self, state):
        self.state = state

    def __iter__(self):
        return self

    def __next__(self):
        return np.ones(2)

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_a_frozen_checkpoint_with_values_that_json_lacks_restores(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint_v1", tmp_path / "run")
    inner = Remembers(None)
    streams = {"data": loader(), "odd": hg.GlobalIterator(inner, mesh=make_mesh(data=2))}
    with ocp.CheckpointManager(folder) as manager:
        args = {name: hg.checkpoint.Restore(stream) for name, stream in streams.items()}
        manager.restore(3, args=ocp.args.Composite(**args))
        assert repr(inner.state) == repr(ODD)
        manager.save(4, args=ocp.args.Composite(odd=hg.checkpoint.Save(streams["odd"])))
        unknown = hg.GlobalIterator(Remembers({"rng": object()}), mesh=make_mesh(data=2))
        with pytest.raises(hg.StateError, match=r"\['rng'\] is a object"):
            manager.save(5, args=ocp.args.Composite(odd=hg.checkpoint.Save(unknown)))
    assert take(streams["data"], 1) == take(loader(), 4)[3:]
    assert len({path.read_text() for path in folder.glob("[34]/odd/*.json")}) == 1
    old, new = (json.loads((folder / f"{n}/_CHECKPOINT_METADATA").read_text()) for n in (3, 4))
    assert new["item_handlers"]["odd"] == old["item_handlers"]["odd"]
    assert pkgutil.resolve_name(old["item_handlers"]["odd"]) is hg.checkpoint.StreamHandler


def test_a_state_of_bytes_is_text_and_both_versions_restore():
    inner = Remembers(b"\xff\0")
    stream = hg.GlobalIterator(inner, mesh=make_mesh(data=2))
    frozen = json.loads((FIXTURES / "iterator_state_v2.json").read_text())
    assert stream.get_state() == frozen
    old = {"version": 1, "shard_index": 0, "shard_count": 1, "step": 0, "iterator": b"\1"}
    for state, expected in [(old, b"\1"), (frozen, b"\xff\0")]:
        stream.set_state(state)
        assert inner.state == expected


def grain_loader(shard):
    options = grain.sharding.ShardOptions(shard.index, shard.count)
    return grain.DataLoader(
        data_source=grain.sources.RangeDataSource(0, 64, 1),
        sampler=grain.samplers.IndexSampler(64, options, shuffle=True, num_epochs=1, seed=0),
        operations=[grain.transforms.Batch(2)],
        shard_options=options,
    )


def hugging_face(shard):
    import datasets

    whole = datasets.Dataset.from_dict({"x": range(64)}).to_iterable_dataset(num_shards=4)
    dataset = whole.shard(shard.count, shard.index).batch(2).with_format("numpy")
    next(iter(dataset))  # as people do, to see the shapes
    return dataset


def torchdata(shard, workers=0):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(
        range(shard.index, 64, shard.count),
        batch_size=2,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        num_workers=workers,
    )


def torchdata_with_workers(shard):
    return torchdata(shard, workers=2)


@pytest.mark.parametrize("after", [0, 3])
@pytest.mark.parametrize("library", [grain_loader, hugging_face, torchdata, torchdata_with_workers])
def test_a_librarys_state_counts_the_batches_consumed(run_hosts, tmp_path, library, after):
    has_tensors = library.__name__.startswith("torchdata")
    if has_tensors:
        pytest.importorskip("torchdata")

    def host():
        def make():
            shard = hg.host_shard(partition="full", mesh=make_mesh())
            return hg.GlobalIterator(library(shard), mesh=make_mesh(), prefetch=4)

        def read(batch):
            return whole_of(jax.tree.leaves(batch)[0]).tolist()

        batches = check_resumes_exactly(make, read, steps=16, after=after)
        first = make()
        second = make()
        for _ in range(after):
            next(first)
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(0, args=hg.checkpoint.Save(first))
            manager.wait_until_finished()
            manager.restore(0, args=hg.checkpoint.Restore(second))
        assert [*map(read, second)] == batches[after:]
        second.reset()
        again = [*map(read, second)]
        if not has_tensors:
            second.set_state(json.loads(json.dumps(first.get_state())))
            assert read(next(second)) == batches[after]
        return batches, again

    for passes in run_hosts(host)[0]:
        assert sorted(np.ravel(passes)) == list(range(64))


def test_a_hugging_face_state_brings_its_epoch_along():
    import datasets

    def make(epoch):
        whole = datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(num_shards=8)
        dataset = whole.batch(2)
        dataset.set_epoch(epoch)
        return hg.GlobalIterator(dataset, mesh=make_mesh(data=2))

    first = make(3)
    second = make(0)
    next(first)
    second.set_state(first.get_state())
    assert [b["x"].tolist() for b in second] == [b["x"].tolist() for b in first]


def with_epochs(library):
    """An iterable, and what takes its `set_epoch`."""
    if library == "torchdata":
        stateful = pytest.importorskip("torchdata.stateful_dataloader")
        sampler = pytest.importorskip("torch.utils.data").DistributedSampler(range(12), 1, 0)
        return stateful.StatefulDataLoader(range(12), batch_size=4, sampler=sampler), sampler
    import datasets

    whole = datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(num_shards=6)
    dataset = whole.batch(4)
    return dataset, dataset


@pytest.mark.parametrize("after", [0, 1])
@pytest.mark.parametrize("library", ["torchdata", "hugging face"])
def test_set_epoch_counts_until_a_passs_first_batch(library, after):
    def rows(batches):
        return [np.asarray(b["x"] if isinstance(b, dict) else b).tolist() for b in batches]

    bare, epochs = with_epochs(library)
    expected = [epochs.set_epoch(epoch) or rows(bare) for epoch in range(3)]
    assert expected[0] != expected[1] != expected[2]
    iterable, epochs = with_epochs(library)
    first = hg.GlobalIterator(iterable, mesh=make_mesh(data=2))
    for epoch in range(3):
        first.reset()
        epochs.set_epoch(epoch)
        seen = rows(next(first) for _ in range(after))
        state = first.get_state()
        assert seen + rows(first) == expected[epoch]
    iterable, epochs = with_epochs(library)
    second = hg.GlobalIterator(iterable, mesh=make_mesh(data=2))
    second.set_state(state)
    epochs.set_epoch(2)
    assert rows(second) == expected[2][after:]
    second.set_state(state)
    second.reset()
    assert rows(second) == expected[2]
    if library == "hugging face" and after:
        second.set_state(state)
        epochs.set_epoch(0)
        with pytest.raises(hg.StateError, match="dataset.epoch"):
            next(second)


def test_a_notice_to_one_host_saves_all_at_one_step(tmp_path):
    def host():
        stream = hg.Loader(np.arange(64), batch_size=4, mesh=make_mesh(), epochs=None)
        with ocp.CheckpointManager(tmp_path, options=options) as manager:
            for step, batch in enumerate(stream, start=1):
                multihost_utils.process_allgather(batch, tiled=True)
                time.sleep(0.05)
                if step == 5 and jax.process_index() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                manager.save(step, args=hg.checkpoint.Save(stream))
                if manager.reached_preemption(step):
                    return step

    options = ocp.CheckpointManagerOptions(save_interval_steps=10**6)
    step, same = hg.testing.run_hosts(host, timeout=120)
    stream = hg.Loader(np.arange(64), batch_size=4, mesh=make_mesh(data=1), epochs=None)
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.restore(manager.latest_step(), args=hg.checkpoint.Restore(stream))
    assert stream.get_state()["position"] == 4 * step == 4 * same > 16
