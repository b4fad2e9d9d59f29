"""Learns to forecast a made-up field from a Zarr store, with its latitudes split across hosts.

hostglobal launch --hosts 2 pipelines/weather.py --data weather.zarr

Each host fetches only the chunks of its own band of latitudes. The field drifts east, at a speed
that depends on the latitude, and the model learns that wind.
"""

import argparse
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import PartitionSpec as P

import hostglobal as hg

LATITUDES = 32
LONGITUDES = 64
SHIFTS = (0, 1, 2)  # cells that the field may move in a step
PARTITION = P(None, None, "lat")  # of rows, steps and latitudes
optimizer = optax.adam(0.05)


def write_weather(path):
    """Writes 100 days of a field that drifts and fades, and is stirred a little at each step."""
    rng = np.random.default_rng(0)
    winds = np.arange(LATITUDES) * len(SHIFTS) // LATITUDES
    fields = [rng.normal(size=(LATITUDES, LONGITUDES))]
    for _ in range(399):
        moved = np.stack([np.roll(row, wind) for row, wind in zip(fields[-1], winds)])
        fields.append(0.98 * moved + rng.normal(0, 0.2, moved.shape))

    dataset = xr.Dataset(
        {"temperature": (("time", "lat", "lon"), np.float32(fields))},
        {"time": xr.date_range("2020-01-01", periods=len(fields), freq="6h")},
    )
    # A chunk has an eighth of the latitudes, so up to 8 hosts each fetch only their own.
    chunks = (8, LATITUDES // 8, LONGITUDES)
    dataset.to_zarr(path, encoding={"temperature": {"chunks": chunks}}, consolidated=False)


@jax.jit
def mean_error(weights, windows):
    """The squared error of a forecast that weighs each latitude's shifts."""
    now = windows[:, 0]
    shifted = jnp.stack([jnp.roll(now, shift, axis=-1) for shift in SHIFTS], axis=-1)
    forecast = jnp.sum(shifted * weights[:, None], axis=-1)
    return jnp.mean((forecast - windows[:, 1]) ** 2)


@jax.jit
def train_step(weights, state, windows):
    updates, state = optimizer.update(jax.grad(mean_error)(weights, windows), state)
    return weights + updates, state


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default=Path("weather.zarr"))
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    if not jax.distributed.is_initialized():  # `hostglobal launch` has done it; a cluster has not
        jax.distributed.initialize()
    jax.set_mesh(hg.make_mesh({"lat": -1}))
    if jax.process_index() == 0 and not args.data.exists():
        write_weather(args.data)
    sync_global_devices("the store is written")

    # The last days are held out. Windows are taken afterwards, so none has days of both sides.
    steps = hg.sources.xarray(args.data)
    train = steps.filter([("time", "<", "2020-03-21")]).windows(2)
    held_out = steps.filter([("time", ">=", "2020-03-21")]).windows(2)

    zeros = np.zeros((LATITUDES, len(SHIFTS)), np.float32)
    weights = hg.host_to_global_array(zeros, partition="replicated")
    state = optimizer.init(weights)
    options = {"batch_size": 8, "partition": PARTITION}
    with hg.Loader(train, shuffle=hg.Blocks(4), epochs=None, **options) as loader:
        for batch in itertools.islice(loader, args.steps):
            # batch["time"] is on the host, and so is not given to the step.
            weights, state = jax.block_until_ready(train_step(weights, state, batch["temperature"]))
        fetched_bytes = loader.stats.fetched_bytes

    with hg.Loader(
        held_out, batch_size=len(held_out), partition=PARTITION, shuffle=False
    ) as loader:
        error = float(mean_error(weights, next(loader)["temperature"]))
    if jax.process_index() == 0:
        print(f"host 0 fetched {fetched_bytes} bytes")
        print(f"held-out error {error:.4f}, of which 0.04 is noise")


if __name__ == "__main__":
    main()
