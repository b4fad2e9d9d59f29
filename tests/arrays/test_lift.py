"""One batch on one host: trees, values and errors."""

import collections
import dataclasses
import enum
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import hostglobal as hg
from hostglobal.arrays import lifter
from hostglobal.base import _jax, buffers
from tests.helpers import assert_stores, make_mesh, outcome

Pair = collections.namedtuple("Pair", "x y")
ROWS = np.arange(32, dtype=np.int32).reshape(4, 8)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    tokens: np.ndarray
    scale: float


@pytest.fixture(params=["private", "missing", "wrong"], autouse=True)
def route(request, monkeypatch):
    """Every test runs on the private put, and on the public one with that gone or broken."""
    real = _jax._private_put

    def missing(*args):
        raise AttributeError("batched_device_put")

    def wrong(*args):
        return lambda blocks: real(*args)(blocks[::-1])

    monkeypatch.setattr(
        _jax, "_private_put", {"missing": missing, "wrong": wrong}.get(request.param, real)
    )
    _jax._private_put_works.cache_clear()
    lifter._shared_lifter.cache_clear()
    assert _jax._private_put_works() == (request.param == "private")
    yield
    _jax._private_put_works.cache_clear()
    lifter._shared_lifter.cache_clear()


def lift(batch, partition="full", **options):
    return hg.host_to_global_array(batch, partition=partition, mesh=make_mesh(data=2), **options)


@pytest.mark.parametrize("explicit", [False, True])
def test_batch_fits_each_leafs_rank(explicit):
    mesh = make_mesh(data=1, seq=2, explicit=explicit)
    batch = [np.arange(4), ROWS, np.arange(256).reshape(4, 8, 8)]
    lifted = hg.host_to_global_array(batch, partition="batch", mesh=mesh)
    assert [x.sharding.spec for x in lifted] == [P("data"), P("data", "seq"), P("data", "seq")]
    for array, whole in zip(lifted, batch):
        assert_stores(array, whole)
        assert jax.typeof(array) == jax.typeof(jax.device_put(whole, array.sharding))
        assert jax.jit(jnp.sum)(array) == whole.sum()


def test_a_spec_that_splits_a_missing_dimension_names_the_first_leaf_that_lacks_it():
    batch = {"a": np.zeros((4, 8, 8)), "b": np.zeros((4, 8)), "c": np.zeros(4)}
    with pytest.raises(hg.PartitionError, match=r'splits dimension 2, but batch\["b"\]'):
        lift(batch, P(None, None, "data"))
    assert lift(batch, P("data", None, None))["c"].sharding.spec == P("data")


@pytest.mark.parametrize(
    ("batch", "partition"),
    [
        (Batch(ROWS, 0.5), Batch("full", "replicated")),
        (Batch(ROWS, 0.5), {"*": "FULL", "scale": hg.DataPartitionType.REPLICATED}),
        (Pair(ROWS, 0.5), {0: "full", "y": P()}),
        ((ROWS, 0.5), ("batch", "replicated")),
        ({"a": {"b": [ROWS]}, "c": 0.5, "d": None}, {"a": "full", "c": "replicated"}),
        (collections.OrderedDict(z=ROWS, a=0.5), {"a": "replicated", "z": "full"}),
    ],
)
def test_a_prefix_tree_reaches_into_any_pytree(batch, partition):
    lifted = lift(batch, partition)
    assert jax.tree.structure(lifted) == jax.tree.structure(batch)
    rows, scale = jax.tree.leaves(lifted)
    assert_stores(rows, ROWS)
    assert (rows.sharding.spec, scale.sharding.spec, float(scale)) == (P("data"), P(), 0.5)


@pytest.mark.parametrize(
    ("batch", "partition", "message"),
    [
        ({"tokens": ROWS}, {"token": "full"}, "names the key 'token'.*Did you mean \"tokens\""),
        ({"x": ROWS}, {"*": "full", "id": "skip"}, "names the key 'id'"),
        ({"x": ROWS, "y": ROWS}, {"x": "full"}, r'batch\["y"\] has no partition'),
        ({"x": ROWS}, {"x": {"y": "full"}}, "a single ndarray"),
        ({"x": ROWS}, {"x": None}, "its partition is None"),
        ({"x": 3}, "batch", r'on host 0, batch\["x"\] is a scalar.*"replicated"'),
        (ROWS, "ful", 'Did you mean "full"'),
        (ROWS, P("date"), 'Did you mean "data"'),
        (ROWS, P("data", "data"), "twice"),
        (ROWS, P(P.UNCONSTRAINED), "does not say where"),
        (ROWS, P("data", ...), "has a `...`. Write None"),
        (ROWS, hg.BatchAxes(rows=("dp",)), "the mesh has only"),
        (ROWS[:3], "full", "3 rows.*2 shards.*2 or 4"),
    ],
)
def test_a_partition_that_does_not_fit_says_why(batch, partition, message):
    with pytest.raises(hg.PartitionError, match=message):
        lift(batch, partition)


