"""Masks that other tools write, the method that they call for, and the warnings of `Pack`."""

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.io.cache.preparation import preparing
from tests.data.text.corpus import write_jsonl, write_tokenizer
from tests.helpers import logged, make_mesh
from tests.io.cache.corpus import builds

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


def masks_of(rows):
    return [row["loss_mask"].tolist() for row in rows]


def test_labels_are_targets_unless_they_are_minus_100(source_of):
    source = source_of([PADDED])
    expected = {
        None: [0, 1, 1, 0, 0],
        "labels": [0, 1, 1, 0, 0],
        "attention_mask": [1, 1, 1, 0, 0],
        False: [1, 1, 1, 1, 1],
    }
    for mask in [False, *expected, None]:  # whatever the cache has from the others
        rows, lines = packed(source, column="input_ids", seq_len=5, mask=mask)
        assert (masks_of(rows), lines) == ([expected[mask]], [])


def test_labels_are_the_mask_however_late_their_first_minus_100_comes(tmp_path):
    whole = {"tokens": [5, 6, 7], "labels": [5, 6, 7]}
    write_jsonl(tmp_path / "0.jsonl", [whole] * 100)
    unmasked = hg.Pack(hg.sources.jsonl(tmp_path / "*.jsonl"), seq_len=3)
    assert unmasked.summary["split"] > 0  # such labels are no mask, so the method is "concat"

    write_jsonl(tmp_path / "1.jsonl", [whole] * 100 + [whole | {"labels": [-100, -100, 7]}])
    rows = hg.Pack(hg.sources.jsonl(tmp_path / "*.jsonl"), seq_len=3)
    assert masks_of(rows) == [[1, 1, 0]] * 200 + [[0, 1, 0]]


def test_finding_the_mask_reads_the_documents_once_and_gives_what_naming_it_does(tmp_path):
    def source():
        return hg.sources.jsonl(path).map(lambda record: reads.append(1) or record)

    path = write_jsonl(tmp_path / "a.jsonl", [PADDED] * 3)
    reads = []
    found = hg.Pack(source(), column="input_ids", seq_len=8)
    assert len(reads) == 3
    named = hg.Pack(source(), column="input_ids", seq_len=8, mask="labels", method="fit")
    assert found.fingerprint == named.fingerprint


