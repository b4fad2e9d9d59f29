"""`Pad`, against rows padded one by one."""

import collections
import itertools

import grain
import jax
import numpy as np
import pytest

import hostglobal as hg
from hostglobal.cli import main
from tests.data.text.corpus import write_jsonl
from tests.helpers import check_resumes_exactly, drain, make_mesh, outcome, whole_of

LENGTHS = (4, 8, 24)
PAD = hg.Pad({"x": -1}, lengths=LENGTHS)
ROWS = [
    [i] * n for i, n in enumerate([1, 4, 0, 2, 3, 1, 7, 2, 24, 0, 1, 1, 5, 2, 2, 2, 3], start=1)
]


def padded(rows, size=None, side="right", lengths=LENGTHS, value=-1):
    """The rows at the shortest length that fits them all, and empty ones up to `size`."""
    longest = max(map(len, rows))
    width = min(length for length in lengths if length >= longest)
    missing = 0 if size is None else size - len(rows)
    padded_rows = []
    for row in rows + [[]] * missing:
        fill = [value] * (width - len(row))
        padded_rows.append(row + fill if side == "right" else fill + row)
    return padded_rows


def wrap(batches, **options):
    return hg.GlobalIterator(batches, **{"mesh": make_mesh(), "pad": PAD} | options)


def x_of(element):
    batch = element[0] if type(element) is tuple else element
    return whole_of(batch["x"]).tolist()


def test_hosts_agree_on_the_least_length_that_fits_both(run_hosts):
    def host():
        batch = {"x": np.ones((2, 23 + jax.process_index()), np.int32)}
        unpadded = outcome(wrap([batch], pad=None).__next__)
        return next(wrap([batch], pad=hg.Pad({"x": 0}, lengths=(8, 24, 64))))["x"].shape, unpadded

    for shape, error in run_hosts(host):
        assert shape == (4, 24)
        assert isinstance(error, hg.HostMismatchError)
        assert "pad=hg.Pad(" in str(error)


@pytest.mark.parametrize(("side", "prefetch"), [("right", 0), ("left", 2), ("right", 8)])
def test_an_iterator_pads_each_step_for_all_hosts_with_a_dry_one(run_hosts, side, prefetch):
    shares = [ROWS[0:2], ROWS[4:6], ROWS[8:10], ROWS[12:13]], [ROWS[2:4], ROWS[6:8]]

    def host():
        def batches():
            for rows in shares[jax.process_index()]:
                buffer[: len(rows)] = [len(row) for row in rows]
                yield {"x": rows, "n": buffer[: len(rows)]}

        buffer = np.empty(2, np.int32)
        pad = hg.Pad({"x": -1}, lengths=LENGTHS, side=side)
        options = {"batch_size": 4, "remainder": "pad", "with_valid": True, "check": "all"}
        stream = wrap(batches(), pad=pad, prefetch=prefetch, **options)
        assert stream.element_spec[0]["x"].shape == (4, 4)
        steps = [(x_of(batch), whole_of(batch["n"]).tolist()) for batch, _ in stream]
        return steps, stream.stats.padding

    wholes = [ROWS[0:4], ROWS[4:8], ROWS[8:10], ROWS[12:13]]
    expected = [(padded(x, 4, side), [*map(len, x), 0, 0, 0][:4]) for x in wholes]
    assert run_hosts(host) == [(expected, 1 - 38 / 88), (expected, 1 - 11 / 88)]


@pytest.mark.parametrize("sizes", [{"data": 4}, {"seq": 2, "data": 2}, {"model": 2, "data": 2}])
def test_a_loaders_batches_are_the_same_on_any_topology_and_after_restores(run_hosts, sizes):
    def make():
        options = {"remainder": "pad", "with_valid": True, "partition": "batch", "check": "all"}
        source = [{"x": row} for row in ROWS]
        return hg.Loader(source, batch_size=4, mesh=make_mesh(**sizes), pad=PAD, **options)

    def host():
        return check_resumes_exactly(make, x_of, steps=5, after=2)

    expected = [padded(ROWS[i : i + 4], 4) for i in range(0, 17, 4)]
    assert [host(), *run_hosts(host, hosts=2, devices=2)] == [expected] * 3


