"""`Pack`, against plain Python."""

import collections
import itertools

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import hostglobal as hg
from hostglobal.base.digest import digest_of_arrays
from hostglobal.data.text import planner, plans
from tests import writers
from tests.data.text.corpus import write_jsonl
from tests.helpers import check_resumes_exactly, make_mesh, whole_of

E = 9


def rows_of(pack):
    return [{key: value.tolist() for key, value in row.items()} for row in pack]


def test_no_target_crosses_a_document():
    (row,) = pack = hg.Pack([[1, 2, E], [3, 4, E]], seq_len=5)
    assert rows_of(pack) == [
        {
            "inputs": [1, 2, 3, 4, 0],
            "targets": [2, E, 4, E, 0],
            "segment_ids": [1, 1, 2, 2, 0],
            "positions": [0, 1, 0, 1, 0],
            "loss_mask": [1, 1, 1, 1, 0],
        }
    ]
    assert [row[key].dtype for key in sorted(row)] == ["int32", "bool", "int32", "int32", "int32"]


def test_boundaries_never_come_from_a_tokens_value():
    assert hg.Pack([{"tokens": [5, E, 6, E]}], seq_len=4)[0]["segment_ids"].tolist() == [1, 1, 1, 0]


def test_empty_documents_are_counted_and_a_long_one_loses_no_pair():
    pack = hg.Pack([[], [7], list(range(12))], seq_len=4, pad_id=-1)
    assert [row["targets"] for row in rows_of(pack)] == [
        [1, 2, 3, 4],
        [5, 6, 7, 8],
        [9, 10, 11, -1],
    ]
    counts = {"documents": 3, "rows": 3, "split": 1, "truncated": 0, "dropped": 0, "empty": 2}
    assert pack.summary == counts | {"fill": 11 / 12}


def plain_rows(lengths, seq_len, method, too_long="error", max_segments=None, window=4096):
    """Each row as a list of segments, and each of those as a list of (document, pair)."""
    pairs = [[(d, p) for p in range(length - 1)] for d, length in enumerate(lengths)]

    def cut(items):
        return [items[i : i + seq_len] for i in range(0, len(items), seq_len)]

    if method == "concat":
        rows = cut([pair for document in pairs for pair in document])
        return [[list(run) for _, run in itertools.groupby(row, lambda x: x[0])] for row in rows]
    all_rows = []
    for first in range(0, len(pairs), window):
        pieces, rows = [], []
        for document in pairs[first : first + window]:
            if len(document) <= seq_len or too_long != "drop":
                pieces += cut(document)[: 1 if too_long == "truncate" else None]
        for piece in sorted(pieces, key=len, reverse=True):
            free = [row for row in rows if len(row) != max_segments]
            fitting = [row for row in free if sum(map(len, row)) + len(piece) <= seq_len]
            if not fitting:
                rows.append([])
            max(fitting or rows[-1:], key=lambda row: sum(map(len, row))).append(piece)
        all_rows += sorted(map(sorted, rows))
    return all_rows


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=30),
    st.integers(1, 12),
    st.just({"method": "concat"})
    | st.fixed_dictionaries(
        {
            "method": st.just("fit"),
            "too_long": st.sampled_from(["split", "truncate", "drop"]),
            "max_segments": st.none() | st.integers(1, 3),
        }
    ),
    st.sampled_from([4, 4096]),
    st.booleans(),
)
def test_rows_are_those_of_plain_python(lengths, seq_len, options, window, has_masks):
    lengths, random = [*lengths, 2], np.random.default_rng(len(lengths))
    masks = [(random.random(n) < 0.5 if has_masks else np.ones(n, bool)).tolist() for n in lengths]
    masks[-1][1] = True  # a source with no target is refused
    documents = [
        {"tokens": [100 * d + p for p in range(n)]} | ({"loss_mask": masks[d]} if has_masks else {})
        for d, n in enumerate(lengths)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "WINDOW", window)
        pack = hg.Pack(documents, seq_len=seq_len, pad_id=7777, **options)
    planned, expected = plain_rows(lengths, seq_len, window=window, **options), []
    for row in planned:
        cells = [
            (100 * d + p, 100 * d + p + 1, segment, position, masks[d][p + 1])
            for segment, pairs in enumerate(row, start=1)
            for position, (d, p) in enumerate(pairs)
        ]
        cells += [(7777, 7777, 0, 0, False)] * (seq_len - len(cells))
        keys = ("inputs", "targets", "segment_ids", "positions", "loss_mask")
        expected.append(dict(zip(keys, map(list, zip(*cells)))))
    order = random.permutation(len(pack))
    batch = pack.read_batch(order)
    assert [{k: v[i].tolist() for k, v in batch.items()} for i in order.argsort()] == expected

    if options.get("too_long", "split") == "split":
        seen = sorted(batch["inputs"][batch["segment_ids"] > 0].tolist())
        assert seen == [token for document in documents for token in document["tokens"][:-1]]
    pieces = collections.Counter(segment[0][0] for row in planned for segment in row)
    long = sum(length - 1 > seq_len for length in lengths)
    assert pack.summary == {
        "documents": len(lengths),
        "rows": len(expected),
        "fill": (batch["segment_ids"] > 0).mean(),
        "split": sum(count > 1 for count in pieces.values()),
        "truncated": long * (options.get("too_long") == "truncate"),
        "dropped": long * (options.get("too_long") == "drop"),
        "empty": sum(length < 2 for length in lengths),
    }


