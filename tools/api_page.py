"""Writes the API reference from the docstrings: python -m tools.api_page

`SECTIONS` lists the public names, in the page's order. Each gets a heading, its signature and its
docstring, which griffe parses in Google's style. A class's public members follow it. To add a name
to the page, add it to `SECTIONS`; tests/test_docs.py fails if one is missing, or the page is stale.
"""

import enum
import functools
import inspect
import operator
import re
from pathlib import Path

import griffe

import hostglobal as hg
from hostglobal.arrays.plan.host_shard import HostShard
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
    "Loading": ["Loader", "Mix", "Rolling", "Blocks", "Pad", "Budget", "GlobalIterator"],
    "Sources of files": [*(f"sources.{name}" for name in sorted(hg.sources.FORMATS)), "configure"],
    "Views": ["source", "sources.of", "sources.concat", "sources.zip"],
    "Text": ["sources.tokenized", "sources.chats", "sources.preferences", "ImageSlots", "Pack"],
    "Images": ["images.decode", "images.random_crop", "images.center_crop"],
    "Lazy arrays and video": ["Lazy", "video.open"],
    "Meshes and lifting": [
        "make_mesh",
        "host_to_global_array",
        "global_to_host_array",
        "host_shard",
        "shard",
        "host_to_global_specs",
        "BatchAxes",
        "OnHost",
        "DataPartitionType",
        "data_partition_type_to_spec",
        "complete_partition_spec_tree",
    ],
    "Results and metrics": ["Results", "own_rows", "all_reduce", "to_numpy"],
    "Checkpoints and failures": ["checkpoint.Save", "checkpoint.Restore", "fail_together"],
    "Other placements": [
        "local_shards",
        "from_shards",
        "to_partial",
        "scatter_from_host",
        "empty_on_host",
        "gather_to_host",
        "device_groups",
    ],
    "YAML files and tools": [
        "load_config",
        "Config",
        "explain",
        "explanation",
        "testing.run_hosts",
    ],
    "Errors": [*(name for name in hg.__all__ if name.endswith("Error")), "testing.HostExitError"],
}
_SIGNATURE_WIDTH = 76


def entries(names):
    """Yields the title and the object of each name, and of each public member of a class."""
    for name in names:
        if name in HANDED_OUT:
            title = name
            thing = HANDED_OUT[name]
        else:
            title = f"hg.{name}"
            thing = operator.attrgetter(name)(hg)
        yield title, thing
        if inspect.isclass(thing) and not issubclass(thing, enum.Enum):
            for member_name, member in _members(thing):
                yield f"{title}.{member_name}", member


def _members(cls):
    """Yields each public method and property that this package gives a class, with its name."""
    our_bases = [base for base in cls.__mro__ if base.__module__.startswith("hostglobal")]
    if cls is not Source and Source in our_bases:
        return  # the methods of every source are listed once, under `source`

    names = set()
    for base in our_bases:
        names.update(name for name in vars(base) if not name.startswith("_"))
    for name in sorted(names):
        if issubclass(cls, Exception) and hasattr(Exception, name):
            continue  # it is Python's own to users
        member = inspect.getattr_static(cls, name)
        if inspect.isfunction(member) or isinstance(member, property | functools.cached_property):
            yield name, member


def signature_of(thing):
    """A signature without `self` or annotations, or None for what users do not call."""
    is_made_for_them = thing in (hg.Config, *HANDED_OUT.values())
    is_error_or_enum = inspect.isclass(thing) and issubclass(thing, BaseException | enum.Enum)
    if not callable(thing) or is_made_for_them or is_error_or_enum:
        return None
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    return inspect.Signature(parameters)


def sections_of(thing):
    """The parts of a docstring, such as its text, its arguments and its example."""
    return griffe.Docstring(thing.__doc__ or "").parse("google", warnings=False)


def _markdown(section):
    """One part of a docstring, as the page shows it."""
    match section.kind.value:
        case "text":
            return section.value
        case "parameters":
            return _table("argument", section.value)
        case "attributes":
            return _table("attribute", section.value)
        case "returns":
            description = " ".join(item.description for item in section.value)
            return f"**Returns:** {_one_line(description)}"
        case "raises":
            lines = ["**Raises:**", ""]
            for error in section.value:
                lines.append(f"- `{error.annotation}`: {_one_line(error.description)}")
            return "\n".join(lines)
        case "admonition" if section.title == "Example":
            # Without doctest's prompts, it can be pasted into a program.
            code = re.sub(r"(?m)^(>>>|\.\.\.) ", "", section.value.description)
            return f"```python\n{code}\n```"
    raise ValueError(f"the page has no form for a section of {section.kind.value}")


def _table(heading, items):
    lines = [f"| {heading} | meaning |", "|---|---|"]
    for item in items:
        lines.append(f"| `{item.name}` | {_one_line(item.description)} |")
    return "\n".join(lines)


def _one_line(text):
    """Text that is fit for a table's cell."""
    return " ".join(text.split()).replace("|", "\\|")


def _call(title, signature):
    """A signature as a block of text, whose lines break only between parameters."""
    # A comma ends a parameter if a name follows it. Others are within a default, such as a tuple.
    parameters = re.split(r"(?<=,) (?=[\w*/]+[=,]|[\w*/]+$)", str(signature)[1:-1])
    lines = [f"{title}("]
    for parameter in parameters:
        if len(lines[-1]) + len(parameter) > _SIGNATURE_WIDTH:
            lines.append(f"    {parameter}")
        elif lines[-1].endswith("("):
            lines[-1] += parameter
        else:
            lines[-1] += f" {parameter}"
    return "```text\n" + "\n".join(lines) + ")\n```"


def page():
    """The whole page, as Markdown."""
    paragraphs = [START.rstrip()]
    for heading, names in SECTIONS.items():
        paragraphs.append(f"## {heading}")
        owner = ""  # the latest title that is no member's
        for title, thing in entries(names):
            if title.startswith(f"{owner}."):
                paragraphs.append(f"#### `{title}`")
            else:
                paragraphs.append(f"### `{title}`")
                owner = title
            signature = signature_of(thing)
            if signature is not None:
                paragraphs.append(_call(title, signature))
            paragraphs += [_markdown(section) for section in sections_of(thing)]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
