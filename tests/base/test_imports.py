"""What is loaded, and when: each test needs a Python that has imported nothing yet."""

import ast
import pickle
import subprocess
import sys
import textwrap

import pytest

import hostglobal as hg
from tests.helpers import ROOT


def printed_by(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_importing_the_package_loads_only_the_standard_library():
    script = """
        import sys
        before = set(sys.modules)
        import hostglobal
        assert "Loader" in dir(hostglobal)
        for name in set(sys.modules) - before:
            if name.partition(".")[0] not in sys.stdlib_module_names:
                print(name)
    """
    assert printed_by(script) == ["hostglobal"]


def test_type_checkers_are_shown_the_names_that_python_finds():
    source = ast.parse((ROOT / "hostglobal/__init__.py").read_text())
    [branch] = [node for node in source.body if isinstance(node, ast.If)]
    shown = {alias.asname: node.module for node in branch.body for alias in node.names}
    assert shown == hg._MODULE_OF | dict.fromkeys(hg._SUBMODULES, "hostglobal")


def test_every_public_name_resolves_and_no_other():
    names = {}
    exec("from hostglobal import *", names)
    assert {"Loader", "sources", "images", "testing"} <= names.keys()
    assert "checkpoint" not in names
    assert pickle.loads(pickle.dumps(hg.Pad)) is hg.Pad
    with pytest.raises(AttributeError, match="has no attribute 'Loder'"):
        _ = hg.Loder


def test_plain_trees_need_no_jax_and_give_what_jax_gives():
    script = """
        import collections, importlib, pickle, pkgutil, sys
        import numpy as np
        import hostglobal.base
        from hostglobal.base import buffers, dtypes, trees

        for module in pkgutil.iter_modules(hostglobal.base.__path__):
            importlib.import_module(f"hostglobal.base.{module.name}")

        nested = {"z": [{"b": None, "a": (1.5,)}, ()], "y": {2: [[1], [2]], 1: []}, "x": {}}
        examples = [nested, {"text": "é", "ids": np.arange(2)}, (1, [None]), [1, 2], None, 3]

        def facts(tree):
            leaves, structure = trees.flatten(tree)
            rebuilt = pickle.loads(pickle.dumps(structure)).unflatten(leaves)
            pairs = trees.tree_map(lambda *both: both, tree, tree)
            level = None if trees.is_leaf(tree) else (trees.children(tree), trees.one_level(tree))
            alike = [structure == trees.flatten(other)[1] for other in examples]
            return repr([leaves, structure, rebuilt, pairs, level, alike, trees.leaf_paths(tree)])

        plain_facts = [facts(tree) for tree in examples]
        array = buffers.copied(dtypes.as_array([1, 2], "ids"))
        assert dtypes.device_dtype(array.dtype, False, "ids") == np.int32
        print("jax" in sys.modules)

        Pair = collections.namedtuple("Pair", "left right")
        print(trees.leaf_paths({"pair": Pair(1, 2)}), "jax" in sys.modules)

        assert plain_facts == [facts(tree) for tree in examples]
    """
    assert printed_by(script) == [
        "False",
        """['batch["pair"].left', 'batch["pair"].right'] True""",
    ]


def test_exit_hooks_run_in_their_stages_and_before_that_of_jax_whatever_is_imported_first():
    script = """
        import atexit
        from hostglobal.base.exit_hooks import Stage, register

        def fail():
            print("requests")
            raise KeyboardInterrupt

        register(Stage.THREAD_POOLS, lambda: print("pools"))
        register(Stage.REQUESTS, fail)

        import jax
        atexit.register(print, "registered with that of JAX")

        register(Stage.FAILURE_WATCHES, lambda: print("watches"))
        register(Stage.STREAMS, lambda: print("streams"))
    """
    expected = ["requests", "watches", "streams", "pools", "registered with that of JAX"]
    assert printed_by(script) == expected


def test_no_module_has_an_exit_hook_of_its_own():
    files = (ROOT / "hostglobal").rglob("*.py")
    users = [path.name for path in files if "import atexit" in path.read_text()]
    assert users == ["exit_hooks.py"]
