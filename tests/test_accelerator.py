"""What only a GPU can show. It is skipped where JAX has no plugin for one."""

import importlib.util
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.base import _jax
from tests.helpers import ROOT


def behind_a_busy_device(batches):
    """Each batch's values, read only once all have been sent while the device had a queue."""
    work = jax.jit(lambda x: jnp.tanh(x @ x))
    x = jnp.ones((4096, 4096))
    kept = []
    for batch in batches:
        for _ in range(8):
            x = work(x)
        kept.append(batch)
    return jax.device_get(kept)


def a_reused_buffer_does_not_change_what_was_lifted(mesh):
    def batches(buffer):
        for step in range(24):
            buffer[...] = step
            yield buffer

    assert _jax.make_copying_put(jax.NamedSharding(mesh, jax.P()), (8,), np.dtype("i4"))
    for dtype, width in [(np.int32, 4), (np.int32, 1 << 20), (np.int64, 1 << 18)]:
        stream = hg.GlobalIterator(batches(np.empty((8, width), dtype)), mesh=mesh)
        found = behind_a_busy_device(stream)
        assert [np.unique(each).tolist() for each in found] == [[step] for step in range(24)]


def pooled_memory_is_not_reused_before_its_transfer(mesh):
    source = np.arange(64, dtype=np.int32)[:, None] * np.ones(1 << 19, np.int32)
    found = behind_a_busy_device(hg.Loader(source, batch_size=8, mesh=mesh, epochs=4))
    np.testing.assert_array_equal(np.concatenate(found), np.tile(source, (4, 1)))


def ragged_rows_from_workers_that_have_no_gpu_come_back_by_id(mesh):
    def transform(i, rng):
        assert i != 5
        return {"id": i, "x": [i] * i, "backend": jnp.zeros(()).device.platform}

    options = {
        "pad": hg.Pad({"x": 0}, lengths=(8, 32)),
        "partition": {"*": "full", "backend": "host"},
    }
    options |= {"remainder": "pad", "with_valid": True, "skip_bad": 1, "workers": 2}
    sums = {}
    for batch, valid in hg.Loader(
        range(21), batch_size=8, mesh=mesh, transform=transform, **options
    ):
        ids, totals, backends = hg.own_rows(
            (batch["id"], batch["x"].sum(1), batch["backend"]), valid
        )
        assert set(backends) == {"cpu"}
        sums |= zip(ids.tolist(), totals.tolist())
    assert sums == {i: i * i for i in range(21) if i != 5}


CHECKS = [
    a_reused_buffer_does_not_change_what_was_lifted,
    pooled_memory_is_not_reused_before_its_transfer,
    ragged_rows_from_workers_that_have_no_gpu_come_back_by_id,
]


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="JAX has no GPU plugin")
@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_on_a_gpu(name):
    code = f"import hostglobal as hg, {__name__} as t; t.{name}(hg.make_mesh({{'data': -1}}))"
    env = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, check=True, timeout=240)
