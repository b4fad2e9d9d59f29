"""Windows across files, and the inputs that would lose windows or masks."""

import datetime
import itertools
import random

import numpy as np
import pyarrow.parquet
import pytest

import hostglobal as hg
from tests.data.text.corpus import encoder, write_jsonl, write_tokenizer
from tests.data.views import data
from tests.helpers import logged, make_mesh

HALVES = {"a": 0.5, "b": 0.5}
SCATTERED = "scattered-runs"
UNCHECKED = "unchecked-rows"


def files(folder, *users):
    """A file for each text, with a record for each of its letters. Ids count through them all."""
    ids = itertools.count()
    paths = [
        write_jsonl(folder / f"{number}.jsonl", [{"id": next(ids), "user": x} for x in letters])
        for number, letters in enumerate(users)
    ]
    return hg.sources.jsonl(paths)


def ids_in(windows):
    return [window["id"].tolist() for window in windows]


def test_a_value_that_goes_on_into_the_next_file_must_be_settled(tmp_path):
    source = files(tmp_path, "aab", "bbc")
    for _ in range(2):  # the second time, the cache has both answers
        with pytest.raises(hg.ConfigError, match="'b' in record 0 of .*1.jsonl.*across_files"):
            source.windows(2, by="user")
        assert ids_in(source.windows(2, by="user", across_files=False)) == [[0, 1], [3, 4]]
        assert ids_in(source.windows(2, by="user", across_files=True)) == [[0, 1], [2, 3], [3, 4]]
    with pytest.raises(hg.ConfigError, match="across_files must be True or False"):
        source.windows(2, across_files="no")


def test_files_that_end_with_their_runs_need_no_argument(tmp_path):
    with logged() as lines:
        numbered_anew = files(tmp_path / "anew", "aabb", "aab")
        assert ids_in(numbered_anew.windows(2, by="user")) == [[0, 1], [2, 3], [4, 5]]
        source = files(tmp_path, "aab", "bbc")
        assert ids_in(source.filter([("id", "!=", 2)]).windows(2, by="user")) == [[0, 1], [3, 4]]
        assert ids_in(source.windows(3)) == [[0, 1, 2], [3, 4, 5]]
        assert len(source.windows(1, by="user")) == 6
    assert lines == []