@pytest.mark.parametrize(
    ("tokens", "labels", "expected"),
    [
        ([5, 0, 1], [5, 0, 1], [1, 1]),
        ([1, 0, 1], [1, 0, 1], [1, 1]),
        ([5, 6, 7], [0, 0, 1], [0, 1]),  # zeros and ones that are not its tokens are a plain mask
    ],
)
def test_labels_that_are_0_or_1(tokens, labels, expected):
    (row,) = hg.Pack([{"tokens": tokens, "labels": labels}], seq_len=2, mask="labels")
    assert row["loss_mask"].tolist() == expected


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("targets", [-100, 7, 8], "needs a 0 or a 1"),
        ("labels", [-100, 7, -100], "are shifted"),
        ("labels", [-1, 6, 7], "the token or -100"),
        ("labels", [6, 7], "each of its 3 tokens"),
    ],
)
def test_labels_of_another_convention_are_refused(name, values, message):
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack([{"tokens": [5, 6, 7], name: values}], seq_len=2, mask=name)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("completion_mask", [0, 0, 1]),
        ("assistant_masks", [0, 0, 1]),
        ("answer_mask", [False, False, True]),
        ("label_ids", [-100, -100, 7]),
        ("label", [-100, -100, 7]),
        ("target_ids", [-100, -100, 7]),
        ("loss_weights", [0.0, 0.0, 1.0]),
        ("is_answer", [False, False, True]),
    ],
)
def test_another_column_that_leaves_out_a_token_is_refused(source_of, name, values):
    whole = {"tokens": [7, 7, 7], name: [values[-1]] * 3}
    source = source_of([whole] * 70 + [whole | {name: values}])
    assert masks_of(hg.Pack(source, seq_len=2, mask=False))[-1] == [1, 1]
    with pytest.raises(hg.SourceError, match=f"'{name}' of (record|example) 70.*mask='{name}'"):
        hg.Pack(source, seq_len=2)
    assert masks_of(hg.Pack(source, seq_len=2, mask=name))[-1] == [0, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"labels": [6, 7, -100]}, "are shifted.*mask=False"),
        ({"labels": [6, 7, 8]}, "are shifted.*mask=False"),
        ({"labels": [-100, 7]}, "not its 3 tokens.*mask=False"),
        ({"labels": [-1, 6, 7]}, "not its 3 tokens.*mask=False"),
        ({"labels": [5, 6, 7], "attention_mask": [1, 1, 0]}, "mask='attention_mask' or"),
        ({"loss_mask": [1, 1, 1], "labels": [-100, -100, 7]}, "mask='labels' or mask='loss_mask'"),
        ({"attention_mask": [1, 1, 0], "completion_mask": [0, 1, 0]}, "mask='completion_mask'"),
    ],
)
def test_labels_that_are_not_the_tokens_and_masks_that_disagree_are_refused(columns, message):
    documents = [{"tokens": [5, 6, 7]} | columns]
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack(documents, seq_len=2)
    assert masks_of(hg.Pack(documents, seq_len=2, mask=False)) == [[1, 1]]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"labels": [5, 6, 7], "attention_mask": [1, 1, 1], "mask": "text"}, [1, 1]),
        ({"labels": 3, "special_tokens_mask": [1, 0, 0], "pixel_mask": [0, 1]}, [1, 1]),
        ({"labels": [9, 9]}, [1, 1]),
        ({"label": 0, "id": -100, "text": "abc", "scores": [0, 1], "ids": [5, 6, 7]}, [1, 1]),
        ({"token_type_ids": [0, 0, 1], "word_ids": [0, 0, 2], "unused": [0, 0, 0]}, [1, 1]),
        ({"logprobs": [0.0, -100.0, -0.5], "times": [0.0, 0.5, 1.0]}, [1, 1]),
        ({"position_ids": [0, 1, 2], "segment_ids": [1, 1, 1], "seq_lengths": [3]}, [1, 1]),
        ({"position_ids": [2, 3, 4], "cu_seqlens": [0, 3]}, [1, 1]),
        ({"loss_mask": [1, 1, 0], "position_ids": [0, 1, 0], "segment_ids": [1, 1, 0]}, [1, 0]),
        ({"loss_mask": [0, 0, 1], "target_ids": [-100, 7, -100], "weights": [0, 0, 2]}, [0, 1]),
        ({"loss_mask": [0, 1, 1], "is_image": [1, 0, 0], "tags": [-100, 2, -100]}, [1, 1]),
        ({"labels": [-100, -100, 7], "completion_mask": [0, 0, 1]}, [0, 1]),
        ({"loss_mask": [1, 0, 1], "labels": [-100, -100, 7], "image_mask": [0, 0, 0]}, [0, 1]),
    ],
)
def test_columns_that_leave_out_no_target_pass_with_no_message(columns, expected):
    rows, lines = packed([{"tokens": [5, 6, 7]} | columns], seq_len=2)
    assert (masks_of(rows), lines) == ([expected], [])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"weights": [0, 0, 2.5]}, "Use map.*mask=False"),
        ({"scale": [0, 0, 0.5]}, "Use map.*mask=False"),
        ({"targets": [-1, -1, 7]}, "Use map.*mask=False"),
        ({"targets": [0, 0, 7]}, "Use map.*mask=False"),
        ({"targets": [-100, 7, -100]}, "Use map.*mask=False"),
        ({"label": [-100, -100, 2]}, "Use map.*mask=False"),
        ({"labels": [5, 6, 7], "is_answer": [0, 0, 1]}, "mask='is_answer'"),
        ({"loss_mask": [1, 1, 1], "label": [-100, -100, 7]}, "mask='label'.*mask='loss_mask'"),
        ({"labels": [-100, 6, 7], "loss_weights": [0, 0, 1]}, "mask='loss_weights'.*mask='labels'"),
    ],
)
def test_a_mask_is_known_by_what_it_holds(columns, message):
    documents = [{"tokens": [5, 6, 7]} | columns]
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack(documents, seq_len=2)
    assert masks_of(hg.Pack(documents, seq_len=2, mask=False)) == [[1, 1]]


def test_a_column_is_judged_by_all_files(tmp_path):
    like_a_mask = {"tokens": [5, 6, 7], "tags": [0, 0, 1], "votes": [1, 0, 1]}
    write_jsonl(tmp_path / "0.jsonl", [like_a_mask])
    write_jsonl(tmp_path / "1.jsonl", [{"tokens": [5, 6, 7], "tags": [0, 4, 2], "votes": [1]}])
    with pytest.raises(hg.SourceError, match="looks like a mask"):
        hg.Pack(hg.sources.jsonl(tmp_path / "0.jsonl"), seq_len=2)
    with preparing(only_checks=False, is_partial=True):
        assert len(hg.Pack(hg.sources.jsonl(tmp_path / "0.jsonl"), seq_len=2)) == 1
    assert masks_of(hg.Pack(hg.sources.jsonl(tmp_path / "*.jsonl"), seq_len=2)) == [[1, 1]] * 2


