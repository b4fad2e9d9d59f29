"""Checks that a number stands for the same class in all the Parquet or Arrow files of a source.

Hugging Face stores a `ClassLabel` as integers, and the names of its classes in each file's
metadata. There may be thousands of names and of files, so a file's summary has only a digest of
them. The names themselves are looked at only where the digests differ.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import SourceError
from hostglobal.data import checks
from hostglobal.io.cache import preparation
from hostglobal.io.cache.builder import keys_of
from hostglobal.io.cache.entries import Summary
from hostglobal.io.storage import background
from hostglobal.io.storage.files import File

_FILES_AT_ONCE = 8

ClassNames = dict[str, list[str]]  # by the path of a column or a field, such as "objects.label"


def class_names_in(schema: Any, wanted: Sequence[str] | None) -> ClassNames:
    """The names of the classes of each `ClassLabel` in the wanted columns of a file's schema."""
    try:
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):  # another library wrote it
        return {}

    class_names: ClassNames = {}
    for field in schema:
        # Other tools keep the metadata when they replace a column's numbers with text.
        has_integers = "int" in str(field.type)
        if has_integers and (not wanted or field.name in wanted):
            class_names.update(_labels_in(features.get(field.name), field.name))
    return class_names


def _labels_in(feature: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """The path and the names of each `ClassLabel` in the JSON of a feature, at any depth."""
    if isinstance(feature, list):  # as earlier versions of `datasets` write a list
        for item in feature:
            yield from _labels_in(item, path)
        return
    if not isinstance(feature, dict):
        return

    feature_type = feature.get("_type")
    if feature_type == "ClassLabel":
        if isinstance(feature.get("names"), list):
            yield path, feature["names"]
    elif isinstance(feature_type, str):  # a list has the feature of its items, and others have none
        yield from _labels_in(feature.get("feature"), path)
    else:  # a struct
        for name, field in feature.items():
            yield from _labels_in(field, f"{path}.{name}")


def digest_of_classes(class_names: ClassNames) -> str | None:
    """What a summary has as its `"classes"`."""
    return digest_of(sorted(class_names.items())) if class_names else None


def refuse_different_classes(
    files: Sequence[File],
    summaries: Sequence[Summary],
    wanted: Sequence[str] | None,
    schema_of: Callable[[int], Any],
) -> None:
    """Raises if one number stands for two classes.

    Args:
      files: All those of a source.
      summaries: One for each file. Those of release 0.1 say nothing of classes, and since a start
        must not open every file, only `prepare` checks such files.
      wanted: The columns that the user named.
      schema_of: Reads the schema of the file with that number.
    """
    prepared = preparation.current()
    if prepared is not None and prepared.is_partial:
        return  # it opens the whole source afterwards

    def read_names(number: int) -> ClassNames:
        return class_names_in(schema_of(number), wanted)

    filled = [number for number, summary in enumerate(summaries) if summary["groups"]]
    digests = {number: summaries[number].get("classes") for number in filled}
    if prepared is not None and len(filled) > 1:
        released = [number for number in filled if "classes" not in summaries[number]]
        their_names = background.in_parallel(read_names, released, _FILES_AT_ONCE)
        digests.update(zip(released, map(digest_of_classes, their_names)))

    # One file stands for all that have the same names.
    first_by_digest: dict[str, int] = {}
    for number, digest in digests.items():
        if digest is not None:
            first_by_digest.setdefault(digest, number)
    numbers = list(first_by_digest.values())
    if len(numbers) < 2:
        return

    compared = [files[number] for number in numbers]
    findings = checks.findings(
        keys_of(compared, ["class names", wanted]),
        lambda place: {"class_names": read_names(numbers[place])},
    )
    _refuse_disagreement(compared, [finding["class_names"] for finding in findings])


def name_of_each_class(
    summaries: Sequence[Summary], wanted: Sequence[str] | None, schema_of: Callable[[int], Any]
) -> dict[str, str]:
    """What each number stands for, by words such as "name of class 3 of 'label'"."""
    one_file_by_digest = {
        summary.get("classes"): number for number, summary in enumerate(summaries)
    }
    one_file_by_digest.pop(None, None)

    named: dict[str, str] = {}
    for number in one_file_by_digest.values():
        for path, names in class_names_in(schema_of(number), wanted).items():
            named |= {
                f"name of class {label} of {path!r}": name for label, name in enumerate(names)
            }
    return named


def _refuse_disagreement(files: Sequence[File], names_by_file: Sequence[ClassNames]) -> None:
    """Raises if two files name one class differently. One may have more classes, at the end."""
    first_seen: dict[tuple[str, int], tuple[str, File]] = {}
    for file, class_names in zip(files, names_by_file):
        for path, names in class_names.items():
            for label, name in enumerate(names):
                first_name, first_file = first_seen.setdefault((path, label), (name, file))
                if name != first_name:
                    raise SourceError(
                        f"in the column {path!r}, {label} stands for {first_name!r} in "
                        f"{first_file.name}, but for {name!r} in {file.name}. Write them with the "
                        "same ClassLabel, or leave that column out with columns=. If they mean "
                        "the same, open them apart and join them with hg.sources.concat."
                    )
