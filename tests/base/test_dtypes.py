"""Which dtypes can go to a device."""

import jax.numpy as jnp
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import assert_stores, make_mesh


def test_a_float8_that_shares_its_letter_with_a_long_double_is_lifted():
    values = np.array([0.5, 2], jnp.float8_e4m3fnuz)
    assert_stores(hg.host_to_global_array(values, mesh=make_mesh(data=2)), values)


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_long_doubles_are_refused(dtype):
    with pytest.raises(hg.DtypeError, match="cannot go to a device"):
        hg.host_to_global_array(np.ones(2, dtype), mesh=make_mesh(data=2))
