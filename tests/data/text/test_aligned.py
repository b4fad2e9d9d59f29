"""`align`: values for each token, which line up with a packed row's targets."""

import json
import shutil

import jax
import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import hostglobal as hg
from hostglobal.io.cache.entries import Entries
from tests.data.text import corpus
from tests.helpers import FIXTURES, check_resumes_exactly, make_mesh
from tests.io.cache.test_entries import freeze_stamps

WORDS = ["a cat", "the long road to a far town", "b", "one two three four", "x y"] * 8


def values_for(tokens):
    """Two numbers for each token, from which it can be told. None is 0."""
    return np.stack([np.add(tokens, 0.5), -np.add(tokens, 1)], axis=-1).astype(np.float32)


def assert_lines_up(row, name="values"):
    is_filled = np.asarray(row["segment_ids"]) > 0
    assert is_filled.any()
    np.testing.assert_array_equal(row[name], values_for(row["targets"]) * is_filled[..., None])


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_a_value_goes_where_its_token_is_a_target():
    documents = [{"tokens": [1, 2, 9], "w": [10, 20, 90]}, {"tokens": [3, 9], "w": [30, 0.5]}]
    (row,) = hg.Pack(documents, seq_len=5, align="w")
    assert row["targets"].tolist() == [2, 9, 9, 0, 0]
    assert row["w"].tolist() == [20, 90, 0.5, 0, 0]


def test_the_first_value_may_be_null(tmp_path):
    records = [{"tokens": [1, 2, 3], "logprob": [None, -0.5, -2.0], "top": [None, [1, 2], [3, 4]]}]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    in_json = hg.sources.jsonl(write_lines(tmp_path / "a.jsonl", records))
    for documents in (records, in_json, hg.sources.parquet(tmp_path / "a.parquet")):
        (row,) = hg.Pack(documents, seq_len=2, align=["logprob", "top"])
        assert (row["logprob"].tolist(), row["top"].tolist()) == ([-0.5, -2], [[1, 2], [3, 4]])


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 14), min_size=1, max_size=12).filter(lambda sizes: max(sizes) > 1),
    st.sampled_from([None, "split", "truncate"]),
    st.booleans(),
)
def test_it_lines_up_under_every_method_and_changes_no_other_column(lengths, too_long, has_mask):
    documents = []
    for number, length in enumerate(lengths):
        tokens = 100 * number + np.arange(length)
        documents.append({"tokens": tokens, "values": values_for(tokens)})
        if has_mask:
            documents[-1]["loss_mask"] = tokens % 3 < 2
    options = {"method": "fit", "too_long": too_long} if too_long else {"method": "concat"}
    plain = hg.Pack(documents, seq_len=6, mask="loss_mask" if has_mask else False, **options)
    pack = hg.Pack(documents, seq_len=6, align=["values"], **options)

    rows = pack.read_batch(np.arange(len(pack))[::-1])
    assert_lines_up(rows)
    assert rows.pop("values").dtype == np.float32
    np.testing.assert_equal(rows, plain.read_batch(np.arange(len(plain))[::-1]))


def tokenize(texts, tmp_path):
    return hg.sources.tokenized(texts, tokenizer=corpus.write_tokenizer(tmp_path), eos=0)


def records_of_text():
    encode = corpus.encoder()
    return [
        {"id": number, "text": text, "values": values_for([*encode(text), 0]).tolist()}
        for number, text in enumerate(WORDS)
    ]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_column_of_the_text_follows_views_of_its_tokens(tmp_path, suffix):
    records = records_of_text()
    for name, part in (("a", records[:17]), ("b", records[17:])):
        if suffix == "jsonl":
            write_lines(tmp_path / f"{name}.jsonl", part)
        else:
            table = pyarrow.Table.from_pylist(part)
            parquet.write_table(table, tmp_path / f"{name}.parquet", row_group_size=4)
    documents = tokenize(getattr(hg.sources, suffix)(tmp_path / f"*.{suffix}"), tmp_path)
    views = [documents.filter([("id", ">", 2)]), documents.select([30, 1, 1]), documents[5:9]]
    pack = hg.Pack(hg.sources.concat(views), seq_len=8, align=["values"], keep=["id"])
    assert pack.summary["split"]
    assert_lines_up(pack.read_batch(np.arange(len(pack))))


def scored_by_a_teacher(tmp_path, scale=1):
    documents = tokenize([{"text": text} for text in WORDS], tmp_path)
    loader = hg.Loader(
        documents,
        transform=lambda document, rng: document | {"length": len(document["tokens"])},
        pad=hg.Pad({"tokens": 0}, lengths=(32,)),
        batch_size=8,
        mesh=make_mesh(),
        with_valid=True,
    )
    with hg.Results(tmp_path / f"scores-{scale}", loader, every=2, version=None) as results:
        for batch, valid in results:
            own = hg.own_rows(batch, valid)
            rows = zip(own["tokens"], own["length"])
            results.write({"values": [scale * values_for(row[:length]) for row, length in rows]})
    return hg.sources.zip([documents, hg.sources.results(tmp_path / f"scores-{scale}")])


