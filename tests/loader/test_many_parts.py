"""A warm start and a first step take work in proportion to the parts, counted in calls."""

import gc
import json
import sys

import pyarrow
import pytest
from pyarrow import parquet

import hostglobal as hg
from hostglobal.config.overlap import check_listings
from tests.data.text.corpus import write_jsonl
from tests.helpers import make_mesh

COUNTS = (9, 18, 36)  # up to 8 parts are named one by one to other hosts, which is other work


def calls_in(work):
    """How many functions this thread calls, in Python or in C, the second time that it works."""
    work()  # this fills the cache
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    gc.collect()  # so that no earlier finalizer is counted
    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def assert_linear(work):
    few, more, most = (calls_in(lambda count=count: work(count)) for count in COUNTS)
    # The second doubling adds twice what the first does. One call for each pair of parts would add
    # 243 beyond that.
    assert (most - more) - 2 * (more - few) < 100


def records_of(number):
    return [{"id": 8 * number + row, "file": number} for row in range(8)]


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"{number:02}.jsonl" for number in range(max(COUNTS))]
    for number, path in enumerate(paths):
        write_jsonl(path, records_of(number))
    return paths


def load(source, rows=8):
    options = {"epochs": None, "shuffle": True, "prefetch": 0, "partition": "host"}
    return hg.Loader(source, batch_size=rows, mesh=make_mesh(data=1), **options)


def step_and_restore(loader):
    next(loader)
    loader.set_state(loader.get_state())


def test_a_mix_of_groups_that_each_lie_in_one_file(paths):
    def work(count):
        groups = hg.sources.jsonl(paths[:count]).groups("file")
        step_and_restore(load(hg.Mix(groups)))

    assert_linear(work)


def test_a_mix_of_groups_that_each_have_their_own_blocks(tmp_path):
    paths = [tmp_path / f"{number:02}.parquet" for number in range(max(COUNTS))]
    for number, path in enumerate(paths):
        parquet.write_table(pyarrow.Table.from_pylist(records_of(number)), path)

    assert_linear(lambda count: load(hg.Mix(hg.sources.parquet(paths[:count]).groups("file"))))


def test_a_mix_of_many_sources(paths):
    def work(count):
        parts = {path.stem: hg.sources.jsonl(path) for path in paths[:count]}
        step_and_restore(load(hg.Mix(parts), rows=count))

    assert_linear(work)


def test_a_split_of_a_concat_whose_batches_draw_on_every_part(paths):
    def work(count):
        whole = hg.sources.concat([hg.sources.jsonl(path) for path in paths[:count]])
        side = whole.split({"train": 0.99, "eval": 0.01}, by=None)["train"]
        step_and_restore(load(side, rows=len(side)))

    assert_linear(work)


SIZES = {"train": 0.5, "eval": 0.5}


@pytest.mark.parametrize(
    ("step", "is_on_each_part"),
    [
        ({"split": {"sizes": SIZES, "by": "id"}}, True),
        ({"split": {"sizes": SIZES, "by": None}}, False),
        ({"filter": [["id", ">", 0]]}, True),
    ],
)
def test_the_cheap_questions_on_whether_two_loaders_overlap(paths, tmp_path, step, is_on_each_part):
    def section_of(count):
        inner, outer = ([step], []) if is_on_each_part else ([], [step])
        parts = [{"kind": "jsonl", "paths": path.name, "then": inner} for path in paths[:count]]
        source = {"kind": "concat", "sources": parts, "then": outer}
        settings = {"batch_size": 1, "source": source, "loaders": {"train": {}, "eval": {}}}
        (tmp_path / "run.yaml").write_text(json.dumps(settings))
        return hg.load_config(tmp_path / "run.yaml")._section.loaders["eval"]

    sections = {count: section_of(count) for count in COUNTS}
    assert_linear(lambda count: check_listings([sections[count]]))
