"""Users' own classes around our sources."""

import functools

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests import writers
from tests.helpers import logged, make_mesh, outcome, whole_of


class Subset:
    def __init__(self, source, indices):
        self.source, self.indices, self.fingerprint = source, list(indices), source.fingerprint

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.source[self.indices[index]]


class Forwards(Subset):
    def __getattr__(self, name):
        return getattr(vars(self).get("source"), name)


class Many:
    """Another library's source, which can read many examples at once."""

    fingerprint = "many"

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return {"id": index}

    def __getitems__(self, indices):
        return [{"id": index} for index in indices]

    def read_batch(self, indices):
        return {"id": np.asarray(indices)}


class Reversed(Many):
    def __getitem__(self, index):
        return {"id": 47 - index}


class ReversedPack(hg.Pack):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)


class Noisy(Subset):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"noise": np.random.default_rng().random()}


class Preloaded(Subset):
    def __init__(self, source, indices):
        super().__init__(Examples(source), indices)


class Examples(list):
    def __init__(self, source):
        super().__init__(source)
        self.fingerprint = source.fingerprint


class Keeps(Subset):
    def __init__(self, source, indices):
        super().__init__(source, indices)
        self.read = functools.cache(super().__getitem__)

    def __getitem__(self, index):
        return self.read(index)


class Formats(Subset):
    def __init__(self, source, indices):
        super().__init__(source, indices)
        self.fingerprint = f"a subset of {source.fingerprint}"


def load(source, **options):
    defaults = {"mesh": make_mesh(data=2), "batch_size": 4, "transform": writers.id_of}
    return hg.Loader(source, **defaults | options)


def ids(loader):
    return [i for batch in loader for i in whole_of(batch).tolist()]


@pytest.fixture
def folder(tmp_path):
    return writers.write(tmp_path / "data", "parquet")


def test_a_loader_gives_what_getitem_does_whatever_else_a_class_forwards_or_inherits(folder):
    for inner in (writers.read(folder, "parquet"), Many()):
        assert ids(load(Forwards(inner, range(40, 48)))) == list(range(40, 48))
    assert ids(load(Reversed())) == list(range(48))[::-1]
    assert ids(load(ReversedPack([[i, 0] for i in range(8)], seq_len=1))) == list(range(8))[::-1]
    documents = Forwards(hg.Pack([[i, i] for i in range(8)], seq_len=1), [5, 6])
    documents = Forwards(documents, [1])
    assert documents[0]["inputs"].tolist() == [6] == ids(load(documents, epochs=4))[:1]


@pytest.mark.parametrize("wrapper", [Subset, Forwards, Noisy, Preloaded, Keeps, Formats])
def test_hosts_notice_an_unseeded_split_and_accept_a_seeded_one(run_hosts, folder, wrapper):
    def host():
        source = writers.read(folder, "parquet")
        seeded, unseeded = (
            wrapper(source, np.random.default_rng(seed).permutation(48)[:40])
            for seed in (7, jax.process_index())
        )
        return [outcome(lambda x=x: ids(load(x))) for x in (seeded, seeded, unseeded)]

    for first, again, error in run_hosts(host):
        assert first == again == np.random.default_rng(7).permutation(48)[:40].tolist()
        assert isinstance(error, hg.HostMismatchError)
        assert "as its wrapper picks them" in str(error)


def test_a_state_notices_another_split_without_reading_the_source(folder):
    source = writers.read(folder, "parquet")
    assert source.fingerprint  # which samples the files, whatever a wrapper picks
    reads = []
    source._dataset.fetch = lambda indices, epochs: reads.append(indices)
    state = load(Subset(source, range(40)), transform=None).get_state()
    load(Subset(source, range(40)), transform=None).set_state(state)
    with pytest.raises(hg.StateError, match="as its wrapper picks"):
        load(Subset(source, range(8, 48)), transform=None).set_state(state)
    assert reads == []


def test_a_wrapper_that_picks_at_random_is_no_false_alarm(folder):
    class Random(Subset):
        def __getitem__(self, index):
            return self.source[np.random.default_rng().integers(48)]

    source = Random(writers.read(folder, "parquet"), range(48))
    load(source).set_state(load(source).get_state())


@pytest.mark.parametrize(
    "how", ["a wrapper", "a wrapper in a worker", "two loaders", "one loader, in order"]
)
def test_fetching_blocks_again_and_again_is_named_with_its_cure(tmp_path, capfd, how):
    folder = writers.write(tmp_path / "data", "parquet", [128], size=10_000)

    def run(memory):
        hg.configure(memory=memory)
        first, second = (writers.read(folder, "parquet") for _ in range(2))
        options = {"shuffle": "order" not in how, "epochs": 3, "prefetch": 0}
        options |= {"workers": 1} if "worker" in how else {}
        loaders = [load(Subset(first, range(128)) if "wrapper" in how else first, **options)]
        loaders += [load(second, **options)] if how == "two loaders" else []
        with logged() as lines:
            assert len(list(zip(*loaders))) == 96
        lines += capfd.readouterr().err.splitlines()  # a worker's
        return [line for line in lines if "again and again" in line], loaders[0].stats.advice

    lines, advice = run("1.8MB" if how == "two loaders" else "400kB")
    if "order" in how:
        assert not lines and "again and again" not in advice
        return
    assert "00000.parquet" in lines[0] and len(lines) <= 2
    assert "again and again" in advice and "`memory`" in advice and "workers" not in advice
    assert run("8MB")[0] == []
