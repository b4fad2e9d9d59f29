"""What becomes of a state's exclusions when their files are renamed, rewritten or removed."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hostglobal as hg
from hostglobal.loader.steering import contents
from tests.data.text.corpus import write_jsonl
from tests.helpers import FIXTURES, logged
from tests.loader.steering.test_calls import load, valid_ids

KEEP = "same-record-numbers"
FORGET = "lost-exclusions"


def write(folder, **ids_by_name):
    for name, ids in ids_by_name.items():
        write_jsonl(folder / f"{name}.jsonl", [{"id": id_} for id_ in ids])


def loader_of(folder, kind="plain", **options):
    if kind == "rolling":
        source = hg.Rolling(folder, hg.sources.jsonl, files=1)
    else:
        source = hg.sources.jsonl(folder)
    if kind == "unread":
        parts = {"first": {"id": np.full(4, 11)}, "later": source}
        source = hg.Mix(parts, weights={0: {"first": 1}, 4: {"later": 1}})
    return load(source, with_valid=True, **options)


def state_without(folder, names=("b",), kind="plain"):
    """The state after one step of a run that has excluded the second record of some files."""
    write(folder, a=[11, 12, 13, 14], b=[21, 22, 23, 24], c=[31, 32, 33, 34])
    with loader_of(folder, kind) as loader:
        loader.exclude({"file": folder / f"{name}.jsonl", "record": 1} for name in names)
        next(loader)
        return json.loads(json.dumps(loader.get_state()))


def refusal_of(make_loader, state):
    try:
        make_loader().set_state(state)
    except hg.StateError as error:
        return str(error)
    return ""


def going_on(make_loader, state, *kinds):
    """A loader that has restored a state, with those kinds of names that its one refusal gives."""
    refusal = refusal_of(make_loader, state)
    names = [
        name for kind in ("changed-data", *kinds) for name in re.findall(rf"{kind}:\w+", refusal)
    ]
    loader = make_loader(allow=names)
    with logged() as lines:
        loader.set_state(state)
    assert not lines
    return loader


def missing(loader, ids):
    return set(ids) - set(valid_ids(loader, 8))


@pytest.mark.parametrize("kind", ["plain", "rolling", "unread"])
@pytest.mark.parametrize("new_name", ["b2", "z"], ids=["in its place", "in another place"])
def test_exclusions_hold_in_a_renamed_file_even_if_another_takes_its_name(tmp_path, kind, new_name):
    state = state_without(tmp_path / "data", kind=kind)
    (tmp_path / "data/b.jsonl").rename(tmp_path / f"data/{new_name}.jsonl")
    (tmp_path / "data/a.jsonl").rename(tmp_path / "data/b.jsonl")
    loader = going_on(lambda **more: loader_of(tmp_path / "data", kind, **more), state)
    assert missing(loader, [12, 21, 22, 32]) == {22}


@pytest.mark.parametrize("kind", ["plain", "rolling", "unread"])
def test_a_rewritten_file_is_refused_until_its_exclusions_are_made_again(tmp_path, kind):
    def make_loader(**options):
        return loader_of(tmp_path / "data", kind, **options)

    state = state_without(tmp_path / "data", "abc", kind)
    write(tmp_path / "data", b=[24, 23, 22, 21])
    with pytest.raises(hg.StateError, match=r"1 record\(s\).* number 1 in \S*b.jsonl\."):
        going_on(make_loader, state)

    loader = going_on(make_loader, state, FORGET)
    loader.exclude({"file": tmp_path / "data/b.jsonl", "record": 2})
    resumed = make_loader()
    resumed.set_state(loader.get_state())
    assert missing(resumed, [12, 22, 23, 32]) == {12, 22, 32}
    counted = list(resumed.seen().values())[-1]["examples"]
    assert counted == (24 if kind == "unread" else None)


def test_a_file_that_has_grown_keeps_its_numbers_if_allowed_for_that_one_change(tmp_path):
    def make_loader(**options):
        return loader_of(tmp_path / "data", "unread", **options)

    state = state_without(tmp_path / "data", kind="unread")
    write(tmp_path / "data", b=[21, 22, 23, 24, 25])
    (name,) = re.findall(rf"{KEEP}:\w+", refusal_of(make_loader, state))
    assert missing(going_on(make_loader, state, KEEP), [21, 22, 25]) == {22}

    write(tmp_path / "data", b=[22, 23])
    assert KEEP in refusal_of(lambda: make_loader(allow=name), state)


def test_a_file_that_is_gone_is_refused_and_can_only_be_forgotten(tmp_path):
    def make_loader(**options):
        return loader_of(tmp_path / "data", **options)

    state = state_without(tmp_path / "data")
    (tmp_path / "data/b.jsonl").unlink()
    refusal = refusal_of(make_loader, state)
    assert "number 1 in file 1 of the source, whose name is gone" in refusal and KEEP not in refusal
    assert not missing(going_on(make_loader, state, FORGET), [12, 32])


def test_the_same_examples_in_other_bytes_and_names_need_nothing(tmp_path):
    table = pa.table({"id": [1, 2, 3, 4]})
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table, tmp_path / "b.parquet", compression="gzip")
    first, second = (
        load(hg.sources.parquet(tmp_path / f"{name}.parquet"), with_valid=True) for name in "ab"
    )
    first.exclude({"file": tmp_path / "a.parquet", "record": 1})
    second.set_state(first.get_state())
    assert valid_ids(second, 1) == [1, 3, 4]


def test_many_files_are_checked_in_groups(tmp_path, monkeypatch):
    def make_loader(**options):
        return loader_of(tmp_path / "data", **options)

    monkeypatch.setattr(contents, "MOST_GROUPS", 2)
    state = state_without(tmp_path / "data", "abc")
    assert len(state["fingerprint"]["steered"]["contents"]) == 2
    write(tmp_path / "data", aa=[41, 42, 43, 44])
    assert missing(going_on(make_loader, state), [12, 22, 32, 42]) == {12, 22, 32}

    write(tmp_path / "data", b=[21, 22, 23])
    assert "excluded 2 record(s)" in refusal_of(make_loader, state)

    state = state_without(tmp_path / "waves", "abc", "rolling")
    for file in list((tmp_path / "waves").iterdir()):
        file.rename(file.with_stem(f"new-{file.stem}"))
    renamed = going_on(lambda **more: loader_of(tmp_path / "waves", "rolling", **more), state)
    assert missing(renamed, [11, 12, 22, 32]) == {12, 22, 32}


def test_records_in_memory_hold_under_another_view_but_not_in_other_data():
    def loader_of_ids(ids, stop, **options):
        return load(hg.sources.of({"id": np.array(ids)})[:stop], with_valid=True, **options)

    loader = loader_of_ids(range(8), 4)
    loader.exclude({"file": None, "record": 1})
    state = loader.get_state()
    longer = going_on(lambda **more: loader_of_ids(range(8), 6, **more), state)
    assert missing(longer, range(6)) == {1}
    assert FORGET in refusal_of(lambda: loader_of_ids(range(8)[::-1], 4), state)


def test_a_state_of_version_6_goes_on_by_names_once_that_is_allowed(tmp_path):
    def make_loader(**options):
        return loader_of(tmp_path / "data", **options)

    state = state_without(tmp_path / "data") | {"version": 6}
    del state["fingerprint"]["steered"]["contents"]
    write(tmp_path / "data", aa=[41, 42])
    with pytest.raises(hg.StateError, match=KEEP):
        going_on(make_loader, state)
    assert missing(going_on(make_loader, state, KEEP), [22, 42]) == {22}


def test_a_state_is_saved_after_a_file_with_exclusions_has_gone(tmp_path):
    state = state_without(tmp_path / "data")
    resumed = loader_of(tmp_path / "data")
    resumed.set_state(state)
    (tmp_path / "data/b.jsonl").unlink()
    assert resumed.get_state() == state


# The stored state.


def documents(files):
    return hg.Pack(hg.sources.jsonl(files), seq_len=8, method="fit", too_long="error")


def frozen_loader(folder, name="a", **options):
    for file, length in (("0", 9), ("1", 6), (name, 9), ("c", 9)):
        place = folder / ("web" if file in "01" else "code") / f"{file}.jsonl"
        first = 1 + 10 * "01ac".index("a" if file == name else file)
        write_jsonl(place, [{"tokens": [id_] * length} for id_ in range(first, first + 4)])
    parts = {
        "web": hg.Rolling(folder / "web", documents, files=1),
        "code": documents(folder / "code"),
    }
    return load(hg.Mix(parts, unit="tokens"), **options)


def test_a_frozen_state_of_version_7_is_written_again_and_finds_a_renamed_file(tmp_path):
    """Its run excluded the documents 2, 22 and 32, of which the last was then forgotten."""
    frozen = json.loads((FIXTURES / "loader_state_v7.json").read_text())
    assert frozen["state"]["version"] == 7
    with frozen_loader(tmp_path / "same") as loader:
        loader.set_state(frozen["state"])
        assert json.loads(json.dumps(loader.get_state())) == frozen["state"]
        assert loader.seen() == frozen["seen"]
        assert [next(loader)["inputs"][:, 0].tolist() for _ in range(4)] == frozen["next"]

    renamed = going_on(
        lambda **more: frozen_loader(tmp_path / "other", "z", **more), frozen["state"]
    )
    given = {id_ for _ in range(8) for id_ in next(renamed)["inputs"][:, 0].tolist()}
    assert {2, 21, 22, 32} - given == {2, 22}
