import errno
import io

import jax
import numpy as np
import pytest
from PIL import Image

import hostglobal as hg
from hostglobal.cli import main
from tests import writers
from tests.helpers import check_resumes_exactly, drain, logged, make_mesh, outcome, whole_of


def spoiled(bad, error=None):
    def transform(i, rng):
        if i in bad:
            raise error or ValueError(f"{i} is bad")
        return {"x": np.int32([i + 1] * 2), "words": [i] * (i % 5), "name": f"#{i}"}

    return transform


def load(source=range(21), **options):
    defaults = {"mesh": make_mesh(), "batch_size": 8, "remainder": "pad", "with_valid": True}
    defaults |= {"skip_bad": 4, "partition": {"*": "batch", "name": "host", "words": "skip"}}
    return hg.Loader(source, **defaults | options)


@pytest.mark.parametrize("sizes", [{"data": 4}, {"model": 2, "data": 2}])
@pytest.mark.parametrize("options", [{}, {"read_threads": 2}])
def test_bad_rows_become_padding_on_any_topology(run_hosts, sizes, options):
    bad = {0, 2, 12, 13, 14, 15, 16}  # all of one host's rows in the second step

    def make():
        partition, pad = {"*": "batch", "name": "host"}, hg.Pad({"words": -1}, lengths=(2, 4))
        mesh = make_mesh(**sizes)
        return load(mesh=mesh, transform=spoiled(bad), partition=partition, pad=pad, **options)

    def read(element):
        return [whole_of(x).tolist() for x in (element[0]["x"], element[0]["words"], element[1])]

    def host():
        steps, loader = check_resumes_exactly(make, read, steps=3, after=1), make()
        with logged() as lines:
            names = [n for batch, valid in loader for n in hg.own_rows(batch, valid)["name"]]
        return steps, names, loader.stats.lost_rows, lines

    def expected(rows):
        kept = [i if i < 21 and i not in bad else None for i in rows]
        words = [[i] * (i % 5) if i is not None else [] for i in kept]
        width = 2 if max(map(len, words)) <= 2 else 4
        x = [[0 if i is None else i + 1] * 2 for i in kept]
        return [x, [(w + [-1] * 4)[:width] for w in words], [i is not None for i in kept]]

    for found in ([host()], run_hosts(host, hosts=2, devices=2)):
        steps, names, lost, lines = zip(*found)
        assert steps == ([expected(range(i, i + 8)) for i in (0, 8, 16)],) * len(found)
        assert sorted(sum(names, [])) == sorted(f"#{i}" for i in set(range(21)) - bad)  # noqa: RUF017
        assert set(lost) == {7}
        # The earlier loaders may still be reading ahead, and logging.
        expected_line = "transforming the example at index 2 raised ValueError: 2 is bad"
        assert any(expected_line in line for line in lines[0])


def test_a_batch_that_is_all_bad_is_all_padding_and_a_stream_that_is_raises():
    batch, valid = next(load(transform=spoiled(range(10)), skip_bad=8))
    assert (batch["x"].tolist(), valid.any(), len(batch["name"].value)) == ([[0, 0]] * 8, False, 0)
    with pytest.raises(hg.SourceError, match="examples are all bad.*0 is bad"):
        next(load(transform=spoiled(range(21)), skip_bad=8))


def test_an_example_read_only_for_its_shapes_does_not_widen_the_batch(run_hosts):
    def host():
        options = {"partition": {"*": "batch", "name": "host"}, "skip_bad": 8}
        options |= {"pad": hg.Pad({"words": -1}, lengths=(1, 4)), "transform": spoiled({0})}
        # The second step has only bad rows. The example after it has four words.
        loader = load([1] * 8 + [0] * 8 + [4] * 8, **options)
        return [batch["words"].shape[1] for batch, _ in loader]

    assert [host(), *run_hosts(host, hosts=2, devices=2)] == [[1, 1, 4]] * 3


def test_the_limit_is_on_the_global_batch_and_replicas_must_agree(run_hosts):
    def host():
        many = load(transform=spoiled({3, 8, 11, 15}), skip_bad=2)
        own = spoiled({9} if jax.process_index() else ())
        uneven = load(transform=own, mesh=make_mesh(model=2, data=1), check="shapes")
        return [drain(each, lambda _: 1) for each in (many, uneven)]

    for (steps, error), (same, mismatch) in run_hosts(host):
        assert steps == same == [1]
        assert type(error) is hg.SourceError
        assert "at step 1, 3 examples are bad, but skip_bad is 2" in str(error)
        assert type(mismatch) is hg.HostMismatchError
        assert "Only on host 1, transforming the example at index 9" in str(mismatch)


@pytest.mark.parametrize(
    "error", [OSError(errno.EIO, "disk"), ConnectionError(), MemoryError(), hg.SourceError("cut")]
)
def test_what_is_not_the_examples_fault_always_raises(error):
    class Source:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return spoiled({3}, error)(index, None)

    for loader in (load(transform=spoiled({3}, error)), load(Source())):
        assert outcome(loader.__next__) is error


def decode(example, rng):
    return np.asarray(Image.open(io.BytesIO(example["image"])))[0, 0]


def test_a_truncated_jpeg_is_named_with_or_without_it(photos, caplog, capsys):
    (photos / "cat").mkdir()
    for i in range(8):
        (photos / f"cat/{i}.jpg").write_bytes(
            writers.jpeg("red", (64, 64))[: -30 if i == 5 else None]
        )
    options = {"transform": decode, "partition": "full"}
    with pytest.raises(OSError, match="truncated(?s:.*)index 5, record 0 of .*cat/5.jpg"):
        next(load(hg.sources.images(photos), skip_bad=0, **options))
    assert next(load(hg.sources.images(photos), **options))[1].tolist() == [
        i != 5 for i in range(8)
    ]
    assert "cat/5.jpg raised OSError" in caplog.text
    source = "source: {kind: images, path: .}\nbatch_size: 8"
    (photos / "run.yaml").write_text(f"{source}\ntransform: {__name__}:decode")
    assert main(["run", str(photos / "run.yaml")]) == 1
    assert "cat/5.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", writers.FORMATS)
def test_an_error_in_a_transform_names_the_file_and_record_on_every_format(tmp_path, suffix):
    source = writers.read(writers.write(tmp_path, suffix), suffix)
    loader = load(
        source, transform=lambda x, rng: 1 // (writers.id_of(x) - 22), partition="full", skip_bad=0
    )
    with pytest.raises(ZeroDivisionError, match="index 22, record 2 of .*/00001"):
        list(loader)


def test_a_record_that_cannot_be_decoded_is_skipped_but_a_damaged_one_is_not(tmp_path):
    def loader(name, content):
        (tmp_path / name).write_bytes(content)
        return load(
            hg.sources.records(tmp_path / name),
            batch_size=40,
            partition={"*": "skip", "id": "full"},
        )

    records = [writers.framed(writers.example_proto(i)) for i in range(40)]
    garbage = b"".join([*records[:2], writers.framed(b"\xff\xff"), *records[3:]])
    batch, valid = next(loader("a", garbage))
    assert batch["id"][valid][:, 0].tolist() == [0, 1, *range(3, 40)]
    with pytest.raises(hg.SourceError, match="record 2"):
        next(loader("b", garbage.replace(b"\xff\xff", b"\xff\xfe")))


def test_it_needs_the_mask_and_agreement(run_hosts):
    with pytest.raises(hg.ConfigError, match="with_valid=True"):
        load(with_valid=False, remainder="drop")
    assert run_hosts(lambda: type(outcome(lambda: load(check="none")))) == [hg.ConfigError] * 2
