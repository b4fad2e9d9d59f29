"""Exclusions from a file that a `Rolling` reads, and that may be cut into records in two ways."""

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from tests.helpers import make_mesh, outcome, whole_of

TOKENS_PER_FILE = 65


def write_tokens(folder, files=4):
    """Each token is its own number, counted through all the files."""
    folder.mkdir()
    for number in range(files):
        tokens = number * TOKENS_PER_FILE + np.arange(TOKENS_PER_FILE, dtype=np.int32)
        np.save(folder / f"{number}.npy", tokens)
    return folder


def plain(folder, seq_len):
    return hg.sources.tokens(folder / "*.npy", seq_len=seq_len)


def rolling(folder, seq_len):
    def rows(files):
        return hg.sources.tokens(files, seq_len=seq_len)

    return hg.Rolling(folder / "*.npy", rows, files=2)


def load(source):
    options = {"with_valid": True, "allow": "repeated-documents"}
    return hg.Loader(source, batch_size=4, epochs=None, mesh=make_mesh(data=2), **options)


def first_tokens(loader, steps):
    """The first token of each row that is not padding."""
    tokens = []
    for _ in range(steps):
        batch, valid = next(loader)
        tokens += whole_of(batch["inputs"])[whole_of(valid), 0].tolist()
    return tokens


def record(folder, file, number):
    return {"file": folder / f"{file}.npy", "record": number}


@pytest.mark.parametrize("short, long", [(rolling, rolling), (rolling, plain), (plain, rolling)])
@pytest.mark.parametrize("weights", [{0: {"short": 1}, 16: {"long": 1}}, {"short": 1, "long": 0}])
def test_two_parts_with_other_lengths_are_refused(tmp_path, short, long, weights):
    folder = write_tokens(tmp_path / "data")
    mix = hg.Mix({"short": short(folder, 4), "long": long(folder, 8)}, weights=weights)
    loader = load(mix)

    for file in range(4):  # some are of a wave that is yet to come
        with pytest.raises(hg.ConfigError, match=f"{file}.npy into records in two ways"):
            loader.exclude(record(folder, file, 1))
    assert first_tokens(loader, 4) == first_tokens(load(mix), 4)


def test_a_link_to_the_file_is_the_same_file(tmp_path):
    folder = write_tokens(tmp_path / "data")
    (tmp_path / "link").symlink_to(folder)
    parts = {"short": rolling(folder, 4), "long": rolling(tmp_path / "link", 8)}
    loader = load(hg.Mix(parts, weights={"short": 1, "long": 0}))
    with pytest.raises(hg.ConfigError, match="in two ways"):
        loader.exclude(record(folder, 0, 1))


@pytest.mark.parametrize("weight", [0, 1])
def test_one_function_that_cuts_twice_is_refused(tmp_path, weight):
    def both(files):
        long = hg.sources.tokens(files, seq_len=8)
        halves = long.map(lambda row: {name: values[:4] for name, values in row.items()})
        return hg.sources.concat([hg.sources.tokens(files, seq_len=4), halves])

    folder = write_tokens(tmp_path / "data")
    parts = {
        "both": hg.Rolling(folder / "*.npy", both, files=2),
        "other": plain(write_tokens(tmp_path / "other"), 4),
    }
    loader = load(hg.Mix(parts, weights={"both": weight, "other": 1}))
    for file in range(4):
        with pytest.raises(hg.ConfigError, match="in two ways"):
            loader.exclude(record(folder, file, 1))


def test_a_file_that_shows_no_difference_does_not_clear_the_others(tmp_path):
    def long_rows(files):
        rows = hg.sources.tokens(files, seq_len=8)
        return rows.filter(lambda row: row["inputs"][0] >= TOKENS_PER_FILE)  # none of file 0

    folder = write_tokens(tmp_path / "data")
    parts = {"short": rolling(folder, 7), "long": hg.Rolling(folder / "*.npy", long_rows, files=2)}
    loader = load(hg.Mix(parts, weights={"short": 1, "long": 0}))
    loader.exclude(record(folder, 0, 1))
    with pytest.raises(hg.ConfigError, match="in two ways"):
        loader.exclude(record(folder, 1, 1))

    # Either length makes one row of this file.
    np.save(folder / "small.npy", 1000 + np.arange(9, dtype=np.int32))
    parts = {"short": rolling(folder, 7), "long": rolling(folder, 8)}
    loader = load(hg.Mix(parts, weights={"short": 1, "long": 0}))
    loader.exclude(record(folder, "small", 0))
    with pytest.raises(hg.ConfigError, match="in two ways"):
        loader.exclude(record(folder, 1, 1))


