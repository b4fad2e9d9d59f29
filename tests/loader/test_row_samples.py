"""States and hosts notice other rows in the body of a file, and not how the file was written."""

import gzip
import json
import pickle
import shutil

import jax
import pyarrow as pa
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.arrow import row_samples
from hostglobal.data.formats.arrow.parquet import ParquetFormat
from tests.helpers import FIXTURES, make_mesh
from tests.loader.test_changed_data import allow_for, going_on, saved

IDS = list(range(1000))
REORDERED = IDS[:8] + IDS[:7:-1]
EDITED = IDS[:700] + [-1] * 200 + IDS[900:]  # the small sample has none of these


def load(source, **options):
    return hg.Loader(source, **{"mesh": make_mesh(data=1), "batch_size": 4} | options)


def table_of(ids):
    # Nulls and lists of several lengths make a row's form depend on the batch that it is in.
    return pa.table(
        {
            "id": ids,
            "tokens": [[1, abs(i) + 2] if i % 3 else [1, 2, 3] for i in ids],
            "note": [i / 2 if i % 50 else None for i in ids],
        }
    )


def as_parquet(path, ids, *, is_rewritten=False):
    options = {"row_group_size": 37, "compression": "zstd"} if is_rewritten else {}
    parquet.write_table(table_of(ids), path, **options)
    return hg.sources.parquet(path)


def as_arrow(path, ids, *, is_rewritten=False):
    table = table_of(ids)
    new_writer = pa.ipc.new_stream if is_rewritten else pa.ipc.new_file
    with new_writer(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=37 if is_rewritten else None)
    return hg.sources.arrow(path)


def write_lines(path, lines, is_compressed):
    content = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(content) if is_compressed else content)
    return path


def as_csv(path, ids, *, is_rewritten=False):
    return hg.sources.csv(write_lines(path, ["id,name", *(f"{i},x" for i in ids)], is_rewritten))


def as_text(path, ids, *, is_rewritten=False):
    return hg.sources.text(write_lines(path, ids, is_rewritten))


def as_compressed_jsonl(path, ids, *, is_rewritten=False):
    lines = [json.dumps({"id": i}) for i in ids]
    return hg.sources.jsonl(write_lines(path, lines, not is_rewritten))


@pytest.fixture
def loaded_groups(monkeypatch):
    """The file and the row group of each block that is loaded from Parquet."""
    groups = []
    real_load = ParquetFormat.load

    def counting_load(self, number, group, rows):
        groups.append((number, group))
        return real_load(self, number, group, rows)

    monkeypatch.setattr(ParquetFormat, "load", counting_load)
    return groups


@pytest.mark.parametrize("write", [as_parquet, as_arrow, as_csv, as_text, as_compressed_jsonl])
def test_a_state_fits_the_same_rows_written_again_and_no_others(tmp_path, write):
    state = saved(load(write(tmp_path / "first", IDS)))
    load(write(tmp_path / "again", IDS, is_rewritten=True)).set_state(state)

    reordered = write(tmp_path / "reordered", REORDERED)
    edited = write(tmp_path / "edited", EDITED)
    with pytest.raises(hg.StateError, match="sampled examples are others, or in another order"):
        load(reordered).set_state(state)
    going_on(state, reordered, load)
    with pytest.raises(hg.StateError, match="sampled examples are others"):
        load(edited, allow=allow_for(state, load(reordered))).set_state(state)


class Wrapper:
    def __init__(self, source):
        self.source = source
        self.fingerprint = ["wrapped", pickle.loads(pickle.dumps(source.fingerprint))]

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index]


PASSED_ON = {
    "slice": lambda source: source[:500],
    "map": lambda source: source.map(lambda example: 0),
    "concat": lambda source: hg.sources.concat([source, source]),
    "mix": lambda source: hg.Mix({"files": source, "other": source[:9]}),
    "pack": lambda source: hg.Pack(source, seq_len=8),
    "wrapper": Wrapper,
}


