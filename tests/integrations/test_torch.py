"""PyTorch's tensors. It is not among the extras: run `make test WITH=torch`."""

import jax.numpy as jnp
import pytest

import hostglobal as hg
from tests.helpers import make_mesh

torch = pytest.importorskip("torch")


def load(source, **options):
    return hg.Loader(source, mesh=make_mesh(data=2), batch_size=4, **options)


def test_torch_bfloat16_leaves_keep_their_values_and_dtype():
    rows = (torch.arange(8.0).reshape(4, 2) / 4).to(torch.bfloat16).requires_grad_()
    for lifted in (
        hg.host_to_global_array(rows.T.T, mesh=make_mesh(data=2)),
        next(load(list(rows))),
        next(load({"x": rows}))["x"],
        next(load(torch.utils.data.TensorDataset(rows)))[0],
    ):
        assert (lifted.dtype, lifted.tolist()) == (jnp.bfloat16, rows.tolist())


def test_a_tensor_edited_in_place_stays_as_it_was():
    edited = load([torch.zeros(1)] * 4, transform=lambda x, _: x.add_(10), epochs=2)
    assert [int(batch.sum()) for batch in edited] == [40, 40]