def test_results_beside_tokens_are_shuffled_excluded_and_resumed(tmp_path):
    pack = hg.Pack(scored_by_a_teacher(tmp_path), seq_len=8, align=["values"])

    def load(source=pack, **options):
        return hg.Loader(source, batch_size=8, mesh=make_mesh(), shuffle=True, epochs=9, **options)

    def read(batch):
        assert_lines_up(batch)
        return batch["values"].tolist()

    check_resumes_exactly(lambda: load(remainder="drop"), read, steps=4, after=2)
    loader = load(remainder="drop", read_threads=2)
    loader.exclude([{"file": None, "record": number} for number in range(0, 40, 2)])
    batch = next(loader)
    assert (batch["segment_ids"] == 0).sum() > 8
    assert_lines_up(batch)

    # Another teacher's values are other data.
    other = hg.Pack(scored_by_a_teacher(tmp_path, scale=2), seq_len=8, align=["values"])
    with pytest.raises(hg.StateError, match="changed-data"):
        load(other, remainder="drop").set_state(load(remainder="drop").get_state())


def test_weights_with_zeros_are_no_mask_if_they_are_aligned_and_bfloat16_stays():
    weights = np.array([1, 0, 0.5], jax.numpy.bfloat16)
    documents = [{"tokens": [1, 2, 3], "weight": [1, 0, 1], "advantage": weights}]
    with pytest.raises(hg.SourceError, match="weight"):
        hg.Pack(documents, seq_len=2, align=["advantage"])
    (row,) = hg.Pack(documents, seq_len=2, align=["advantage", "weight"])
    assert row["loss_mask"].all()
    np.testing.assert_array_equal(row["advantage"], weights[1:], strict=True)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([0.1, 0.2], r"record 300 of .*data.jsonl has 2 values there for its 3 tokens"),
        (None, r"record 300 of .*data.jsonl has None there"),
        (0.5, r"record 300 of .* has .*0.5.* there.*use keep"),
        (["a", "b", "c"], r"record 300 of .* has \['a'"),
        ([[1], [2, 3], [4]], r"record 300 of .* has \[array.* of one shape"),
        ([1, None, 3], r"record 300 of .* has \[.*, None,"),
        ([[1], [2], [3]], r"float64\[\] for each token in record 0 .* float64\[1\] in record 300"),
    ],
)
def test_a_bad_value_anywhere_names_its_record_before_training(tmp_path, value, message):
    records = [{"tokens": [1, 2, 3], "w": [2.5, 3.5, 4.5]}] * 300
    path = write_lines(tmp_path / "data.jsonl", [*records, {"tokens": [1, 2, 3], "w": value}])
    with pytest.raises(hg.SourceError, match=message):
        hg.Pack(hg.sources.jsonl(path), seq_len=4, align=["w"])


def test_a_wrong_name_is_refused(tmp_path):
    texts = hg.sources.jsonl(write_lines(tmp_path / "texts.jsonl", records_of_text()))
    for documents in (tokenize(texts, tmp_path), [{"tokens": [1, 2], "values": [5, 6]}]):
        with pytest.raises(hg.SourceError, match="Did you mean .values"):
            hg.Pack(documents, seq_len=4, align=["value"])
    for options in ({"align": "targets"}, {"align": "values", "keep": "values"}):
        with pytest.raises(hg.ConfigError, match="align names"):
            hg.Pack([[1, 2]], seq_len=4, **options)


def test_yaml_and_waves_give_aligned_rows_and_a_damaged_copy_is_made_again(tmp_path, cache_folder):
    records = records_of_text()
    write_lines(tmp_path / "a.jsonl", records[:20])
    write_lines(tmp_path / "b.jsonl", records[20:])
    corpus.write_tokenizer(tmp_path)
    (tmp_path / "run.yaml").write_text(
        f"""
        mesh: {{data: -1}}
        batch_size: 8
        epochs: null
        source:
          kind: jsonl
          paths: {tmp_path}/*.jsonl
          rolling: {{files: 1}}
          then:
            - tokenize: {{tokenizer: {tmp_path}/tokenizer.json, eos: 0, special: text, bad: drop}}
            - pack: {{seq_len: 8, align: [values]}}
        """
    )
    for _ in range(2):
        with hg.load_config(tmp_path / "run.yaml").loader() as loader:
            for _ in range(6):
                assert_lines_up(next(loader))
        copies = list(cache_folder.glob("aligned/*.data"))
        assert len(copies) == 2
        copies[0].write_bytes(copies[0].read_bytes()[::-1])


def frozen_pack(monkeypatch):
    freeze_stamps(monkeypatch)
    records = hg.sources.jsonl(FIXTURES / "aligned_v1/data.jsonl")
    return hg.Pack(records, seq_len=4, method="concat", mask="loss_mask", align=["top"])


def test_a_frozen_copy_is_used_as_it_is(cache_folder, monkeypatch):
    shutil.copytree(FIXTURES / "aligned_v1/cache", cache_folder)
    monkeypatch.setattr(Entries, "build", None)
    (row,) = frozen_pack(monkeypatch)
    assert row["targets"].tolist() == [2, 3, 5, 0]
    assert row["loss_mask"].tolist() == [False, True, True, False]
    assert row["top"].tolist() == [[3, 4], [5, 6], [-1.5, -2.5], [0, 0]]
