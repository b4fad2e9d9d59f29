"""What it costs to change a running loader, to count what it has seen, and to stack batches."""

import contextlib
import json
import struct
import time

import numpy as np

import hostglobal as hg
from benchmarks.timing import all_devices, compare, in_turns, per_call

STEP_SECONDS = 0.05
STEPS = 20
SEQ_LEN = 1024
CALLS = 100_000
ROWS_SEEN = 10_000_000


def reversed_row(example, rng):
    return {"tokens": example["tokens"][::-1]}


def mix_of(parts, rows=2000, width=SEQ_LEN):
    tokens = np.random.default_rng(0).integers(50_000, size=(rows, width), dtype=np.int32)
    return hg.Mix({f"part {n}": {"tokens": tokens + n} for n in range(parts)})


def random_weights(rng, parts):
    return {f"part {n}": weight for n, weight in enumerate(rng.random(parts) + 0.1)}


def changing_weights(rounds):
    """A sleep stands in for the device's step, which leaves the cores free."""
    options = {"batch_size": 64, "mesh": all_devices(), "shuffle": True, "epochs": None}
    rng = np.random.default_rng(0)
    loaders = contextlib.ExitStack()

    def loop(when):
        loader = hg.Loader(mix_of(8), transform=reversed_row, workers=1, **options)
        loaders.enter_context(loader)

        def step():
            next(loader)
            ends_at = time.perf_counter() + STEP_SECONDS
            if when == "during":  # from the step before's losses, as JAX's dispatch allows
                loader.set_weights(random_weights(rng, 8))
            time.sleep(max(0, ends_at - time.perf_counter()))
            if when == "after":
                loader.set_weights(random_weights(rng, 8))

        return per_call(step, STEPS)

    peer = "the same loop with no call"
    samples = in_turns({"during": loop("during"), "after": loop("after"), peer: loop(None)}, rounds)
    loaders.close()
    results = []
    for when in ("during", "after"):
        work = f"set_weights {when} each step of 50 ms"
        results += compare(work, samples, {peer: 1 / 1.05}, ours=when)
    return results


def stacking(rounds):
    def loader(**options):
        common = {"batch_size": 1024, "mesh": all_devices(), "shuffle": True, "epochs": None}
        return hg.Loader(mix_of(2, rows=20_000, width=512), **common, **options)

    peer = "the same rows in one piece"
    with loader(microbatches=4) as stacked, loader() as flat:
        assert next(stacked)["tokens"].shape == (4, 256, 512)
        samplers = {
            "hostglobal": per_call(stacked.__next__, 200),
            peer: per_call(flat.__next__, 200),
        }
        return compare("1,024 rows as 4 micro-batches", in_turns(samplers, rounds), {peer: 1})


def on_hosts(rounds, folder):
    return changing_weights(rounds) + stacking(rounds)


def state_after_many_calls():
    def loader():
        return hg.Loader(
            mix_of(20, width=1), batch_size=64, mesh=all_devices(), epochs=None, prefetch=0
        )

    rng = np.random.default_rng(0)
    steered = loader()
    for _ in range(CALLS):
        steered.set_weights(random_weights(rng, 20))
        next(steered)
    text = json.dumps(steered.get_state())

    resumed = loader()
    started_at = time.perf_counter()
    resumed.set_state(json.loads(text))
    batch = next(resumed)
    seconds = time.perf_counter() - started_at
    assert np.array_equal(batch["tokens"], next(steered)["tokens"])
    return {"calls on 20 parts": CALLS, "state, kB": len(text) / 1e3, "restore, s": seconds}


def counting(folder):
    """Counts most of an epoch of packed rows, with skips and exclusions in it."""
    # Megatron's index of documents of 2 to 33 tokens, which make rows of 16.
    lengths = np.random.default_rng(0).integers(
        2, 34, size=ROWS_SEEN + ROWS_SEEN // 10, dtype="<i4"
    )
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    with open(folder / "tokens.bin", "wb") as file:
        file.truncate(2 * int(lengths.sum(dtype=np.int64)))
    with open(folder / "tokens.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1))
        for table in (lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")):
            table.tofile(file)

    rows = hg.Pack(hg.sources.documents(folder / "tokens.bin"), seq_len=16)
    loader = hg.Loader(rows, batch_size=1000, mesh=all_devices(), shuffle=True, epochs=None)
    for tenth in range(10):
        loader.exclude(
            {"file": folder / "tokens.bin", "record": 9973 * n + tenth} for n in range(100)
        )
        loader.skip(3)
        loader.seek(loader.step + ROWS_SEEN // 10_000)

    started_at = time.perf_counter()
    seen = loader.seen()[None]
    seconds = time.perf_counter() - started_at
    assert seen["examples"] == ROWS_SEEN and seen["tokens"] < 16 * ROWS_SEEN
    return {"packed rows seen": ROWS_SEEN, "excluded records": 1000, "seen, s": seconds}


def on_one_host(rounds, folder):
    return [], [state_after_many_calls(), counting(folder)]
