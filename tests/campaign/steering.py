"""One run that is steered at random, in two phases on other topologies, by hosts that may differ.

tests/loader/steering/model.py draws the calls, and says what each step must have.
"""

import functools
import json

import numpy as np

import hostglobal as hg
from tests.campaign.trial import (
    AS_EXPECTED,
    MISMATCH,
    Errors,
    choose_layout,
    hosts_in,
    is_right,
    worst_of,
)
from tests.helpers import outcome
from tests.loader.order import oracle
from tests.loader.steering import model

OMITS = "a host omits a change"
# A host that has omitted a call hears of it once the others have given up.
FAULTS = {
    OMITS: Errors(victim=hg.HostFailedError | hg.HostMismatchError, others=hg.HostTimeoutError),
    "a change with other values": MISMATCH,
    "another kind of change": MISMATCH,
}
CHANGES = ("set_weights", "skip", "exclude")
FIRST_IDS = {"a": 1, "b": 101, "c": 201}
LENGTH = 13
CALLS = 12  # in each phase


def part_in_model(name):
    def example(count):
        epoch, place = divmod(count, LENGTH)
        return FIRST_IDS[name] + oracle.permutation(0, name, LENGTH, epoch)[place]

    records = {
        FIRST_IDS[name] + n: {"part": name, "file": None, "record": n} for n in range(LENGTH)
    }
    return model.Part(example, LENGTH, records)


def run(trial, kind):
    trial.traits.add("steering")
    if kind:
        trial.traits.add(f"fault: {kind}")
    parts = {name: part_in_model(name) for name in FIRST_IDS}
    in_model = model.Run(parts, {0: dict.fromkeys(parts, 1)}, exact=True)

    outcomes = []
    for phase in range(2):
        fault = kind if phase else None
        calls = []
        while not calls or calls[-1][0] not in CHANGES or len(calls) < CALLS:
            calls += model.script(trial.shared, in_model, 1)
        layout = choose_layout(trial.shared, has_fault=bool(fault))
        victim = trial.shared.choice(hosts_in(layout))
        trial.meet()
        if trial.me in hosts_in(layout):
            with open_loader(
                trial, layout, is_hasty=fault == OMITS and trial.me != victim
            ) as loader:
                outcomes.append(run_phase(trial, loader, calls, phase, fault, trial.me == victim))
    return worst_of(outcomes)


def open_loader(trial, layout, *, is_hasty):
    parts = {name: first + np.arange(LENGTH) for name, first in FIRST_IDS.items()}
    return hg.Loader(
        hg.Mix(parts),
        batch_size=model.BATCH,
        mesh=trial.mesh(layout),
        partition="batch",
        shuffle=True,
        epochs=None,
        with_valid=True,
        prefetch=trial.own.choice([0, 1, 4]),
        timeout=4 if is_hasty else 60,
    )


def run_phase(trial, loader, calls, phase, fault, is_victim):
    """The last call is a change, and is the one that has the fault."""
    state_file = trial.folder / "state.json"
    if phase:
        loader.set_state(json.loads(state_file.read_text()))

    for number, (name, argument, rows, step, _) in enumerate(calls, start=1):
        trial.jitter()
        if fault and number == len(calls):
            state = loader.get_state()
            error = outcome(
                functools.partial(misbehave, loader, name, argument, is_victim and fault)
            )
            if not isinstance(error, FAULTS[fault].on(is_victim)):
                return f"wrong error: {error!r}"
            if fault == OMITS:
                return AS_EXPECTED
            if loader.get_state() != state:
                return "silently wrong: a refused change had an effect"

        if name == "next":
            batch, valid = trial.next(loader)
            ids = [id_ or 0 for id_ in rows]
            if not is_right(batch, ids) or not is_right(valid, np.array(ids, bool)):
                return f"silently wrong: the batch before step {step}"
        elif name == "restore":
            loader.set_state(loader.get_state())
        else:
            getattr(loader, name)(argument)
        if loader.step != step:
            return f"silently wrong: at step {loader.step}, and not {step}"

    if not phase and is_victim:  # some one host has that part, with or without a fault
        state_file.write_text(json.dumps(loader.get_state()))
    return AS_EXPECTED


def misbehave(loader, name, argument, fault):
    if not fault:
        getattr(loader, name)(argument)
    elif fault == OMITS:
        for _ in loader:
            pass
    elif fault == "another kind of change":
        loader.set_weights({"a": 1}) if name == "skip" else loader.skip(1)
    elif name == "set_weights":
        loader.set_weights(argument | {"a": argument["a"] + 100, "b": argument["b"] + 1})
    elif name == "skip":
        loader.skip(argument + 1)
    else:
        loader.exclude(argument[1:])
