"""The batches and states of the first release."""

import json

import pytest

import hostglobal as hg
from tests.release import streams
from tests.release.streams import CASES, FIXTURES, SAVED_AFTER, STEPS, digests

FROZEN = json.loads((FIXTURES / "release_1.json").read_text())


def check(stream, frozen):
    with stream:
        assert digests(stream, STEPS) == frozen["batches"]
        stream.set_state(frozen["state"])
        saved_anew = json.loads(json.dumps(stream.get_state()))
        assert digests(stream, STEPS - SAVED_AFTER) == frozen["batches"][SAVED_AFTER:]
        stream.set_state(saved_anew)
        assert digests(stream, 1) == frozen["batches"][SAVED_AFTER : SAVED_AFTER + 1]


@pytest.mark.parametrize(("name", "how"), CASES)
def test_a_loader_gives_the_same_batches_and_takes_the_old_state(name, how, tmp_path):
    check(streams.loader(name, how, tmp_path), FROZEN[f"{name}, {how}"])


def test_an_iterator_takes_the_old_state():
    check(streams.wrapped_grain(), FROZEN["wrapped grain"])


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("array", "mapping"),
        ("array", "long array"),
        ("mapping", "in order"),
        ("raw tokens", "raw tokens with documents"),
        ("own fingerprint", "own class"),
        ("our fingerprint in a list", "our fingerprint in a string"),
        ("mix", "wide mix"),
        ("array", "mix of one"),
    ],
)
def test_an_old_state_of_another_stream_is_refused(name, other, tmp_path):
    with pytest.raises(hg.StateError):
        streams.loader(other, "plain", tmp_path).set_state(FROZEN[f"{name}, plain"]["state"])