def test_an_integer_that_does_not_fit_is_an_error_and_one_that_does_is_narrowed():
    for bad in (np.int64([2**32 + 5, 0]), np.int64([-(2**31) - 1, 0]), np.uint64([2**32, 0])):
        with pytest.raises(hg.DtypeError, match=rf'batch\["id"\] holds {bad[0]}'):
            lift({"id": bad})
    assert lift(np.int64([5, -(2**31)])).dtype == np.int32
    with jax.enable_x64(True):
        assert lift(np.int64([2**32 + 5, 0])).tolist() == [2**32 + 5, 0]


def test_the_last_value_of_a_large_leaf_is_checked_too():
    large = np.arange(1 << 20).reshape(64, -1)
    assert_stores(lift(large), large)
    large[-1, -1] = 2**31
    with pytest.raises(hg.DtypeError):
        lift(large, copy=False)


def test_a_finite_float_must_stay_finite():
    for bad in (np.array([1e39, 0]), np.array([0, 1e39j]), np.array([-1e300, np.inf], ">f8")):
        with pytest.raises(hg.DtypeError, match="infinite"):
            lift(bad)
    fine = np.array([np.inf, np.nan, 1e-300, 3.4e38])
    np.testing.assert_array_equal(lift(fine), fine.astype(np.float32))


@pytest.mark.parametrize(("size", "offset"), [(1024, 0), (16 << 20, 0), (16 << 20, 4)])
def test_overwriting_the_buffer_after_the_call_changes_nothing(size, offset):
    buffer = buffers.empty((size + offset,), np.dtype(np.uint8))[offset:].view(np.int32)
    assert buffer.ctypes.data % 64 == offset
    lifted = []
    for value in range(4):
        buffer[:] = value
        lifted.append(lift(buffer))
        buffer[:] = -1
    assert [(int(x.min()), int(x.max())) for x in lifted] == [(v, v) for v in range(4)]


def test_a_buffer_is_not_reused_while_a_computation_or_a_view_still_needs_it():
    slow_sum = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, s: s + jnp.sort(x)[0, 0], 0))
    sums = [slow_sum(lift(np.full((2, 1 << 15), i, np.int32))) for i in range(6)]
    views = [np.asarray(lift(np.full(1 << 16, i, np.int32)).addressable_data(0)) for i in range(6)]
    assert [int(x) for x in sums] == [30 * i for i in range(6)]
    assert [int(view[-1]) for view in views] == list(range(6))


def test_copy_false_uses_an_aligned_buffer_in_place():
    buffer = buffers.empty((4, 64), np.dtype(np.float32))
    assert (
        lift(buffer, copy=False).addressable_data(0).unsafe_buffer_pointer() == buffer.ctypes.data
    )
    assert lift(buffer).addressable_data(0).unsafe_buffer_pointer() != buffer.ctypes.data


def test_strings_are_refused_and_the_advice_works():
    batch = {"image": ROWS, "name": np.array([b"a", b"b", b"c", b"d"])}
    with pytest.raises(hg.DtypeError, match=r'batch\["name"\] holds byte strings.*"host".*"skip"'):
        lift(batch)
    assert list(lift(batch, {"*": "full", "name": "skip"})) == ["image"]
    lifted = lift(batch, {"*": "full", "name": "host"})
    batch["name"][0] = b"z"
    assert lifted["name"].value.tolist() == [b"a", b"b", b"c", b"d"]
    with pytest.raises(TypeError, match="OnHost"):
        jax.jit(lambda batch: batch["image"])(lifted)


@pytest.mark.parametrize("partition", ["full", {"x": "full"}])
def test_a_dataclass_that_jax_does_not_know_says_how_to_register_it(partition):
    with pytest.raises(hg.HostGlobalError, match="register_dataclass"):
        lift(dataclasses.make_dataclass("Plain", ["x"])(ROWS), partition)


def test_a_list_on_the_host_is_one_value_and_a_skipped_tuple_item_is_none():
    rows, ragged, skipped = lift((ROWS, [np.ones(1), np.ones(2)], "x"), ("full", "host", "skip"))
    assert (rows.shape, len(ragged.value), skipped) == ((4, 8), 2, None)


