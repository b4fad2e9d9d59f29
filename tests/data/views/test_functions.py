"""A versioned function gives its new result after an edit, wherever that edit is."""

import dataclasses
import functools
import importlib
import os
import shutil
import site
import sys
import threading

import numpy as np
import pytest

import hostglobal as hg
from tests.data.text.corpus import write_jsonl
from tests.data.views import data
from tests.helpers import logged
from tests.io.cache.corpus import files_of

ROWS = 200
# No sample has these two, so only the function's key can tell a rule for one from the other's.
RARE_IDS = (105, 106)


@pytest.fixture
def source(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"id": i} for i in range(ROWS)])
    return hg.sources.jsonl(path)


@pytest.fixture
def write_project(tmp_path, monkeypatch):
    """Gives a function that writes the package `project` anew, and returns it freshly imported."""

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "project"]:
            del sys.modules[name]

    def write(folder, **modules):
        forget()
        package = tmp_path / folder / "project"
        package.mkdir(parents=True, exist_ok=True)
        (package / "__init__.py").write_text(f"from project import {', '.join(modules)}")
        for name, text in modules.items():
            (package / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(package.parent)
        return importlib.import_module("project")

    folders = [*site.getsitepackages(), str(tmp_path / "site-packages")]
    monkeypatch.setattr(site, "getsitepackages", lambda: folders)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    forget()


def test_a_warm_start_runs_the_function_on_a_sample_that_lacks_the_rare_ids(source, capsys):
    def keep(example):
        print(example["id"])
        return True

    source.filter(keep, version=1)
    capsys.readouterr()
    source.filter(keep, version=1)
    seen = set(map(int, capsys.readouterr().out.split()))
    assert 32 < len(seen) <= 64
    assert seen.isdisjoint(RARE_IDS)


def is_wanted(settings, example):
    return example["id"] == settings.WANTED


def imports_its_settings(example):
    from project import settings

    return example["id"] == settings.WANTED


def with_an_attribute(project):
    def keep(example):
        return example["id"] == keep.wanted

    keep.wanted = project.settings.WANTED
    return keep


WAYS_TO_A_SETTING = {
    "the function itself": lambda project: project.quality.is_good,
    "a long path": lambda project: lambda example: project.quality.is_good(example),
    "a setting": lambda project: lambda example: example["id"] == project.settings.WANTED,
    "getattr": lambda project: lambda x: x["id"] == getattr(project.settings, "WANTED", 0),
    "an argument": lambda project: functools.partial(is_wanted, project.settings),
    "an import": lambda project: imports_its_settings,
    "an attribute": with_an_attribute,
}
QUALITY = "import project\ndef is_good(example): return example['id'] == project.settings.WANTED"


@pytest.mark.parametrize("folder", ["checkout", "site-packages"])
def test_an_edit_is_found_wherever_the_function_reaches_it(source, write_project, folder):
    for wanted in RARE_IDS:
        project = write_project(folder, settings=f"WANTED = {wanted}", quality=QUALITY)
        for way, make in WAYS_TO_A_SETTING.items():
            assert data.ids(source.filter(make(project), version=1)) == [wanted], way


def test_an_edit_that_the_function_cannot_reach_builds_nothing(source, write_project, cache_folder):
    caches = []
    for rate in (0.1, 0.2):
        project = write_project("checkout", settings=f"WANTED = 3\nRATE = {rate}", quality=QUALITY)
        assert data.ids(source.filter(project.quality.is_good, version=1)) == [3]
        caches.append(files_of(cache_folder))
    assert caches[0] == caches[1]


@pytest.mark.parametrize(("origin", "is_followed"), [("direct_url.json", True), ("WHEEL", False)])
def test_a_package_from_a_path_is_the_users_and_one_from_an_index_is_a_library(
    tmp_path, source, write_project, cache_folder, origin, is_followed
):
    about = tmp_path / "site-packages/our_code-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "RECORD").write_text("project/__init__.py,,\n")
    (about / origin).write_text("{}")
    for comment in ("# one", "# another"):
        project = write_project("site-packages", quality=f"def is_good(x): return True  {comment}")
        source.filter(lambda example: project.quality.is_good(example), version=1)  # noqa: B023
    assert len(list(cache_folder.glob("views/*"))) == (2 if is_followed else 1)


def is_below_the_variable(example):
    return example["id"] < int(os.getenv("LIMIT"))


def with_a_flag(example):
    return example | {"is_below": is_below_the_variable(example)}


def test_a_change_that_no_code_shows_is_found_by_a_sample(source, cache_folder, monkeypatch):
    def check(limit):
        monkeypatch.setenv("LIMIT", str(limit))
        assert len(source.filter(is_below_the_variable, version=1)) == limit
        assert len(source.map(with_a_flag, version=1).filter([("is_below", "==", True)])) == limit

    for limit in (50, 150, 100):
        check(limit)
    before = files_of(cache_folder)
    for limit in (150, 50, 100):
        check(limit)
    assert files_of(cache_folder) == before


def test_a_filter_that_was_stored_with_no_sample_is_used_only_if_it_fits_one(
    source, cache_folder, monkeypatch
):
    def stored_after(limit):
        monkeypatch.setenv("LIMIT", str(limit))
        assert len(source.filter(is_below_the_variable, version=1)) == limit
        for folder in ("checks", "manifests"):
            shutil.rmtree(cache_folder / folder)
        return len(list(cache_folder.glob("views/*")))

    assert [stored_after(limit) for limit in (50, 50, 150)] == [1, 1, 2]


class Model:
    """Like many that wrap a native library, it has no pickle."""

    def __init__(self, wanted):
        self.lock = threading.Lock()
        self.wanted = wanted


@functools.cache
def load_model():
    return Model(7)


def test_nothing_is_cached_of_a_value_that_cannot_be_digested(source, cache_folder):
    for wanted in RARE_IDS:
        model = Model(wanted)
        with logged() as lines:
            view = source.filter(lambda x: x["id"] == model.wanted, version=1)  # noqa: B023
        assert data.ids(view) == [wanted]
        (line,) = lines
        assert "uses model, which cannot be digested" in line
    assert not (cache_folder / "views").exists()

    with logged() as lines:
        assert data.ids(source.filter(lambda x: x["id"] == load_model().wanted, version=1)) == [7]
    assert lines == []
    assert (cache_folder / "views").exists()


@dataclasses.dataclass(frozen=True)
class Rule:
    limit: int = 3

    @functools.cached_property
    def wanted(self):
        return range(self.limit)

    def __call__(self, example):
        return example["id"] in self.wanted


def test_an_ordinary_class_can_be_digested(source):
    with logged() as lines:
        assert len(source.filter(Rule(), version=1)) == 3
    assert lines == []


def test_a_loops_variable_counts_as_it_is_when_the_map_runs(source):
    def flagged(view):
        return data.ids(view.filter([("is_wanted", "==", True)]))

    late = []
    bound = []
    with logged() as lines:
        for wanted in RARE_IDS:
            view = source.map(lambda x: x | {"is_wanted": x["id"] == wanted}, 1)[1:]  # noqa: B023
            assert flagged(view) == [wanted]
            late.append(view)
            bound.append(source.map(lambda x, n=wanted: x | {"is_wanted": x["id"] == n}, 1))
        assert [flagged(view) for view in bound] == [[105], [106]]
    assert lines == []

    with logged() as lines:
        assert [flagged(view) for view in late * 2] == [[106]] * 4
    (line,) = lines
    assert "as a loop's variable does" in line


def test_a_map_whose_settings_are_edited_in_place_gives_the_new_result(source):
    settings = {"limit": 50}
    view = source.map(lambda x: x | {"is_below": x["id"] < settings["limit"]}, version=1)
    assert len(view.filter([("is_below", "==", True)])) == 50
    settings["limit"] = 150
    assert len(view.filter([("is_below", "==", True)])) == 150


def test_a_map_may_keep_a_memo(source):
    memo = {}
    with logged() as lines:
        view = source.map(lambda x: {"id": memo.setdefault(x["id"], -x["id"])}, version=1)
        assert len(view.filter([("id", ">", -5)])) == len(view.filter([("id", ">=", -4)])) == 5
    assert lines == []


def test_a_function_that_gives_two_results_for_one_example_is_refused(source):
    seen = set()
    rng = np.random.default_rng(0)
    with pytest.raises(hg.ConfigError, match="two results for one example"):
        source.filter(lambda x: x["id"] not in seen and not seen.add(x["id"]), version=1)
    with pytest.raises(hg.ConfigError, match="belong in the loader's transform"):
        source.map(lambda x: {"id": rng.random()}, version=1)
    seeded = source.map(lambda x: {"id": np.random.default_rng(x["id"]).random()}, version=1)
    assert len(seeded) == ROWS