def test_plans_are_frozen():
    lengths = (np.arange(10_000) ** 2 * 2654435761 % 1009) ** 2 // 1500
    small = plans.fit(np.array([3, 6, 4, 12, 2]), 5, "split", None)
    assert [each.tolist() for each in small] == [
        [0, 0, 1, 2, 3, 4, 4],
        [0, 2, 1, 3, 3, 3, 4],
        [0, 0, 0, 0, 5, 10, 0],
        [2, 3, 5, 5, 5, 1, 1],
    ]
    found = [
        plans.concat(lengths, 512),
        plans.fit(lengths, 512, "split", None),
        plans.fit(lengths, 512, "truncate", 3),
    ]
    assert [digest_of_arrays(plan) for plan in found] == [
        "c443de3e76a65439",
        "6d0f388116d28bf2",
        "87ad8926a156cffc",
    ]


def test_a_models_summed_loss_on_packed_rows_is_its_loss_on_the_documents():
    random = np.random.default_rng(0)
    documents = [random.integers(20, size=n) for n in random.integers(2, 17, 30)]
    words, places, query, out = random.normal(size=(4, 20, 20))

    def loss(inputs, targets, positions, visible, mask):
        x = words[inputs] + places[positions]
        x = x + jax.nn.softmax(x @ query @ x.T / 20, where=visible) @ x
        return -float((jax.nn.log_softmax(x @ out)[jnp.arange(len(x)), targets] * mask).sum())

    def packed(row, separates=True):
        same = row["segment_ids"][:, None] == row["segment_ids"]
        visible = np.tri(16, dtype=bool) & (same | (not separates))
        return loss(row["inputs"], row["targets"], row["positions"], visible, row["loss_mask"])

    def alone(x):
        inputs, targets = (np.pad(part, (0, 17 - len(x))) for part in (x[:-1], x[1:]))
        return loss(
            inputs, targets, np.arange(16), np.tri(16, dtype=bool), np.arange(17)[1:] < len(x)
        )

    pack, expected = hg.Pack(documents, seq_len=16, method="fit"), sum(map(alone, documents))
    assert len(pack) < 20
    assert sum(map(packed, pack)) == pytest.approx(expected, rel=1e-5)
    assert sum(packed(row, False) for row in pack) != pytest.approx(expected, rel=1e-3)


def lists(ids):
    return [[i] * (10 + i % 3) for i in ids]


def parquet_of_tokens(folder, counts=(20, 7, 21)):
    for i, stop in enumerate(np.cumsum(counts)):
        table = pyarrow.table({"tokens": lists(range(stop - counts[i], stop))})
        parquet.write_table(table, folder / f"{i}.parquet", row_group_size=5)
    return hg.sources.parquet(folder / "*.parquet")


@pytest.mark.parametrize("options", [{}, {"method": "fit"}])
def test_rows_never_cross_files_whatever_holds_the_documents(tmp_path, options):
    def pack(source):
        return rows_of(hg.Pack(source, seq_len=32, **options))

    files = [range(20), range(20, 27), range(27, 48)]
    expected = [row for ids in files for row in pack(lists(ids))]
    assert pack(writers.read(writers.write(tmp_path, "idx"), "idx")) == expected
    assert pack(parquet_of_tokens(tmp_path)) == expected
    table = datasets.Dataset.from_dict({"tokens": lists(range(48))})
    assert pack(table) == pack(table.with_format("numpy")) == pack(lists(range(48))) != expected


@pytest.mark.parametrize("shuffle", [True, hg.Blocks(2)])
def test_packed_rows_are_evaluated_once_and_resume_on_any_topology(run_hosts, tmp_path, shuffle):
    def load(**options):
        pack = hg.Pack(hg.sources.parquet(tmp_path / "*.parquet"), seq_len=8)
        return hg.Loader(pack, batch_size=8, mesh=make_mesh(), shuffle=shuffle, **options)

    def host():
        batches = load(remainder="pad", with_valid=True)
        return [
            whole_of(batch["inputs"])[whole_of(batch["loss_mask"])].tolist() for batch, _ in batches
        ]

    parquet_of_tokens(tmp_path)
    alone = host()
    assert run_hosts(host, hosts=2, devices=2) == [alone] * 2
    assert sorted(itertools.chain(*alone)) == [token for x in lists(range(48)) for token in x[1:]]
    check_resumes_exactly(
        lambda: load(epochs=None), lambda x: x["targets"].tolist(), steps=12, after=5
    )