@pytest.mark.parametrize(
    ("name", "single", "double"),
    [
        ("position_ids", [0, 1, 2, 3], [0, 1, 0, 1]),
        ("segment_ids", [1, 1, 1, 1], [1, 1, 2, 2]),
        ("attention_mask", [1, 1, 1, 1], [1, 1, 2, 2]),
        ("seq_lengths", [4, 0], [2, 2]),
        ("cu_seqlens", [0, 4], [0, 2, 4]),
    ],
)
def test_documents_that_are_packed_already_are_refused(source_of, name, single, double):
    records = [{"tokens": [5, 6, 7, 8], name: values} for values in [single] * 70 + [double]]
    source = source_of(records)
    message = f"'{name}' of (record|example) 70.*packed already.*token 2.*mask=False"
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack(source, seq_len=3)
    assert hg.Pack(source, seq_len=3, mask=False)[70]["segment_ids"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("tokens", "labels", "attention_mask"),
    [
        ([0, 0, 5, 6, 7], [-100, -100, -100, -100, 7], [0, 0, 1, 1, 1]),
        ([5, 6, 0, 0, 7], [-100, -100, -100, -100, 7], [1, 1, 0, 0, 1]),
        ([5, 6, 7, 0, 0], [-100, -100, 7, 0, 0], [1, 1, 1, 0, 0]),  # neither is the right mask
    ],
)
def test_padding_that_no_mask_mends_is_refused(source_of, tokens, labels, attention_mask):
    def without_padding(record):
        is_real = np.array(record["attention_mask"]) == 1
        return {name: np.array(values)[is_real] for name, values in record.items()}

    source = source_of([{"tokens": tokens, "labels": labels, "attention_mask": attention_mask}])
    with pytest.raises(hg.SourceError, match="is padded.*use map.*mask='labels', or mask=False"):
        hg.Pack(source, seq_len=4)

    (row,) = hg.Pack([without_padding(record) for record in source], seq_len=4)
    assert row["inputs"].tolist() == [5, 6, 0, 0]
    assert row["segment_ids"].tolist() == [1, 1, 0, 0]
    assert row["loss_mask"].tolist() == [0, 1, 0, 0]


def test_a_mask_is_advised_only_if_no_document_has_padding_before_its_tokens(tmp_path):
    def pack(**options):
        return hg.Pack(hg.sources.jsonl(tmp_path / "*.jsonl"), seq_len=2, **options)

    write_jsonl(tmp_path / "0.jsonl", [{"tokens": [5, 6, 0], "attention_mask": [1, 1, 0]}])
    for _ in ("cold", "warm"):
        with pytest.raises(hg.SourceError, match="mask='attention_mask'"):
            pack()
    assert masks_of(pack(mask="attention_mask")) == [[1, 0]]

    write_jsonl(tmp_path / "1.jsonl", [{"tokens": [0, 5, 6], "attention_mask": [0, 1, 1]}])
    with pytest.raises(hg.SourceError, match="1.jsonl shows that it is padded") as refusal:
        pack()
    assert "mask='attention_mask'" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "none", "some", "options"),
    [
        ("labels", [-100] * 3, [-100, -100, 7], {}),
        ("loss_mask", [1, 0, 0], [0, 0, 1], {}),  # nothing predicts the first token
        ("loss_mask", [0, 0, 0], [0, 0, 1], {"method": "concat"}),
        ("assistant_masks", [0, 0, 0], [0, 0, 1], {"mask": "assistant_masks"}),
    ],
)
def test_a_source_with_no_target_is_refused(source_of, name, none, some, options):
    records = [{"tokens": [5, 6, 7], name: none}] * 20
    source = source_of(records)
    for _ in ("cold", "warm"):
        with pytest.raises(hg.SourceError, match=f"'{name}' leaves no target.*mask=False"):
            hg.Pack(source, seq_len=2, **options)
    assert masks_of(hg.Pack(source, seq_len=2, mask=False)) == [[1, 1]] * 20

    source = source_of([*records, {"tokens": [5, 6, 7], name: some}])
    assert masks_of(hg.Pack(source, seq_len=2, **options)) == [[0, 0]] * 20 + [[0, 1]]


