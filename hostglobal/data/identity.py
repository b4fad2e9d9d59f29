"""`Identity`: what tells one dataset from another, on any machine and wherever its files lie.

Hosts compare these digests before the first step, and a saved state records them, so none may
change. A shard's `Key` is another thing: it names entries of the cache, and has the files' paths.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import printable
from hostglobal.data.examples.digests import RowDigests, joined_row_digests

MIXED_TOKENIZERS = "mixed-tokenizers"


def _unknown() -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Identity:
    """A dataset's digests. Those that read examples are functions, and run only when needed.

    Attributes:
      metadata_digest: Of its columns, sizes and the like.
      content_digest: Of a few whole examples.
      row_digests: Of rows from all over its files, where `content_digest` has only their first.
      wrapper_digest: Of which examples a user's wrapper picks from one of our sources.
      tokenizer: The one that made its tokens, if that is known.
      documents_digest: Of the documents that it packs, however they are packed.
      is_anonymous: Whether it draws on a source that has no metadata digest.
      has_unsampled_class: Whether it draws on a user's class that has no fingerprint.
      earlier_defaults: Arguments whose defaults have changed since a release, each as it spells the
        earlier rule, such as `bos=None`. They are in no digest. The error for a state that does not
        fit lists them.
      choices: What was decided from its files together, such as whether there is a mask, by the
        words for it. They are in no digest. The waves of a `Rolling` must have the same.
    """

    metadata_digest: str | None = None
    content_digest: Callable[[], str | None] = _unknown
    _: dataclasses.KW_ONLY
    row_digests: Callable[[], RowDigests] = dict
    wrapper_digest: Callable[[], str | None] = _unknown
    tokenizer: Any = None
    documents_digest: str | None = None
    is_anonymous: bool = False
    has_unsampled_class: bool = False
    earlier_defaults: tuple[str, ...] = ()
    choices: Callable[[], dict[str, Any]] = dict

    def derived(self, how: Any) -> "Identity":
        """The identity of a view of this dataset. `how` is JSON that tells it from other views."""
        documents_digest = None
        if self.documents_digest is not None:
            documents_digest = digest_of([self.documents_digest, how])
        return dataclasses.replace(
            self,
            metadata_digest=digest_of([self.metadata_digest, how]),
            documents_digest=documents_digest,
            is_anonymous=self.is_anonymous or self.metadata_digest is None,
        )


def joined_identity(how: str, lengths: Sequence[int], parts: Sequence[Identity]) -> Identity:
    """The identity of a view of several datasets, which have these lengths and identities."""

    def together(digests: list[str | None]) -> str | None:
        return digest_of(digests) if any(digests) else None

    outlines = [[length, part.metadata_digest] for length, part in zip(lengths, parts)]
    earlier_defaults = {argument for part in parts for argument in part.earlier_defaults}
    return Identity(
        metadata_digest=digest_of([how, outlines]),
        content_digest=lambda: together([part.content_digest() for part in parts]),
        row_digests=lambda: joined_row_digests([part.row_digests() for part in parts]),
        wrapper_digest=lambda: together([part.wrapper_digest() for part in parts]),
        tokenizer=_largest_tokenizer(parts),
        is_anonymous=any(part.is_anonymous or part.metadata_digest is None for part in parts),
        has_unsampled_class=any(part.has_unsampled_class for part in parts),
        earlier_defaults=tuple(sorted(earlier_defaults)),
        choices=lambda: dict(collections.ChainMap(*(part.choices() for part in parts))),
    )


def _largest_tokenizer(parts: Sequence[Identity]) -> Any:
    """The tokenizer that stands for all the parts', since it only adds tokens to the others."""
    by_digest = {}
    for part in parts:
        if part.tokenizer is not None:
            by_digest[part.tokenizer.digest] = part.tokenizer

    # Most parts have the very same tokenizer, and then no vocabulary is loaded.
    if len(by_digest) < 2:
        return next(iter(by_digest.values()), None)
    return max(by_digest.values(), key=lambda tokenizer: len(tokenizer.vocabulary))


def vocabulary_clash(identities: Mapping[str, Identity]) -> str | None:
    """A sentence on an id that stands for different text in two parts, or None if none does.

    A tokenizer that only adds tokens to another's is no clash, and nor is a part whose tokenizer
    is unknown.

    Args:
      identities: Each part's, by what an error calls that part, such as `part "web"`.
    """
    first_users: dict[str, tuple[str, Any]] = {}
    for label, identity in identities.items():
        if identity.tokenizer is not None:
            first_users.setdefault(identity.tokenizer.digest, (label, identity.tokenizer))

    for (label, one), (other_label, other) in itertools.combinations(first_users.values(), 2):
        common_ids = one.vocabulary.keys() & other.vocabulary.keys()
        clashes = [id_ for id_ in common_ids if one.vocabulary[id_] != other.vocabulary[id_]]
        if clashes:
            first = min(clashes)
            return printable(
                f"{label} and {other_label} have different tokenizers: id {first} is "
                f"{one.vocabulary[first]!r} in one and {other.vocabulary[first]!r} in the other, "
                f"and {len(clashes):,} ids differ in all."
            )
    return None
