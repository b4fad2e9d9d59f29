"""What a concat and a zip refuse, and the number of tokens that views report."""

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.data.formats.in_memory import ArrayDataset
from hostglobal.data.identity import Identity
from hostglobal.data.sources.source import Source
from hostglobal.loader.results import commits
from tests.data.text.corpus import tiny_spec, write_jsonl, write_tokenizer
from tests.data.views import data
from tests.helpers import logged, make_mesh

HALVES = {"a": 0.5, "b": 0.5}
UNCHECKED = "unchecked-rows"


class Numbers:
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"id": self.first + index}


def test_a_split_by_position_is_refused_if_a_record_comes_twice(tmp_path):
    source, _ = data.write(tmp_path, "jsonl")
    (tmp_path / "link").symlink_to(tmp_path / "3.jsonl")
    documents = hg.sources.tokenized(source, tokenizer=write_tokenizer(tmp_path), eos=0, keep="id")
    arrays = {"id": np.arange(10)}
    overlapping = [
        [source, source.filter([("id", ">", 40)])],
        [source[:30], source[29:]],
        [source[::-1][:5], source.map(dict)[40:]],
        [source, hg.sources.jsonl(tmp_path / "link")],
        [documents[:10], documents[9:]],
        [hg.sources.zip([{"rank": np.arange(48)}, source], allow=UNCHECKED), source[:4]],
        [arrays, arrays],
        [hg.sources.of(data.RECORDS)[:9], list(data.RECORDS)],
        [Numbers(0), Numbers(0)],
    ]
    for parts in overlapping:
        both = hg.sources.concat(parts)
        with pytest.raises(hg.ConfigError, match="repeats .* Give by="):
            both.split(HALVES, by=None)
        sides = both.split(HALVES, by="id")
        assert set(data.ids(sides["a"])).isdisjoint(data.ids(sides["b"]))


def test_parts_that_share_no_record_may_be_split_by_position(tmp_path):
    source, _ = data.write(tmp_path, "jsonl")
    disjoint = [
        [source[:30], source[30:]],
        [source[::2], source.map(dict)[1::2]],
        list(source.groups("episode").values()),
        [hg.sources.concat([source, source])[:48]],
        [hg.sources.zip([source, source.map(dict)])],
        [{"id": np.arange(10)}, {"id": np.arange(10, 20)}],
        [Numbers(0), Numbers(10)],
    ]
    for parts in disjoint:
        both = hg.sources.concat(parts)
        sides = both.split(HALVES, by=None)
        assert sorted(data.ids(sides["a"]) + data.ids(sides["b"])) == list(range(len(both)))


def test_a_concat_is_refused_if_an_id_stands_for_two_texts(tmp_path):
    def tokenized(*added):
        spec = dict(tiny_spec())
        first = 1 + max(spec["model"]["vocab"].values())
        like = spec["added_tokens"][0]
        spec["added_tokens"] = spec["added_tokens"] + [
            like | {"id": first + number, "content": text} for number, text in enumerate(added)
        ]
        path = write_tokenizer(tmp_path, spec, f"{len(list(tmp_path.iterdir()))}.json")
        return hg.sources.tokenized([{"text": "a b"}], tokenizer=path, eos=0)

    plain = tokenized()
    with_tool = tokenized("<tool>")
    with_image = tokenized("<image>")
    with logged() as lines:
        extended = hg.sources.concat([plain, with_tool, tokenized()])
        assert len(hg.sources.concat([with_tool, with_image], allow="mixed-tokenizers")) == 2
    assert lines == []

    for first in (with_tool, extended, hg.Pack(with_tool, seq_len=4).map(dict)):
        with pytest.raises(hg.ConfigError, match="'<tool>' in one and '<image>'.*mixed-tokenizers"):
            hg.sources.concat([first, with_image])


def table_in(path, **columns):
    parquet.write_table(pyarrow.table(columns), path)
    return hg.sources.parquet(path)