def test_hosts_whose_rows_overlap_in_part_raise_no_false_alarm(run_hosts):
    def host():
        mesh = make_mesh(data=3, model=2)
        source = [{"x": row} for row in ROWS[6:12]]
        loader = hg.Loader(source, batch_size=3, mesh=mesh, partition="batch", pad=PAD, check="all")
        return list(map(x_of, loader))

    assert run_hosts(host, hosts=2, devices=3) == [[padded(ROWS[6:9]), padded(ROWS[9:12])]] * 2


def test_a_wrapped_iterator_restores():
    dataset = grain.MapDataset.source(ROWS[:16]).batch(2, batch_fn=lambda rows: {"x": list(rows)})
    steps = check_resumes_exactly(
        lambda: wrap(dataset, mesh=make_mesh(data=2)), x_of, steps=8, after=3
    )
    assert steps == [padded(ROWS[i : i + 2]) for i in range(0, 16, 2)]


def test_boxes_keep_their_shape_and_dtype_on_a_host_that_has_none(run_hosts):
    boxes = [[], [], np.float16([[1, 2], [3, 4]]), []]
    source = [{"o": {"boxes": each}, "words": [0.5] * (i == 0)} for i, each in enumerate(boxes)]
    pads = [hg.Pad({"o": {"boxes": 9}}, lengths=(1, 3)), hg.Pad({"words": 0}, lengths=2)]

    def host():
        batch = next(hg.Loader(source, batch_size=4, mesh=make_mesh(data=2), pad=pads))
        return jax.tree.map(whole_of, batch)

    expected = np.full((4, 3, 2), 9, np.float16)
    expected[2, :2] = boxes[2]
    for batch in (host(), *run_hosts(host)):
        np.testing.assert_array_equal(batch["o"]["boxes"], expected, strict=True)
        assert batch["words"].tolist() == [[0.5, 0], [0, 0], [0, 0], [0, 0]]


def test_leaves_of_one_pad_share_a_length_in_any_container():
    Batch = collections.namedtuple("Batch", "tokens mask")
    batch = Batch([np.ones(5, np.uint8), np.ones(1, np.uint8)], [[True], [True, True]])
    pad = hg.Pad({"tokens": 0, "mask": False}, lengths=LENGTHS)
    found = next(wrap([batch], pad=pad, mesh=make_mesh(data=2)))
    assert (found.tokens.shape, found.tokens.dtype) == ((2, 8), np.uint8)
    assert found.mask.tolist() == padded(batch.mask, lengths=[8], value=False)


def test_a_ragged_stream_compiles_once_for_each_length_that_it_uses(run_hosts):
    def host():
        traced = []
        step = jax.jit(lambda batch: traced.append(batch["x"].shape) or batch["x"].sum())
        source = [{"x": row} for row in ROWS]
        for batch in hg.Loader(source, batch_size=2, mesh=make_mesh(), pad=PAD, epochs=6):
            int(step(batch))
        return sorted(traced)

    assert run_hosts(host) == [[(2, 4), (2, 8), (2, 24)]] * 2


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        ([0] * 25, hg.SourceError, r'host 1, batch\["x"\] has length 25 at row 1.* is 24'),
        ([2**40], hg.DtypeError, "does not fit int32"),
        (None, hg.SourceError, "a single value or a null at row 1"),
        ([[1, 2]], hg.SourceError, "may differ only in length"),
    ],
)
def test_a_row_that_does_not_fit_is_an_error_on_every_host_at_its_step(
    run_hosts, row, error, message
):
    def host():
        second = [[1], row if jax.process_index() else [1] * 9]
        return drain(wrap([{"x": [[1], [2]]}, {"x": second}]), lambda _: 1)

    (peers_steps, peers_error), (own_steps, own_error) = run_hosts(host)
    assert peers_steps == own_steps == [1]
    assert (type(peers_error), type(own_error)) == (hg.HostFailedError, error)
    for raised in (peers_error, own_error):
        with pytest.raises(type(raised), match=message):
            raise raised


