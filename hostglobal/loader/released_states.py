"""States of version 1, which an early release saved.

Such a run had one stage. Its fingerprint has `seed`, `shuffle`, and these:

- `length`: that of a bare source. It is None for a mix, and for an infinite source.
- `source`: the metadata digest of a bare source; or one digest of a mix's weights and parts.
"""

import sys
from collections.abc import Mapping
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.loader.spec import StreamSpec
from hostglobal.loader.stage_history import TO_ADD_A_STAGE
from hostglobal.loader.weights import as_whole_numbers


def version_1_fingerprint(spec: StreamSpec) -> dict[str, Any]:
    """The `length` and `source` that version 1 would have saved for a stream's first stage."""
    if spec.weights is None:
        dataset = spec.parts[0].dataset
        length = None if len(dataset) == sys.maxsize else len(dataset)
        return {"length": length, "source": dataset.identity.metadata_digest}

    weights = spec.weights[0]
    datasets = [part.dataset for part in spec.parts if part.name in weights]
    outlines = [(len(dataset), dataset.identity.metadata_digest) for dataset in datasets]
    try:
        source = digest_of([list(weights), as_whole_numbers(weights), outlines])
    except ValueError:  # too many digits for JSON, and so for version 1
        source = "that of a mix which it could not save"
    return {"length": None, "source": source}


def differences_from_one_stage(
    saved: Mapping[str, Any], position: int, spec: StreamSpec
) -> tuple[list[str], str]:
    """How a stream's stages differ from the one stage of a saved run, and the advice for that."""
    was_one_finite_source = saved["length"] is not None
    if spec.mix.is_bare:
        if not was_one_finite_source and not spec.parts[0].dataset.is_endless:
            return ["the stream was a mix or was infinite, and is now one finite source"], ""
        return [], ""
    if was_one_finite_source:
        return ["the stream was one source, and is now a mix"], ""

    too_early = [start for start in spec.mix.written if 0 < start < position]
    if too_early:
        difference = f"the stream had one stage, and now has another from position {too_early[0]}"
        return [difference], TO_ADD_A_STAGE.format(position)
    return [], ""