def test_a_zip_of_files_needs_a_column_that_shows_that_their_rows_line_up(tmp_path):
    rows = [{"id": i, "lang": "en"} for i in range(4)]
    texts = hg.sources.jsonl(write_jsonl(tmp_path / "rows.jsonl", rows))
    scores = [0, 20, 10, 30]  # as two hosts write them
    bare = table_in(tmp_path / "bare.parquet", score=scores)
    constant = table_in(tmp_path / "constant.parquet", score=scores, lang=["en"] * 4)
    results = table_in(tmp_path / commits.file_name(1, 0, 0), score=scores)
    for parts in ([texts, bare], [rows, bare], [texts, constant], [results, rows]):
        assert [x["score"] for x in hg.sources.zip(parts, allow=UNCHECKED)] == scores
        with pytest.raises(hg.ConfigError, match=f"shares no column .*{UNCHECKED}"):
            hg.sources.zip(parts)

    with_ids = table_in(tmp_path / "ids.parquet", score=scores, id=[0, 2, 1, 3])
    with pytest.raises(hg.SourceError, match="record 1 of .*rows.jsonl.*'id', as 1 and 2"):
        hg.sources.zip([texts, with_ids])
    in_order = with_ids.select([0, 2, 1, 3])
    assert [x["score"] for x in hg.sources.zip([texts, in_order])] == [0, 10, 20, 30]


def test_a_zip_needs_no_column_for_the_same_records_or_for_values_in_memory(tmp_path):
    source, _ = data.write(tmp_path, "parquet")
    ids, texts = (hg.sources.parquet(tmp_path / "*.parquet", columns=[x]) for x in ("id", "text"))
    negated = source.map(lambda example: {"negated": -example["id"]})
    with logged() as lines:
        for other in (texts, negated, {"rank": np.arange(48)}):
            assert data.ids(hg.sources.zip([ids, other])) == list(range(48))
    assert lines == []
    with pytest.raises(hg.ConfigError, match=UNCHECKED):
        hg.sources.zip([ids, texts[::-1]])


def test_a_zip_compares_values_and_not_their_types(tmp_path):
    wide = table_in(tmp_path / "a.parquet", id=[1, 2, 3], box=[[1, 2], [3], []])
    narrow = table_in(tmp_path / "b.parquet", id=np.int32([1, 2, 3]))
    as_floats = [{"id": 1.0, "box": np.int8([1, 2])}, {"id": 2.0}, {"id": 3.0, "box": []}]
    for other in (narrow, as_floats, {"id": np.uint8([1, 2, 3])}):
        assert data.ids(hg.sources.zip([wide, other])) == [1, 2, 3]
    with pytest.raises(hg.SourceError, match="give 'id'"):
        hg.sources.zip([[{"id": 2**53 + 1}], [{"id": float(2**53)}]])[0]


def reported_tokens(source):
    options = {"mesh": make_mesh(data=1), "partition": "host", "batch_size": len(source)}
    with hg.Loader(hg.Mix({"all": source}, unit="tokens"), epochs=None, **options) as loader:
        next(loader)
        return loader.stats.parts["all"]["tokens"]


def test_a_views_tokens_are_counted_or_unknown(tmp_path):
    texts, _ = data.write(tmp_path, "jsonl")
    documents = hg.sources.tokenized(texts, tokenizer=write_tokenizer(tmp_path), eos=0)
    ranked = hg.sources.zip([documents, {"rank": np.arange(48) % 9}])
    for view in (ranked.filter([("rank", "<", 2)]), ranked.select([8, 0, 17])[:2]):
        assert reported_tokens(view) == sum(len(example["tokens"]) for example in view)

    rows = hg.Pack(documents, seq_len=32, method="fit", too_long="split")
    for view in (rows[-3:], rows.filter(lambda row: row["segment_ids"][-1] == 0)):
        assert reported_tokens(view) == sum(np.count_nonzero(row["segment_ids"]) for row in view)

    np.arange(41, dtype=np.uint16).tofile(tmp_path / "tokens.bin")
    alike = hg.sources.tokens(tmp_path / "tokens.bin", seq_len=4, dtype="uint16")
    assert reported_tokens(alike[:3]) == 12

    truncated = documents.map(lambda example: {"tokens": example["tokens"][:3]})
    for view in (truncated, truncated.filter([("len(tokens)", ">", 2)])):
        with pytest.raises(hg.ConfigError, match='unit="tokens"'):
            reported_tokens(view)
    assert reported_tokens(hg.Pack(truncated, seq_len=8)) == sum(
        len(example["tokens"]) - 1 for example in truncated
    )


def test_every_view_passes_on_the_defaults_that_have_changed():
    class Changed(ArrayDataset):
        identity = Identity("digest", earlier_defaults=("bos=None",))

    source = Source(Changed({"id": np.arange(8)}))
    view = source.filter([("id", ">", 1)])[::-1].map(dict).split(HALVES, by=None)["a"]
    view = hg.sources.zip([view, view.map(dict)]).windows(1)
    view = hg.sources.concat([data.RECORDS, view])
    assert view._dataset.identity.earlier_defaults == ("bos=None",)
