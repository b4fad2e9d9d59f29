"""Masks that other tools write, and warnings of rows that would quietly train worse."""

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from tests.helpers import logged
from tests.text.corpus import write_jsonl

PADDED = {
    "input_ids": [11, 12, 13, 14, 0, 0],
    "labels": [-100, -100, 13, 14, -100, -100],
    "attention_mask": [1, 1, 1, 1, 0, 0],
}


def packed(documents, **options):
    with logged() as lines:
        return hg.Pack(documents, **options), lines


@pytest.fixture(params=["list", "jsonl", "parquet"])
def source_of(request, tmp_path):
    def source_of(records):
        if request.param == "jsonl":
            return hg.sources.jsonl(write_jsonl(tmp_path / "a.jsonl", records))
        if request.param == "parquet":
            parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
            return hg.sources.parquet(tmp_path / "a.parquet")
        return records

    return source_of


def test_labels_are_targets_unless_they_are_minus_100(source_of):
    (row,), lines = packed(source_of([PADDED]), column="input_ids", seq_len=5, mask="labels")
    assert (row["loss_mask"].tolist(), lines) == ([0, 1, 1, 0, 0], [])


@pytest.mark.parametrize(
    ("tokens", "labels", "expected"),
    [
        ([5, 0, 1], [5, 0, 1], [1, 1]),
        ([1, 0, 1], [1, 0, 1], [1, 1]),
        ([5, 6, 7], [-100] * 3, [0, 0]),
        ([5, 6, 7], [0, 0, 1], [0, 1]),  # zeros and ones that are not its tokens are a plain mask
    ],
)
def test_labels_that_are_0_or_1(tokens, labels, expected):
    (row,) = hg.Pack([{"tokens": tokens, "labels": labels}], seq_len=2, mask="labels")
    assert row["loss_mask"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("targets", [-100, 6, 7], "needs a 0 or a 1"),
        ("labels", [-100, 7, -100], "are shifted"),
        ("labels", [-1, 6, 7], "the token or -100"),
        ("labels", [6, 7], "each of its 3 tokens"),
    ],
)
def test_labels_of_another_name_or_convention_are_refused(name, values, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack([{"tokens": [5, 6, 7], name: values}], seq_len=2, mask=name)


def test_masks_that_would_be_ignored_get_a_warning_on_a_warm_cache_too(source_of):
    source = source_of([PADDED])
    for _ in range(2):
        (line,) = packed(source, column="input_ids", seq_len=5)[1]
        assert "['attention_mask', 'labels']" in line and "mask='labels'" in line


def test_columns_that_leave_no_token_out_get_no_warning(source_of):
    record = {"tokens": [5, 6], "labels": [5, 6], "attention_mask": [1, 1], "mask": "text"}
    assert packed(source_of([record]), seq_len=5)[1] == []


def test_cutting_documents_that_have_masks_gets_a_warning():
    lengths = np.random.default_rng(0).integers(10, 44, 200)
    masked = [{"tokens": [7] * n, "loss_mask": [0] * 5 + [1] * (n - 5)} for n in lengths]
    rows, (line,) = packed(masked, seq_len=128)
    assert line.startswith(f"{rows.summary['split']} of 200") and 'method="fit"' in line
    assert packed(masked, seq_len=128, method="fit")[1] == []
    (line,) = packed(masked, seq_len=32, method="fit", too_long="split")[1]
    assert line.startswith(f"{(lengths > 33).sum()} of 200") and "Raise seq_len" in line
    assert packed([each["tokens"] for each in masked], seq_len=128)[1] == []


def test_packing_long_documents_straight_from_records_warns_of_the_rereading(tmp_path):
    def lines_for(length):
        path = write_jsonl(tmp_path / f"{length}.jsonl", [{"tokens": [1] * length}] * 40)
        return packed(hg.sources.jsonl(path), seq_len=100)[1]

    (line,) = lines_for(2001)
    assert "about 20 times" in line and "hg.sources.documents" in line
    assert lines_for(12) == []
