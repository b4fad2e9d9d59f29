import ast

from tests.helpers import ROOT

LAYERS = [
    {"errors"},
    {"_jax", "arguments", "digest", "extras", "grouping", "interpreters", "progress", "settings"},
    {"plan", "images"},
    {"mesh"},
    {"arrays"},
    {"agreement"},
    {"streaming", "placement"},
    {"storage"},
    {"cache"},
    {"examples"},
    {"formats"},
    {"order"},
    {"views"},
    {"text"},
    {"sources"},
    {"loading"},
    {"config", "explaining", "testing", "failing", "results"},
    {"integrations"},
    {"cli", "checkpoint"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_and_private_jax_has_one_home():
    for path in (ROOT / "hostglobal").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        assert own == "_jax" or "jax._src" not in path.read_text()
        for name in imports(path):
            if name.startswith("hostglobal."):
                other = name.split(".")[1]
                assert other == own or HEIGHT[other] < HEIGHT[own], f"{path} imports {name}"
