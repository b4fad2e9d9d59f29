"""Tells from their names whether files belong to different splits, such as train and test.

A folder or a glob that takes in several splits would put held-out data into training, and nothing
later could notice. Only whole words count, so `latest.jsonl` and `contest/` name no split. Nor does
a word that all the files share, such as that of a folder above them.
"""

import collections
import fnmatch
import functools
import operator
import posixpath
import re
from collections.abc import Sequence

from hostglobal.base.errors import SourceError

_SPELLINGS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing", "eval", "evaluation", "holdout", "heldout"),
}
_SPLIT_OF_WORD = {
    spelling + ending: split
    for split, spellings in _SPELLINGS.items()
    for spelling in spellings
    for ending in ("", "set", "data")
}
_WORD = re.compile(r"[A-Z]+(?![^\W\dA-Z_])|[^\W\d_][^\W\dA-Z_]*")  # also those of camelCase
_FILLERS = {"of", "set", "data", "split"}  # as in `test-0-of-4`, `TestSet` and `split=test`
# Among many titles, a few have such words by chance: "The Great Train Robbery", "The Turing Test".
_LEAST_SHARE_NAMED = 0.1
_MOST_GLOBS_ADVISED = 3

# Names, by the splits that their words stand for.
_Groups = dict[tuple[str, ...], list[str]]
_UNLABELLED: tuple[str, ...] = ()


def splits_named_in(name: str) -> list[str]:
    """The split that each word of a name or a path stands for, if it stands for one."""
    words = map(str.lower, _WORD.findall(name))
    return [_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD]


def may_name_splits(names: Sequence[str]) -> bool:
    """Whether any name has such a word, even inside another. It is quick for a million names."""
    text = "/".join(names).lower()
    return any(word in text for spellings in _SPELLINGS.values() for word in spellings)


def is_only_a_split(name: str) -> bool:
    """Whether a file's or a folder's name says nothing but its split, as `val-003.jsonl` does."""
    stem = name.partition(".")[0]
    words = {word.lower() for word in _WORD.findall(stem)} - _FILLERS
    return len(words) == 1 and words <= _SPLIT_OF_WORD.keys()


def refuse_several_splits(given: object, paths: Sequence[str], *, advice: str = "") -> None:
    """Raises if the files of one folder or glob are of more than one split.

    Args:
      given: The folder or the glob, as the error may show it.
      paths: Its files, as a user would name them.
      advice: How to mend it, for a format that takes no globs.
    """
    root = _common_start(paths).rpartition("/")[0]
    names = [path.removeprefix(f"{root}/") for path in paths]
    groups = _by_split(names)
    if not _are_mixed(groups):
        return

    labelled = list(_labelled(groups).values())
    examples = [group[0] for group in labelled] + groups.get(_UNLABELLED, [])[:1]
    if not advice:
        advice = _advice_on_globs(root, labelled, names)
    raise SourceError(
        f"{given} has files of several splits, such as {examples[0]} and {examples[1]}, so "
        f"held-out data could reach training. {advice}"
    )


def one_of_each_split(names: Sequence[str], *, counts_unlabelled: bool) -> list[str]:
    """A name from each split, if these are of several, and otherwise none.

    `counts_unlabelled` says whether names with no such word are a split beside a held-out one.
    """
    groups = _by_split(names)
    if not _are_mixed(groups):
        return []

    examples = [group[0] for group in _labelled(groups).values()]
    if counts_unlabelled:
        return examples + groups.get(_UNLABELLED, [])[:1]
    return examples if len(examples) > 1 else []


def pattern_of_split(path: str) -> str | None:
    """A pattern for a path's split, such as `train` for `train/de`, or `*_val_*` for `a_val_1.jpg`.

    It is None if the path names no split.
    """
    parts = path.split("/")
    for depth, part in enumerate(parts):
        words = [word for word in _WORD.finditer(part) if word[0].lower() in _SPLIT_OF_WORD]
        if not words:
            continue
        word = words[-1]
        # The marks on both sides of the word stay, so that `*_val_*` does not match `oval_1`.
        before = re.sub(r"^.*[^\W_]", "*", part[: word.start()])
        after = re.sub(r"[^\W_].*$", "*", part[word.end() :])
        return "/".join([*parts[:depth], before + word[0] + after])
    return None


