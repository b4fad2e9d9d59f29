"""States of version 2, as first written. The fixture is never edited."""

import dataclasses
import datetime
import json
import pathlib

import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import FIXTURES, in_version_3
from tests.release import streams

FROZEN = json.loads((FIXTURES / "loader_states_v2.json").read_text())
BATCHES = json.loads((FIXTURES / "release_1.json").read_text())


@dataclasses.dataclass
class Record:
    name: str


def of_all_types():
    def example(i):
        ragged = [[i], [i, i]], np.array([b"a", b"bc"]), np.array([f"#{i}"], object)
        objects = Record(f"#{i}"), pathlib.Path("a/b"), datetime.date(2020, 1, 1 + i), {i, "s"}
        return {"plain": (None, True, i / 3, 2**70, "é", b"\0"), 7: ragged, "objects": objects}

    source = [example(i) for i in range(20)]
    return hg.Loader(source, mesh=streams.mesh(), batch_size=4, transform=lambda *_: 0)


@pytest.mark.parametrize("name", sorted(set(FROZEN) - {"all types"}))
def test_a_frozen_state_restores(name, tmp_path):
    with streams.loader(name, "plain", tmp_path) as loader:
        loader.set_state(FROZEN[name])
        state = json.loads(json.dumps(loader.get_state()))
        if name == "our fingerprint passed on":  # a wrapper, for which version 3 has one more key
            assert state["fingerprint"]["parts"][0].pop("selection")
        if name == "own class":  # it has no fingerprint, so version 4 has its sampled leaves
            assert state["fingerprint"]["parts"][0].pop("leaves")
            state["version"] = 3
        assert state == in_version_3(FROZEN[name])
        assert streams.digests(loader, 1) == BATCHES[f"{name}, plain"]["batches"][3:4]


def test_values_of_all_types_have_frozen_digests():
    assert of_all_types().get_state() == in_version_3(FROZEN["all types"])
