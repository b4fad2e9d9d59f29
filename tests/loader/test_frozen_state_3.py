"""States of version 3, as first written. The fixture is never edited."""

import json

import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import FIXTURES, make_mesh


class Picking:
    """A wrapper of one of our sources, for which a state has a `selection`."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return self.inner[2 * index]


def packed(length):
    return hg.Pack([list(range(i, i + length)) for i in range(12)], seq_len=8, method="fit")


def many_stages():
    parts = {f"{i}": np.arange(100 * i, 100 * i + 9) for i in range(40)}
    weights = {at: {name: 1 + (at + int(name)) % 3 for name in parts} for at in range(30)}
    return hg.Mix(parts, weights=weights, exact=True)


SOURCES = {
    "bare": lambda: np.arange(20),
    "wrapper": lambda: Picking(packed(7)),
    "many stages": many_stages,
    "tokens, temperature and a cap": lambda: hg.Mix(
        {"a": packed(7), "b": packed(4)}, temperature=3, unit="tokens", max_epochs={"b": 1.5}
    ),
}


def load(name):
    shuffle = hg.Blocks(2, size=4) if name == "bare" else True
    options = {"batch_size": 8, "mesh": make_mesh(data=2), "shuffle": shuffle, "epochs": None}
    return hg.Loader(SOURCES[name](), **options)


def values(batch):
    return (batch["inputs"][:, 0] if isinstance(batch, dict) else batch).tolist()


@pytest.mark.parametrize("name", SOURCES)
def test_a_frozen_state_restores_and_is_written_again(name):
    frozen = json.loads((FIXTURES / "loader_states_v3.json").read_text())[name]
    with load(name) as loader:
        loader.set_state(frozen["state"])
        state = json.loads(json.dumps(loader.get_state()))
        if name == "wrapper":  # it has no fingerprint, so version 4 has its sampled leaves
            assert state["fingerprint"]["parts"][0].pop("leaves")
            state["version"] = 3
        assert state == frozen["state"]
        assert values(next(loader)) == frozen["next"]