def test_documents_in_blocks_that_would_thrash_are_refused(tmp_path, monkeypatch):
    pack = hg.Pack(parquet_of_tokens(tmp_path, (300,)), seq_len=8)
    monkeypatch.setenv("HOSTGLOBAL_MEMORY", "16kB")
    options = {"batch_size": 8, "mesh": make_mesh(), "epochs": None}
    with pytest.raises(hg.ConfigError, match="hg.Blocks"):
        hg.Loader(pack, shuffle=True, **options)
    next(hg.Loader(pack, shuffle=hg.Blocks(2), **options))


@pytest.mark.parametrize(
    ("documents", "options", "error", "message"),
    [
        ([[1, 2]], {"too_long": "drop"}, hg.ConfigError, '"fit"'),
        ([[1, 2]], {"max_segments": 2}, hg.ConfigError, '"fit"'),
        ([[1, 2]], {"method": "concat", "too_long": "drop"}, hg.ConfigError, '"fit"'),
        ([[1, 2]], {"mask": True}, hg.ConfigError, "False or None"),
        ([[1, 2]], {"method": "fitt"}, hg.ConfigError, 'Did you mean "fit"'),
        ([[1, 2]], {"seq_len": 10**9}, hg.ConfigError, "at most"),
        ([[1], [1] * 6], {"method": "fit"}, hg.SourceError, "example 1 has 6 tokens.*too_long"),
        ([[1], []], {}, hg.SourceError, "nothing to pack"),
        ([{"text": "ab"}], {}, hg.SourceError, "no column 'tokens'.*tokenized"),
        ([[1, 2], [1.5, 2]], {}, hg.SourceError, "example 1 .* not a list of token ids"),
        ([[1, 2**31]], {}, hg.SourceError, "not a list of token ids"),
        ([{"tokens": None}], {}, hg.SourceError, "example 0 has None"),
        ([{"tokens": [1, 2]}], {"mask": "labels"}, hg.SourceError, "no column 'labels'"),
        ([{"tokens": [1, 2], "m": [-100, 3]}], {"mask": "m"}, hg.SourceError, "a 0 or a 1"),
        ([{"tokens": [1, 2], "loss_mask": [1]}], {}, hg.SourceError, "each of its 2 tokens"),
        ([{"tokens": [1], "loss_mask": [1]}, {"tokens": [1]}], {}, hg.SourceError, "only one of"),
    ],
)
def test_what_cannot_be_packed_is_refused_at_once(documents, options, error, message):
    with pytest.raises(error, match=message):
        hg.Pack(documents, **{"seq_len": 4} | options)


def test_a_document_that_has_changed_is_an_error():
    documents = [[1, 2, 3], [4, 5]]
    pack = hg.Pack(documents, seq_len=4)
    documents[1].append(6)
    with pytest.raises(hg.SourceError, match="example 1 had 2 tokens"):
        pack[0]


def test_a_state_is_refused_by_other_packing_or_other_tokens():
    def load(documents=None, **options):
        pack = hg.Pack(documents or lists(range(99)), **{"seq_len": 16} | options)
        return hg.Loader(pack, batch_size=8, mesh=make_mesh(), epochs=None)

    state, changed = load().get_state(), lists(range(99))
    changed[41][3] = 0
    for other in (load(seq_len=17), load(method="fit"), load(pad_id=1), load(changed)):
        with pytest.raises(hg.StateError):
            other.set_state(state)


def test_one_file_opened_in_two_ways_has_two_plans(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"tokens": [1, 2, 3], "loss_mask": [0, 0, 1]}])
    for columns, mask in [(None, [False, True]), (["tokens"], [True, True])]:
        (row,) = hg.Pack(hg.sources.jsonl(path, columns=columns), seq_len=2)
        assert row["loss_mask"].tolist() == mask
    np.ones(25, np.uint16).tofile(tmp_path / "a.bin")
    for length, rows in [(4, 18), (3, 16)]:
        windows = hg.sources.tokens(tmp_path / "a.bin", seq_len=length, dtype="uint16")
        assert len(hg.Pack(windows, seq_len=1, column="inputs")) == rows


def test_a_warm_start_loads_no_block_until_its_rows_blocks_are_asked_for(tmp_path, monkeypatch):
    path = tmp_path / "documents.parquet"
    parquet.write_table(pyarrow.table({"tokens": [[1, 2, 3]] * 80}), path, row_group_size=4)

    def pack():
        return hg.Pack(hg.sources.parquet(path), seq_len=4)._dataset

    cold_blocks = pack().blocks.rows.tolist()
    with monkeypatch.context() as patch:
        patch.setattr(planner, "_cuts_of", lambda shard: pytest.fail("it lists the cuts"))
        warm = pack()
    assert warm.blocks.rows.tolist() == cold_blocks == [2] * 20