@pytest.mark.parametrize(
    "leaf",
    [
        [[1, 2], [3]],
        np.zeros(2, "datetime64[s]"),
        np.zeros(2, "timedelta64[s]"),
        np.zeros(2, "i4,i4"),
        np.ma.masked_equal([1, 2], 2),
        collections.UserDict(x=ROWS),
        [2**70, 1],
        jax.ShapeDtypeStruct((2,), np.int32),
    ],
)
def test_what_cannot_go_to_a_device_is_a_dtype_error(leaf):
    with pytest.raises(hg.DtypeError, match="on host 0"):
        lift({"x": leaf})


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("partition", ["full", "batch", "replicated"])
def test_any_layout_in_memory_gives_the_same_values(tmp_path, partition, copy):
    np.save(tmp_path / "rows.npy", ROWS)
    batch = {
        "big-endian": ROWS.astype(">i4"),
        "big-endian and wide": ROWS.astype(">f8"),
        "fortran": np.asfortranarray(ROWS),
        "strided": np.repeat(ROWS, 2, axis=1)[::-1, ::2],
        "read-only": np.broadcast_to(ROWS[0], (4, 8)),
        "mapped": np.load(tmp_path / "rows.npy", mmap_mode="r"),
        "bfloat16": ROWS.astype(jnp.bfloat16),
        "float8": ROWS.astype(jnp.float8_e4m3fn),
        "int4": (ROWS % 7).astype(jnp.int4),
        "bool": ROWS % 3 == 0,
        "list": ROWS.tolist(),
        "no rows": ROWS[:0],
        "no columns": ROWS[:, :0],
        "jax": jnp.asarray(ROWS),
    }
    mesh = make_mesh(data=2, seq=2)
    lifted = hg.host_to_global_array(batch, partition=partition, mesh=mesh, copy=copy)
    for key, leaf in batch.items():
        assert_stores(lifted[key], np.asarray(leaf))
    assert lifted["bfloat16"].dtype == jnp.bfloat16
    assert lifted["bool"].dtype == bool


def test_the_ambient_mesh_is_read_on_the_callers_thread():
    mesh = make_mesh(data=4)
    found = []
    with jax.set_mesh(mesh):
        assert hg.host_to_global_array(ROWS).sharding.mesh == mesh
        thread = threading.Thread(
            target=lambda: found.append(outcome(lambda: hg.host_to_global_array(ROWS)))
        )
        thread.start()
        thread.join()
    assert "there is no mesh" in str(found[0])
    with warnings.catch_warnings(action="ignore"), mesh:
        assert hg.host_to_global_device_array(ROWS).sharding.mesh == mesh


def test_specs_compile_a_step_that_takes_the_batch():
    batch = {"x": ROWS.astype(np.int64), "y": jax.ShapeDtypeStruct((4,), np.float32)}
    specs = hg.host_to_global_specs(batch, mesh=make_mesh(data=2))
    step = jax.jit(lambda b: b["x"].sum() + b["y"].sum()).lower(specs).compile()
    assert step(lift(batch | {"y": np.ones(4)})) == 500


def test_axlearns_helpers():
    theirs = enum.Enum("DataPartitionType", {"FULL": "full", "BATCH": "batch"})
    mesh = make_mesh(fsdp=2, model=1, data=2, seq=2)
    partition = {"a": theirs.FULL, "b": theirs.BATCH, "c": "replicated", "d": "host"}
    assert hg.data_partition_type_to_spec(partition, mesh=mesh) == {
        "a": P(("fsdp", "model", "data", "seq")),
        "b": P(("fsdp", "data"), "seq"),
        "c": P(),
        "d": None,
    }
    treedef = jax.tree.structure({"a": {"b": 1, "c": (2, 3)}, "d": 4, "e": None})
    assert hg.complete_partition_spec_tree(treedef, {"a": P("data"), "d": None, "e": None}) == {
        "a": {"b": P("data"), "c": (P("data"), P("data"))},
        "d": None,
        "e": None,
    }
    assert hg.DataPartitionType.BATCH == "batch"


def test_the_plan_cache_is_bounded():
    shared = lifter.lifter_for("full", make_mesh(data=2), None, "jax")
    for width in range(300):
        assert lift(np.zeros((2, width), np.int8)).shape == (2, width)
    assert len(shared._plans) == 128


def test_lifting_is_an_explicit_transfer():
    with jax.transfer_guard("disallow"):
        _jax._private_put_works.cache_clear()
        options = {"batch_size": 4, "mesh": make_mesh(data=2), "prefetch": 0}
        batch, valid = next(hg.Loader(ROWS[:3], remainder="pad", with_valid=True, **options))
        lifted = lift(ROWS)
        scattered = hg.scatter_from_host(ROWS, mesh=make_mesh(data=2))
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            jax.jit(jnp.sum)(ROWS)
    assert lifted.tolist() == scattered.tolist() == ROWS.tolist()
    assert (batch[:3].tolist(), valid.tolist()) == (ROWS[:3].tolist(), [1, 1, 1, 0])


def test_a_list_of_large_integers_is_not_rounded():
    with jax.enable_x64(True):
        assert lift([2**63 + 1, 1]).tolist() == [2**63 + 1, 1]


def test_where_the_runtime_copies_anyway_we_do_not_and_the_buffer_is_still_free(route, monkeypatch):
    buffer = buffers.empty((4 << 20,), np.dtype(np.int32))
    leases = []
    real_lease = buffers._pool.lease

    def counted_lease(size):
        leases.append(size)
        return real_lease(size)

    monkeypatch.setattr(_jax, "_COPIES_ANYWAY", ("cpu",))
    monkeypatch.setattr(buffers._pool, "lease", counted_lease)
    lifted = []
    for value in range(4):
        buffer[:] = value
        lifted.append(lift(buffer))
    assert [(int(x.min()), int(x.max())) for x in lifted] == [(v, v) for v in range(4)]
    assert len(leases) == (0 if _jax._private_put_works() else 4)
