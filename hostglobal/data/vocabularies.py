"""Whether the parts of a mix or a concat agree on what each token id stands for."""

import itertools
from collections.abc import Mapping
from typing import Any

from hostglobal.base.errors import printable
from hostglobal.data.dataset import Identity

MIXED_TOKENIZERS = "mixed-tokenizers"


def vocabulary_clash(identities: Mapping[str, Identity]) -> str | None:
    """A sentence on an id that stands for different text in two parts, or None if none does.

    A tokenizer that only adds tokens to another's is no clash, and nor is a part whose tokenizer
    is unknown.

    Args:
      identities: Each part's, by what an error calls that part, such as `part "web"`.
    """
    # Most parts have the very same tokenizer, and then no vocabulary is loaded.
    first_users: dict[str, tuple[str, Any]] = {}
    for label, identity in identities.items():
        if identity.tokenizer is not None:
            first_users.setdefault(identity.tokenizer.digest, (label, identity.tokenizer))

    for (label, one), (other_label, other) in itertools.combinations(first_users.values(), 2):
        common_ids = one.vocabulary.keys() & other.vocabulary.keys()
        clashes = [x for x in common_ids if one.vocabulary[x] != other.vocabulary[x]]
        if clashes:
            first = min(clashes)
            return printable(
                f"{label} and {other_label} have different tokenizers: id {first} is "
                f"{one.vocabulary[first]!r} in one and {other.vocabulary[first]!r} in the other, "
                f"and {len(clashes):,} ids differ in all."
            )
    return None