def _by_split(names: Sequence[str]) -> _Groups:
    """Groups names by the splits that set them apart from the others."""
    by_all_splits: _Groups = collections.defaultdict(list)
    for name in names:
        by_all_splits[tuple(splits_named_in(name))].append(name)
    if not by_all_splits:
        return {}

    # In `pre-training-train` and `pre-training-test`, one "train" belongs to both.
    counts = {splits: collections.Counter(splits) for splits in by_all_splits}
    shared = functools.reduce(operator.and_, counts.values())

    groups: _Groups = collections.defaultdict(list)
    for splits, group in by_all_splits.items():
        telling_splits = tuple(sorted(counts[splits] - shared))
        groups[telling_splits] += group
    return dict(groups)


def _labelled(groups: _Groups) -> _Groups:
    return {splits: group for splits, group in groups.items() if splits != _UNLABELLED}


def _are_mixed(groups: _Groups) -> bool:
    """Whether the groups seem to be real splits, and not words that are there by chance."""
    if len(groups) < 2:
        return False

    labelled = _labelled(groups)
    labelled_count = sum(map(len, labelled.values()))
    total_count = sum(map(len, groups.values()))
    if len(labelled) > 1 and labelled_count >= _LEAST_SHARE_NAMED * total_count:
        return True

    # Training files often have no label, as with `part-00.jsonl` beside `val.jsonl`.
    held_out = []
    for splits, group in labelled.items():
        if splits != ("train",):
            held_out += group
    return any(is_only_a_split(part) for name in held_out for part in name.split("/"))


def _advice_on_globs(root: str, groups: Sequence[Sequence[str]], names: Sequence[str]) -> str:
    """Tells the user to part the splits with globs, and gives some that would."""
    globs = [_glob_for(group, names) for group in groups[:_MOST_GLOBS_ADVISED]]
    examples = " or ".join(repr(posixpath.join(root, glob)) for glob in globs if glob)
    such_as = f", such as {examples}" if examples else ""
    return (
        f"Give a glob for each split{such_as}. To read them as one source, give a list of files "
        "or of globs."
    )


def _glob_for(group: Sequence[str], names: Sequence[str]) -> str | None:
    """A glob that matches all of `group` and no other of `names`, if a simple one does."""
    if any(re.search(r"[*?[{]", name) for name in group):
        return None

    paths = [name.split("/") for name in group]
    depths = {len(path) for path in paths}
    if len(depths) == 1:
        glob = "/".join(_wildcard_for(parts) for parts in zip(*paths))
    else:
        folder = _common_start(group).rpartition("/")[0]
        glob = posixpath.join(folder, "**", _wildcard_for([path[-1] for path in paths]))

    # In `fnmatch` a star also crosses folders, so it finds all that the glob would, and more.
    others = set(names) - set(group)
    if fnmatch.filter(others, glob.replace("**/", "*")):
        return None
    return glob


def _wildcard_for(names: Sequence[str]) -> str:
    """What the names start with, a star, and the suffixes that they all have."""
    if len(set(names)) == 1:
        return names[0]
    # Without its digits, so that the advice is `train-*` and not `train-0000*`.
    start = _common_start(names).rstrip("0123456789")
    backwards = [name.removeprefix(start)[::-1] for name in names]
    common_end = _common_start(backwards)[::-1]
    _, dot, suffixes = common_end.partition(".")
    return f"{start}*{dot}{suffixes}"


def _common_start(texts: Sequence[str]) -> str:
    """What all the texts start with, which is what the first and last in sorted order do."""
    first = min(texts)
    last = max(texts)
    for length, (character, other) in enumerate(zip(first, last)):
        if character != other:
            return first[:length]
    return first