@pytest.mark.parametrize("kind", PASSED_ON)
def test_what_is_made_from_a_source_notices_its_other_rows(tmp_path, kind):
    def loader_of(name, ids):
        return load(PASSED_ON[kind](as_parquet(tmp_path / name, ids)), epochs=None)

    # Every document keeps its length, so that a Pack has the same plan.
    other_ids = IDS[:100] + [i + 3000 for i in IDS[100:]]
    state = saved(loader_of("first", IDS))
    loader_of("copy", IDS).set_state(state)
    with pytest.raises(hg.StateError, match="sampled examples.* are others"):
        loader_of("other", other_ids).set_state(state)


def test_a_fingerprint_keeps_its_text_but_is_not_equal_to_that_of_other_rows(tmp_path):
    first = as_parquet(tmp_path / "first", IDS).fingerprint
    other = as_parquet(tmp_path / "other", REORDERED).fingerprint
    assert str(first) == str(other) and first != other
    assert first == as_parquet(tmp_path / "again", IDS, is_rewritten=True).fingerprint


def test_a_state_without_sampled_rows_is_checked_by_the_rest(tmp_path):
    source = as_parquet(tmp_path / "first", IDS)
    state = saved(load(source)) | {"version": 3}
    del state["fingerprint"]["parts"][0]["rows"]
    load(source).set_state(state)
    with pytest.raises(hg.StateError, match="sampled examples are others"):
        load(as_parquet(tmp_path / "other", IDS[::-1])).set_state(state)


def test_hosts_find_other_rows_and_accept_the_same_rows_written_again(tmp_path, run_hosts):
    as_parquet(tmp_path / "first", IDS)
    as_parquet(tmp_path / "again", IDS, is_rewritten=True)
    as_parquet(tmp_path / "other", REORDERED)

    def host():
        def first_batch(name_on_host_1):
            name = name_on_host_1 if jax.process_index() else "first"
            source = hg.sources.parquet(tmp_path / name, columns=["id"])
            return next(load(source, mesh=make_mesh(data=jax.device_count()), batch_size=8))

        first_batch("again")
        with pytest.raises(hg.HostMismatchError) as caught:
            first_batch("other")
        return str(caught.value)

    for message in run_hosts(host):
        assert "rows of the source" in message


def test_a_few_blocks_of_many_files_are_read_once_for_a_cache(tmp_path, loaded_groups):
    (tmp_path / "data").mkdir()
    for number in range(100):
        ids = IDS[10 * number : 10 * number + 10]
        parquet.write_table(pa.table({"id": ids}), tmp_path / f"data/{number:03}.parquet")

    load(hg.sources.parquet(tmp_path / "data"), check="shapes")
    assert not loaded_groups
    cold = saved(load(hg.sources.parquet(tmp_path / "data")))
    assert len(loaded_groups) == 16
    warm = saved(load(hg.sources.parquet(tmp_path / "data")))
    assert len(loaded_groups) == 16 and warm == cold


def test_of_large_blocks_only_three_are_read_and_compared(tmp_path, loaded_groups, monkeypatch):
    state = saved(load(as_parquet(tmp_path / "first", IDS)))
    loaded_groups.clear()

    monkeypatch.setattr(row_samples, "_MOST_BYTES", 0)
    load(as_parquet(tmp_path / "again", IDS, is_rewritten=True)).set_state(state)
    assert len(loaded_groups) == 3
    with pytest.raises(hg.StateError, match="sampled examples are others"):
        load(as_parquet(tmp_path / "other", REORDERED, is_rewritten=True)).set_state(state)


@pytest.mark.parametrize("length", [1, 2, 5, 18])
def test_a_source_of_a_few_rows_is_sampled(tmp_path, length):
    state = saved(load(as_text(tmp_path / "a", IDS[:length]), epochs=None))
    assert None not in state["fingerprint"]["parts"][0]["rows"].values()


def test_frozen_samples_are_made_again_and_a_frozen_entry_is_used(tmp_path, cache_folder):
    frozen = json.loads((FIXTURES / "row_samples_v1/state.json").read_text())
    assert saved(load(as_parquet(tmp_path / "a", IDS))) == frozen

    (entry,) = cache_folder.glob("row_samples/*")
    shutil.copy(FIXTURES / "row_samples_v1/entry", entry)  # which is that of the reordered rows
    with pytest.raises(hg.StateError, match="sampled examples are others"):
        load(hg.sources.parquet(tmp_path / "a")).set_state(frozen)