def test_truncating_away_every_target_is_refused(tmp_path):
    options = {"tokenizer": write_tokenizer(tmp_path), "eos": 0, "column": ["q", "a"]}
    stored = hg.sources.tokenized([{"q": "123", "a": "4"}], train_on="a", **options)
    for documents in (stored, list(stored)):
        with pytest.raises(hg.SourceError, match="no target.*raise seq_len"):
            hg.Pack(documents, seq_len=2, too_long="truncate")
        assert masks_of(hg.Pack(documents, seq_len=3, too_long="truncate")) == [[0, 0, 1]]


def test_labels_that_only_some_files_have_are_refused(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", [{"tokens": [5, 6]}])
    write_jsonl(tmp_path / "1.jsonl", [{"tokens": [5, 6], "labels": [-100, 6]}])
    with pytest.raises(hg.SourceError, match="1.jsonl and .*0.jsonl has 'labels'.*mask=False"):
        hg.Pack(hg.sources.jsonl(tmp_path / "*.jsonl"), seq_len=2)


def test_a_plan_that_found_no_mask_serves_for_mask_false(tmp_path):
    def pack(name, **options):
        return hg.Pack(hg.sources.concat([hg.sources.jsonl(tmp_path / name)]), seq_len=2, **options)

    write_jsonl(tmp_path / "plain.jsonl", [{"tokens": [5, 6, 7]}])
    write_jsonl(tmp_path / "masked.jsonl", [{"tokens": [5, 6, 7], "loss_mask": [0, 0, 1]}])
    for name, plans_made in [("plain.jsonl", 0), ("masked.jsonl", 1)]:
        pack(name, method="concat")
        with builds() as built:
            assert masks_of(pack(name, mask=False)) == [[1, 1]]
        assert built["packed"] == plans_made


def test_stored_tokens_with_a_mask_are_kept_whole_unless_the_mask_is_off(tmp_path):
    options = {"tokenizer": write_tokenizer(tmp_path), "eos": 0, "column": ["q", "a"]}
    documents = hg.sources.tokenized([{"q": "12", "a": "3"}] * 2, train_on="a", **options)
    assert masks_of(hg.Pack(documents, seq_len=4)) == [[0, 1, 1, 0], [0, 1, 1, 0]]
    assert masks_of(hg.Pack(documents, seq_len=4, mask=False)) == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_an_error_for_a_state_names_the_old_mask_and_method():
    def load(**options):
        rows = hg.Pack([PADDED] * 3, column="input_ids", seq_len=8, **options)
        return hg.Loader(rows, batch_size=8, mesh=make_mesh(), epochs=None)

    state = load(mask=False, method="concat").get_state()
    with pytest.raises(hg.StateError) as refusal:
        load().set_state(state)
    assert "mask=False" in str(refusal.value) and 'method="concat"' in str(refusal.value)

    # The method is stated in the first, and cannot be "concat" in the second.
    for options in ({"method": "fit"}, {"too_long": "drop"}):
        with pytest.raises(hg.StateError) as refusal:
            load(**options).set_state(state)
        assert 'method="concat"' not in str(refusal.value)


def test_documents_with_masks_are_cut_only_if_the_user_says_so_and_then_with_a_warning():
    lengths = np.random.default_rng(0).integers(10, 44, 200)
    masked = [{"tokens": [7] * n, "loss_mask": [0] * 5 + [1] * (n - 5)} for n in lengths]
    rows, lines = packed(masked, seq_len=128)
    assert (rows.summary["split"], lines) == (0, [])
    with pytest.raises(hg.SourceError, match='too_long.*method="concat"'):
        hg.Pack(masked, seq_len=32)

    rows, (line,) = packed(masked, seq_len=128, method="concat")
    assert line.startswith(f"{rows.summary['split']} of 200") and 'method="fit"' in line
    for too_long, words in [("split", "cut"), ("truncate", "truncated"), ("drop", "dropped")]:
        (line,) = packed(masked, seq_len=32, too_long=too_long)[1]
        assert line.startswith(f"{(lengths > 33).sum()} of 200") and f"are {words}" in line

    rows, lines = packed([each["tokens"] for each in masked], seq_len=128)
    assert rows.summary["split"] > 0 and lines == []


def test_packing_long_documents_straight_from_records_warns_of_the_rereading(tmp_path):
    def lines_for(length):
        path = write_jsonl(tmp_path / f"{length}.jsonl", [{"tokens": [1] * length}] * 40)
        return packed(hg.sources.jsonl(path), seq_len=100)[1]

    (line,) = lines_for(2001)
    assert "about 20 times" in line and "hg.sources.documents" in line
    assert lines_for(12) == []
