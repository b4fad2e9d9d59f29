"""With one device in all, no mesh is needed."""

import jax
import numpy as np
import pytest

import hostglobal as hg
from tests.helpers import make_mesh, outcome


def test_one_device_needs_no_mesh(run_hosts):
    def host():
        rows = np.arange(4)
        with hg.Loader(rows, batch_size=2) as loader:
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
        with hg.GlobalIterator([rows]) as iterator:
            assert jax.jit(jax.numpy.sum)(next(iterator)) == 6
        assert hg.host_to_global_array(rows).sharding.mesh == hg.make_mesh({"data": 1})
        assert hg.all_reduce(3) == 3

        # A mesh that is set still wins, and a bare spec never has the names of the default.
        with jax.set_mesh(make_mesh(rows=1)):
            assert hg.host_to_global_array(rows).sharding.mesh.axis_names == ("rows",)
        assert "there is no mesh" in str(outcome(lambda: hg.data_partition_type_to_spec("full")))

    run_hosts(host, hosts=1, devices=1)


def test_several_devices_still_need_one():
    with pytest.raises(hg.PartitionError, match="there is no mesh"):
        hg.Loader(np.arange(8), batch_size=8)