def test_the_end_of_a_file_is_found_in_a_concat_and_beside_a_zips_first_part(tmp_path):
    source = files(tmp_path, "aab", "bbc")
    apart = [hg.sources.jsonl(tmp_path / f"{number}.jsonl") for number in range(2)]
    for view in (hg.sources.concat(apart), hg.sources.zip([{"id": np.arange(6)}, source])):
        with pytest.raises(hg.ConfigError, match="across_files"):
            view.windows(2, by="user")
        assert ids_in(view.windows(3, by="user", across_files=True)) == [[2, 3, 4]]


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_windows_across_files_are_those_of_one_long_list(tmp_path, form):
    source, _ = data.write(tmp_path, form)  # files of 20, 0, 7 and 21 records
    rng = random.Random(0)
    for _ in range(12):
        size = rng.choice([2, 3, 5, 10])
        stride = rng.choice([1, 2, 3])
        by = rng.choice([None, "episode"]) if size < 6 else None
        dropped = rng.sample([3, 19, 20, 26, 27, 40], rng.choice([0, 1]))

        expected = []
        for _, run in itertools.groupby(range(48), lambda i: (i in dropped, by and i // 6)):  # noqa: B023
            ids = [i for i in run if i not in dropped]
            expected += [ids[i : i + size] for i in range(0, len(ids) - size + 1, stride)]

        kept = source.filter([("id", "not in", dropped)])
        view = kept.windows(size, by, stride, across_files=True)
        assert ids_in(view) == expected

    options = {"batch_size": 1, "mesh": make_mesh(data=1), "shuffle": hg.Blocks(2, 3)}
    with hg.Loader(view, partition={"id": "full", "*": "skip"}, **options) as loader:
        assert sorted(batch["id"][0].tolist() for batch in loader) == expected


def test_what_is_cached_of_a_window_follows_the_next_file(tmp_path):
    write_jsonl(tmp_path / "0.jsonl", ["one"])
    for word in ("two", "three"):
        write_jsonl(tmp_path / "1.jsonl", [word])
        windows = hg.sources.jsonl(tmp_path / "*.jsonl").windows(2, across_files=True)
        documents = hg.sources.tokenized(
            windows.map(lambda window: {"text": " ".join(window["text"])}, version=1),
            tokenizer=write_tokenizer(tmp_path),
            eos=0,
        )
        assert documents[0]["tokens"].tolist() == [*encoder()(f"one {word}"), 0]


def test_a_value_that_comes_back_is_refused(tmp_path):
    log = files(tmp_path, "aabbaab")
    assert ids_in(log.windows(2, by="user", allow=SCATTERED)) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(hg.ConfigError, match=f"'a' in record 4 of .*comes back.*{SCATTERED}"):
        log.windows(2, by="user")
    assert len(files(tmp_path / "sorted", "aaaabbb").windows(2, by="user")) == 5

    with pytest.raises(hg.ConfigError, match="'a' in record 1 of .*1.jsonl, and comes back"):
        files(tmp_path / "two", "aab", "baa").windows(2, by="user", across_files=True)


def test_a_split_that_deals_records_out_one_by_one_is_refused(tmp_path):
    source = files(tmp_path, "".join(letter * 6 for letter in "abcdefgh"))
    for by, how in ((None, "by position"), ("id", "by 'id', which changes at every record")):
        side = source.split(HALVES, by=by)["a"]
        without_ids = side.map(lambda example: {"user": example["user"]})
        with pytest.raises(hg.ConfigError, match=f"split {how}.*{SCATTERED}"):
            without_ids.windows(2, by="user")
        kept = data.ids(side)
        whole = [[i, i + 1] for i in kept if i + 1 in kept]
        assert ids_in(side.windows(2, allow=SCATTERED)) == whole

    side = source.split(HALVES, by="user")["a"]
    assert len(side.windows(2, by="user")) == len(side) // 6 * 5
    assert len(side.windows(2)) >= len(side) // 6 * 5
    assert len(source[:24].windows(2, by="user")) == 20


def test_masked_values_are_refused():
    def filled(example):
        return {"x": example["x"].filled(-1)}

    rows = [{"x": np.ma.masked_equal([i], 3)} for i in range(5)]
    source = hg.sources.of(rows)
    with pytest.raises(hg.SourceError, match=r"example 3 has masked values.*\.filled"):
        source.windows(2)
    with pytest.raises(hg.SourceError, match="has masked values"):
        source.map(dict).windows(2)[2]
    assert source.map(filled).windows(2)[2]["x"].tolist() == [[2], [-1]]
    assert source[:3].windows(2)[1]["x"].tolist() == [[1], [2]]


def test_files_whose_numbers_are_sorted_as_text_are_not_joined(tmp_path):
    paths = [tmp_path / f"part-{number}.jsonl" for number in range(12)]
    for number, path in enumerate(paths):
        runs = {"all": 0, "own": number, "late": min(number, 9) + 20 * (number == 11)}
        write_jsonl(path, [{"id": 2 * number + i} | runs for i in range(2)])
    listed = hg.sources.jsonl(tmp_path / "part-*.jsonl")
    for view in (
        listed,
        listed[:6],
        hg.sources.zip([{"n": np.arange(24)}, listed], allow=UNCHECKED),
    ):
        for by in (None, "all"):
            with pytest.raises(hg.ConfigError, match="part-11.jsonl comes before .*part-2.*range"):
                view.windows(2, by, across_files=True)
    with pytest.raises(hg.ConfigError, match="order as text"):
        listed.windows(2, by="late", across_files=True, allow=SCATTERED)

    for advised in (tmp_path / "part-{0..11}.jsonl", paths):
        windows = hg.sources.jsonl(advised).windows(2, by="all", across_files=True)
        assert ids_in(windows) == [[i, i + 1] for i in range(23)]
    chosen = hg.sources.concat([hg.sources.jsonl(paths[11]), hg.sources.jsonl(paths[2])])
    assert ids_in(chosen.windows(4, across_files=True)) == [[22, 23, 4, 5]]

    # Where no run leaves its file, the order does no harm.
    assert len(listed.windows(2)) == 12
    assert len(listed.windows(2, by="own", across_files=True)) == 12


def sorted_by_user(source):
    return source.select(np.argsort([example["user"] for example in source], kind="stable"))


def test_sorted_records_are_consecutive_but_for_the_gaps_of_a_filter(tmp_path):
    log = files(tmp_path, "aababbab")
    expected = [[0, 1], [1, 3], [3, 6], [2, 4], [4, 5], [5, 7]]
    ordered = sorted_by_user(log)
    assert ids_in(ordered.windows(2, by="user")) == expected
    assert ids_in(ordered.map(dict).windows(2, by="user")) == expected
    assert ids_in(sorted_by_user(log[::-1][::-1]).windows(2, by="user")) == expected
    assert len(log[::-1][::-1].windows(2)) == 7
    assert ids_in(log[1::-1].windows(2, by="user")) == [[1, 0]]
    assert ids_in(ordered.groups("user")["a"].windows(2, by="user")) == expected[:3]
    with pytest.raises(hg.ConfigError, match=f"has reordered them.*give by=.*{SCATTERED}"):
        ordered.windows(2)

    rule = [("id", "!=", 3)]
    with pytest.raises(hg.ConfigError, match="some are missing.*sort the whole source first"):
        sorted_by_user(log.filter(rule)).windows(2, by="user")
    assert ids_in(ordered.filter(rule).windows(2, by="user")) == [[0, 1], *expected[3:]]


def test_a_sort_joins_files_only_if_it_is_told_to(tmp_path):
    ordered = sorted_by_user(files(tmp_path, "aba", "bab"))
    with pytest.raises(hg.ConfigError, match="across_files"):
        ordered.windows(2, by="user")
    assert ids_in(ordered.windows(2, by="user", across_files=False)) == [[0, 2], [3, 5]]
    assert ids_in(ordered.windows(3, by="user", across_files=True)) == [[0, 2, 4], [1, 3, 5]]


def test_whole_runs_may_be_chosen_in_any_order(tmp_path):
    chosen = files(tmp_path, "aabbcccc").filter([("id", "!=", 5)]).select([4, 5, 6, 0, 1])
    assert ids_in(chosen.windows(2, by="user")) == [[6, 7], [0, 1]]
    assert ids_in(chosen.windows(2, allow=SCATTERED)) == [[6, 7], [0, 1]]


def test_a_group_that_others_interrupt_is_refused(tmp_path):
    log = files(tmp_path, "aabaab")
    # The filter keeps the same records, so what is cached must not confuse the two.
    assert ids_in(log.filter([("user", "==", "a")]).windows(2)) == [[0, 1], [3, 4]]
    group = log.groups("user")["a"]
    for by in (None, "user"):
        with pytest.raises(hg.ConfigError, match=f"record 3 .* follows record 1 .*{SCATTERED}"):
            group.windows(2, by)
    assert ids_in(group.windows(2, allow=SCATTERED)) == [[0, 1], [3, 4]]

    episodes = log.map(lambda example: example | {"episode": example["id"] // 3})
    assert ids_in(episodes.groups("user")["a"].windows(2, by="episode")) == [[0, 1], [3, 4]]
    with pytest.raises(hg.ConfigError, match="other groups"):
        files(tmp_path / "days", "aab", "aab").groups("user")["a"].windows(2, across_files=True)
    with pytest.raises(hg.ConfigError, match="other groups or sides"):
        files(tmp_path / "two", "aaccaacc").split(HALVES, by="user")["a"].windows(2, by="user")


def readings(folder, spell):
    """Two machines take turns for three days of each month. `made` is a time that has no order."""
    paths = []
    for month, name in enumerate(["jan", "feb"], start=1):
        rows = [
            {"made": f"{2000 + day % 2}-01-01", "at": spell(2024, month, day), "machine": machine}
            for day in (1, 2, 3)
            for machine in "ab"
        ]
        paths.append(folder / f"{name}.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), paths[-1])
    return paths


@pytest.mark.parametrize(
    "spell", [datetime.datetime, datetime.date, lambda *parts: str(datetime.date(*parts))]
)
def test_windows_do_not_join_files_against_their_times(tmp_path, spell):
    in_order = hg.sources.parquet(readings(tmp_path, spell))
    by_name = hg.sources.parquet(tmp_path / "*.parquet")

    def by_machine(source, **options):
        order = np.argsort(source.column("machine"), kind="stable")
        return source.select(order).windows(2, by="machine", across_files=True, **options)

    goes_back = r"record 0 of .*jan\.parquet follows .*feb\.parquet, but its 'at' is earlier"
    with pytest.raises(hg.ConfigError, match=goes_back):
        by_machine(by_name)
    with pytest.raises(hg.ConfigError, match=goes_back):
        by_name.windows(2, across_files=True)
    assert len(by_machine(in_order)) == len(by_machine(by_name, allow=SCATTERED)) == 10
    assert len(in_order.windows(2, across_files=True)) == 11
    assert len(by_name.windows(2)) == 10


def test_a_filter_for_nulls_must_come_before_the_windows_that_would_hide_them():
    source = hg.sources.of([{"x": x, "y": x} for x in [0, 1, None, 3, 4]])
    for windows in (source.windows(2), source.windows({"x": [0, 1]})[1:]):
        with pytest.raises(hg.ConfigError, match="Filter before you make the windows"):
            windows.filter([("x", "!=", None)])
    assert len(source.windows({"x": [0, 1]}).filter([("y", "!=", None)])) == 3
    whole = source.filter([("x", "!=", None)]).windows(2)
    assert [window["x"].tolist() for window in whole] == [[0, 1], [3, 4]]
