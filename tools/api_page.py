"""Writes the API reference from the docstrings: python -m tools.api_page"""

import enum
import functools
import inspect
import re
from pathlib import Path

import griffe

import hostglobal as hg
from hostglobal.arrays.plan.rows import HostShard
from hostglobal.data.sources.source import Source
from hostglobal.loader.explaining.explanation import Explanation

PAGE = Path(__file__).parents[1] / "docs/reference/api.md"
START = """\
<!-- Written from the docstrings by `python -m tools.api_page`. Edit those, and not this file. -->

# API

These names are public, and a program that uses them keeps working in later releases. So are the
[commands](commands.md), the [trainers' adapters](trainers.md), and the pytest plugin
`hostglobal.testing.plugin`. Every other module and name is private.

The examples read [the sample data](../how-to/sample-data.md), and follow this start:

```python
import jax, numpy as np
import hostglobal as hg

mesh = hg.make_mesh({"data": -1})
loader = hg.Loader(np.arange(64), batch_size=8, mesh=mesh)
texts = hg.sources.parquet("data/docs")
```
"""
# Classes that users are handed, but never make.
HANDED_OUT = {"source": Source, "shard": HostShard, "explanation": Explanation}
SECTIONS = {
    "Loading": "Loader Mix Blocks Pad Budget GlobalIterator",
    "Sources of files": " ".join(f"sources.{name}" for name in sorted(hg.sources.FORMATS))
    + " configure",
    "Views": "source sources.of sources.concat sources.zip",
    "Text": "sources.tokenized sources.chats sources.preferences Pack",
    "Images": "images.decode images.random_crop images.center_crop",
    "Meshes and lifting": "make_mesh host_to_global_array global_to_host_array host_shard shard "
    "host_to_global_specs BatchAxes OnHost DataPartitionType data_partition_type_to_spec "
    "complete_partition_spec_tree",
    "Results and metrics": "Results own_rows all_reduce to_numpy",
    "Checkpoints and failures": "checkpoint.Save checkpoint.Restore fail_together",
    "Other placements": "local_shards from_shards to_partial scatter_from_host empty_on_host "
    "gather_to_host device_groups",
    "YAML files and tools": "load_config Config explain explanation testing.run_hosts",
    "Errors": " ".join(name for name in hg.__all__ if name.endswith("Error"))
    + " testing.HostExitError",
}


def entries(names):
    """The title and the object of each name, and of each public member of a class."""
    for name in names.split():
        thing = HANDED_OUT.get(name) or functools.reduce(getattr, name.split("."), hg)
        title = name if name in HANDED_OUT else f"hg.{name}"
        yield title, thing
        if inspect.isclass(thing) and not issubclass(thing, enum.Enum):
            yield from ((f"{title}.{key}", member) for key, member in _members(thing))


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hostglobal")]
    if kind is not Source and Source in ours:
        return
    for key in sorted({key for base in ours for key in vars(base) if key[0] != "_"}):
        if issubclass(kind, Exception) and hasattr(Exception, key):
            continue  # it is Python's own to users
        member = inspect.getattr_static(kind, key)
        if inspect.isfunction(member) or isinstance(member, property | functools.cached_property):
            yield key, member


def signature_of(thing):
    """None for what users do not call."""
    is_made_for_them = thing in (hg.Config, *HANDED_OUT.values())
    is_kind = inspect.isclass(thing) and issubclass(thing, BaseException | enum.Enum)
    if not callable(thing) or is_made_for_them or is_kind:
        return None
    parameters = inspect.signature(thing).parameters.values()
    return inspect.Signature(
        [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    )


def sections_of(thing):
    return griffe.Docstring(thing.__doc__ or "").parse("google", warnings=False)


def _markdown(section):
    def line(text):
        return " ".join(text.split()).replace("|", "\\|")

    match section.kind.value:
        case "text":
            return section.value
        case "parameters" | "attributes" as kind:
            rows = (f"| `{x.name}` | {line(x.description)} |" for x in section.value)
            head = "argument" if kind == "parameters" else "attribute"
            return "\n".join([f"| {head} | meaning |", "|---|---|", *rows])
        case "returns":
            return "**Returns:** " + line(" ".join(x.description for x in section.value))
        case "raises":
            rows = (f"- `{x.annotation}`: {line(x.description)}" for x in section.value)
            return "\n".join(["**Raises:**", "", *rows])
        case "admonition" if section.title == "Example":
            code = re.sub(r"(?m)^(>>>|\.\.\.) ", "", section.value.description)
            return f"```python\n{code}\n```"
    raise ValueError(f"the page has no form for a section of {section.kind.value}")


def _call(title, signature):
    lines = [f"{title}("]
    for part in re.split(r"(?<=,) (?=[\w*/]+[=,]|[\w*/]+$)", str(signature)[1:-1]):
        if len(lines[-1]) + len(part) > 76:
            lines.append("    ")
        lines[-1] += part if lines[-1].endswith(("(", " ")) else f" {part}"
    return "```text\n" + "\n".join(lines) + ")\n```"


def page():
    parts = [START.rstrip()]
    for heading, names in SECTIONS.items():
        parts.append(f"## {heading}")
        owner = ""
        for title, thing in entries(names):
            is_member = title.startswith(f"{owner}.")
            owner = owner if is_member else title
            parts.append(f"{'####' if is_member else '###'} `{title}`")
            if (signature := signature_of(thing)) is not None:
                parts.append(_call(title, signature))
            parts += map(_markdown, sections_of(thing))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
