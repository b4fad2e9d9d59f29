"""Every test runs on 8 CPU devices, offline, with a cache and settings of its own."""

import copy
import gc
import os

import hypothesis
import jax
import pytest

from hostglobal.base import settings
from hostglobal.io.storage import clients, spool

pytest_plugins = ["hostglobal.testing.plugin"]

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling outweighs running here
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that they do not run alone at the end."""
    slowest = ("test_pipelines.py", "test_docs.py", "test_failing.py")
    items.sort(key=lambda item: item.path.name not in slowest)


def pytest_collection_finish():
    """Spares each later garbage collection the half million objects of the imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTGLOBAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(settings, "configured", copy.deepcopy(settings.configured))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def nothing_spooled():
    """An earlier test's source lives until it is collected, and would lend what it has fetched."""
    for earlier in spool._state.spools():
        earlier.empty()


@pytest.fixture
def run_hosts(run_hosts):
    """The plugin's shared hosts, with this test's cache and stores, and no earlier one's settings.

    A host that lacked the endpoint and keys of the test's bucket would look for a real cloud.
    """
    clusters_used = set()

    def storage_variables():
        prefixes = (*clients._VARIABLE_PREFIXES, "HOSTGLOBAL_")
        return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}

    def start_afresh(variables):
        settings.configured.update(cache="", cache_of_file="", memory="", stores={})
        for name in storage_variables():
            del os.environ[name]
        os.environ.update(variables)

    def run(fn, *, hosts=2, devices=1, **options):
        if (hosts, devices) not in clusters_used:
            clusters_used.add((hosts, devices))
            run_hosts(start_afresh, hosts=hosts, devices=devices, args=[storage_variables()])
        return run_hosts(fn, hosts=hosts, devices=devices, **options)

    return run


@pytest.fixture
def photos(tmp_path):
    """A folder for class folders. pytest's own would be compared, as test splits side by side."""
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"
