"""A loader's state: a position in a stream, and a fingerprint of that stream."""

from collections.abc import Mapping
from typing import Any

from hostglobal.errors import StateError
from hostglobal.streaming.iterator import check_state

STATE_VERSION = 1
_MEANINGS = {
    "length": "the source's length",
    "seed": "the seed",
    "shuffle": "shuffle",
    "source": "the source's fingerprint",
}


def make_state(position: int, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {"version": STATE_VERSION, "position": position, "fingerprint": dict(fingerprint)}


def read_position(state: Any, fingerprint: Mapping[str, Any]) -> int:
    """The position in a saved state, if it is a position in this stream."""
    check_state(state, ("position", "fingerprint"), STATE_VERSION, "Loader")
    position, saved = state["position"], state["fingerprint"]
    if not hasattr(position, "__index__") or position < 0 or not isinstance(saved, Mapping):
        raise StateError(f"this state is damaged: {state!r}. Pass what get_state gave.")
    differences = [
        f"{_MEANINGS[key]} was {saved.get(key)!r} and is now {value!r}"
        for key, value in fingerprint.items()
        if saved.get(key) != value
    ]
    if differences:
        raise StateError(
            f"this state belongs to another stream: {'; '.join(differences)}. Use the source, seed "
            "and shuffle that it was saved with, or start anew without it."
        )
    return int(position)


def settings(position: int, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """What hosts compare before the first step."""
    named = {_MEANINGS[key].removeprefix("the "): value for key, value in fingerprint.items()}
    return named | {"position to start at": position}