@pytest.mark.parametrize("other", [rolling, plain])
def test_parts_that_cut_alike_lose_just_those_records(tmp_path, other):
    folder = write_tokens(tmp_path / "data")
    loader = load(hg.Mix({"one": rolling(folder, 8), "other": other(folder, 8)}))
    loader.exclude([record(folder, 0, 1), record(folder, 3, 7)])

    starts = [file * TOKENS_PER_FILE + row * 8 for file in range(4) for row in range(8)]
    kept = set(starts) - {8, 3 * TOKENS_PER_FILE + 56}
    assert sorted(first_tokens(loader, 16)) == sorted([*kept, *kept])


@pytest.mark.parametrize("other_is_rolling", [False, True])
def test_documents_may_be_filtered_and_packed_to_two_lengths(tmp_path, other_is_rolling):
    for file in range(4):
        ids = range(1 + 6 * file, 7 + 6 * file)
        table = pa.table({"id": list(ids), "tokens": [[id_] * 3 for id_ in ids]})
        pq.write_table(table, tmp_path / f"{file}.parquet", row_group_size=2)

    def packer(condition, seq_len):
        def rows(files):
            documents = hg.sources.parquet(files).filter([condition])
            return hg.Pack(documents, seq_len=seq_len, method="fit", too_long="error")

        return rows

    files = tmp_path / "*.parquet"
    long_rows = packer(("id", ">", 8), 8)
    parts = {
        "short": hg.Rolling(files, packer(("id", "<=", 8), 4), files=2),
        "long": hg.Rolling(files, long_rows, files=2) if other_is_rolling else long_rows(files),
    }
    mix = hg.Mix(parts, weights={0: {"short": 1}, 16: {"long": 1}})
    loader = hg.Loader(mix, batch_size=4, epochs=None, mesh=make_mesh(data=2))
    loader.exclude([{"file": tmp_path / f"{file}.parquet", "record": 3} for file in range(4)])

    ids = set()
    for _ in range(12):
        batch = next(loader)
        ids.update(whole_of(batch["inputs"])[whole_of(batch["segment_ids"]) > 0].tolist())
    assert ids == set(range(1, 25)) - {4, 10, 16, 22}


@pytest.mark.parametrize("parts, looks", [(1, 0), (2, 2)])
def test_many_files_cost_at_most_one_look_for_each_part(tmp_path, parts, looks):
    log = tmp_path / "log"
    log.touch()

    def rows(files):
        if len(files) == 1:
            with log.open("a") as lines:
                print(files, file=lines)
        return hg.sources.tokens(files, seq_len=8)

    folder = write_tokens(tmp_path / "data", files=12)
    mix = hg.Mix({f"{n}": hg.Rolling(folder / "*.npy", rows, files=2) for n in range(parts)})
    loader = load(mix)
    loader.exclude([record(folder, file, 0) for file in range(6)])
    for file in range(6, 12):
        loader.exclude(record(folder, file, 0))
    assert len(log.read_text().splitlines()) == looks


def test_real_hosts_all_refuse_and_go_on(tmp_path, run_hosts):
    folder = write_tokens(tmp_path / "data")

    def host():
        parts = {"short": rolling(folder, 4), "long": rolling(folder, 8)}
        mix = hg.Mix(parts, weights={0: {"short": 1}, 64: {"long": 1}})
        options = {"batch_size": jax.device_count(), "epochs": None, "with_valid": True}
        with hg.Loader(mix, mesh=make_mesh(), allow="repeated-documents", **options) as loader:
            error = outcome(lambda: loader.exclude(loader.describe(0)[1]["records"]))
            return str(error), whole_of(next(loader)[1]).all()

    for message, all_are_valid in run_hosts(host):
        assert "in two ways" in message
        assert all_are_valid
