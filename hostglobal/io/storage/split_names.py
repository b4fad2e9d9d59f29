"""Tells from their names whether files belong to different splits, such as train and test.

A folder or a glob that takes in several splits would put held-out data into training, and nothing
later could notice. Only whole words count, so `latest.jsonl` and `contest/` name no split. Nor does
a word that all the files share, such as that of a folder above them.
"""

import collections
import fnmatch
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

_Groups = dict[tuple[str, ...], list[str]]


def splits_named_in(name: str) -> list[str]:
    """The split that each word of a name or a path stands for, if it stands for one."""
    words = [word.lower() for word in _WORD.findall(name)]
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

    labelled = [group for splits, group in groups.items() if splits]
    unlabelled = groups.get((), [])
    first, second = [group[0] for group in [*labelled, unlabelled] if group][:2]
    if not advice:
        globs = [_glob_for(group, names) for group in labelled]
        examples = " or ".join(repr(posixpath.join(root, glob)) for glob in globs[:3] if glob)
        advice = "Give a glob for each split" + (f", such as {examples}." if examples else ".")
        advice += " To read them as one source, give a list of files or of globs."
    raise SourceError(
        f"{given} has files of several splits, such as {first} and {second}, so held-out data "
        f"could reach training. {advice}"
    )


def one_of_each_split(names: Sequence[str], *, counts_unlabelled: bool) -> list[str]:
    """A name from each split, if these are of several, and otherwise none.

    `counts_unlabelled` says whether names with no such word are a split beside a held-out one.
    """
    groups = _by_split(names)
    labelled = [group[0] for splits, group in groups.items() if splits]
    if not _are_mixed(groups):
        return []
    if counts_unlabelled:
        return labelled + groups.get((), [])[:1]
    return labelled if len(labelled) > 1 else []


def pattern_of_split(path: str) -> str | None:
    """A pattern for a path's split, such as `train` for `train/de`, or `*_val_*` for `a_val_1.jpg`.

    It is None if the path names no split.
    """
    steps = path.split("/")
    for place, step in enumerate(steps):
        words = [word for word in _WORD.finditer(step) if word[0].lower() in _SPLIT_OF_WORD]
        if not words:
            continue
        # The marks on both sides of the word stay, so that `*_val_*` does not match `oval_1`.
        before = re.sub(r"^.*[^\W_]", "*", step[: words[-1].start()])
        after = re.sub(r"[^\W_].*$", "*", step[words[-1].end() :])
        return "/".join([*steps[:place], before + words[-1][0] + after])
    return None


def _by_split(names: Sequence[str]) -> _Groups:
    """Groups names by the splits that set them apart. Those with none have the key `()`."""
    by_words: _Groups = collections.defaultdict(list)
    for name in names:
        by_words[tuple(splits_named_in(name))].append(name)

    # In `pre-training-train` and `pre-training-test`, one "train" belongs to both.
    counts = {words: collections.Counter(words) for words in by_words}
    shared = next(iter(counts.values()), collections.Counter[str]())
    for count in counts.values():
        shared = shared & count

    groups: _Groups = collections.defaultdict(list)
    for words, group in by_words.items():
        groups[tuple(sorted(counts[words] - shared))] += group
    return dict(groups)


def _are_mixed(groups: _Groups) -> bool:
    if len(groups) < 2:
        return False
    labelled = {splits: group for splits, group in groups.items() if splits}
    labelled_count = sum(map(len, labelled.values()))
    total_count = sum(map(len, groups.values()))
    if len(labelled) > 1 and labelled_count >= _LEAST_SHARE_NAMED * total_count:
        return True

    # Training files often have no label, as with `part-00.jsonl` beside `val.jsonl`.
    held_out = [name for splits in labelled if splits != ("train",) for name in labelled[splits]]
    return any(is_only_a_split(step) for name in held_out for step in name.split("/"))


def _glob_for(group: Sequence[str], names: Sequence[str]) -> str | None:
    """A glob that matches all of `group` and no other of `names`, if a simple one does."""
    if any(re.search(r"[*?[{]", name) for name in group):
        return None
    paths = [name.split("/") for name in group]
    if len(set(map(len, paths))) == 1:
        glob = "/".join(_wildcard_for(steps) for steps in zip(*paths))
    else:
        folder = _common_start(group).rpartition("/")[0]
        glob = posixpath.join(folder, "**", _wildcard_for([path[-1] for path in paths]))

    # In `fnmatch` a star also crosses folders, so it finds all that the glob would, and more.
    others = set(names) - set(group)
    return None if fnmatch.filter(others, glob.replace("**/", "*")) else glob


def _wildcard_for(names: Sequence[str]) -> str:
    """What the names start with, a star, and the suffixes that they all have."""
    if len(set(names)) == 1:
        return names[0]
    start = _common_start(names).rstrip("0123456789")
    backwards = [name.removeprefix(start)[::-1] for name in names]
    _, dot, suffixes = _common_start(backwards)[::-1].partition(".")
    return f"{start}*{dot}{suffixes}"


def _common_start(texts: Sequence[str]) -> str:
    """What all the texts start with, which is what the first and last in sorted order do."""
    first = min(texts)
    for place, (character, other) in enumerate(zip(first, max(texts))):
        if character != other:
            return first[:place]
    return first