def test_replicas_with_other_rows_or_hosts_with_other_pads_are_found(run_hosts):
    def host():
        me = jax.process_index()
        streams = [
            wrap([{"x": [[1] * (1 + 5 * me)]}], partition="replicated"),
            wrap([{"x": [[1]]}], pad=hg.Pad({"x": me}, lengths=4)),
        ]
        refused = outcome(lambda: wrap([], check="none"))
        next(wrap([{"x": [[1]]}], check="none", pad=hg.Pad({"x": 0}, lengths=4)))
        return [type(outcome(each.__next__)) for each in streams], type(refused)

    assert run_hosts(host) == [([hg.HostMismatchError] * 2, hg.ConfigError)] * 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: hg.Pad({"x": "0"}, lengths=4), hg.ConfigError, "a number for each leaf"),
        (lambda: hg.Pad(["x"], lengths=4), hg.ConfigError, "a number for each leaf"),
        (lambda: hg.Pad({"x": 0}, lengths=()), hg.ConfigError, "at least one"),
        (lambda: hg.Pad({"x": 0}, lengths=4, side="up"), hg.ConfigError, "side"),
        (lambda: wrap([], pad=[PAD, PAD]), hg.ConfigError, "twice"),
        (lambda: wrap([], pad={"x": 0}), hg.ConfigError, "hg.Pad"),
        (lambda: wrap([], partition={"*": "host"}), hg.ConfigError, "does not lift"),
        (
            lambda: wrap([], mesh=make_mesh(data=1, seq=8), partition="batch"),
            hg.PartitionError,
            "length 4 for x.* 8 shards",
        ),
        (
            lambda: next(hg.Loader({"xs": ROWS[:8]}, batch_size=8, mesh=make_mesh(), pad=PAD)),
            hg.PartitionError,
            'Did you mean "xs"',
        ),
        (lambda: next(wrap([{"x": ROWS[:8]}], pad=None)), hg.DtypeError, "pad=hg.Pad"),
        (lambda: next(wrap([{"xs": [[1]]}])), hg.PartitionError, 'Did you mean "xs"'),
        (lambda: next(wrap([{"x": np.ones((8, 1), np.uint16)}])), hg.DtypeError, "its padding, -1"),
    ],
)
def test_mistakes_name_their_fix(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_from_a_file_with_the_record_of_a_row_that_is_too_long(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", [{"x": row} for row in ROWS])
    path = tmp_path / "run.yaml"
    path.write_text(
        "source: {kind: jsonl, paths: a.jsonl}\nbatch_size: 8\nremainder: drop\n"
        "pad: {values: {x: -1}, lengths: [24, 8, 4], side: left}"
    )
    expected = [padded(ROWS[i : i + 8], side="left") for i in (0, 8)]
    assert list(map(x_of, hg.load_config(path).loader())) == expected
    assert main(["explain", str(path), "--hosts", "2"]) == 0
    assert "int32[8, 24]" in capsys.readouterr().out
    short = hg.load_config(path, overrides=["pad=[{values: {x: 0}, lengths: 8}]"]).loader()
    with pytest.raises(hg.SourceError, match="length 24 at index 8, record 8 of .*a.jsonl"):
        list(itertools.islice(short, 2))
    for override, message in [("pad.length=4", "lengths"), ("pad.values.x=zero", "needs a number")]:
        with pytest.raises(hg.ConfigError, match=message):
            hg.load_config(path, overrides=[override])


def test_explain_reads_past_empty_rows_and_bad_examples(tmp_path, capsys):
    write_jsonl(tmp_path / "a.jsonl", [{"x": x} for x in (None, [], [[0.5, 1, 2]], [])])
    (tmp_path / "no_nulls.py").write_text("def check(row, rng):\n    return {'x': row['x'][:]}")
    path = tmp_path / "run.yaml"
    path.write_text(
        "source: {kind: jsonl, paths: a.jsonl}\nbatch_size: 4\ntransform: no_nulls:check\n"
        "pad: {values: {x: 0}, lengths: [2, 6]}\nskip_bad: 1"
    )
    assert main(["explain", str(path), "--hosts", "2"]) == 0
    assert "float32[4, 6, 3]" in capsys.readouterr().out
