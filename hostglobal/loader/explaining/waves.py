"""How each `Rolling` is cut into waves, and what its first wave says of the whole.

Only that wave is built. The figures for an epoch take the other files to give as many examples
for their size, and so are estimates.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hostglobal.base.errors import size_of
from hostglobal.loader.explaining.text import table
from hostglobal.loader.rolling_spec import RollingSpec

_MOST_PARTS = 12  # that the text shows


def facts(spec: RollingSpec) -> list[dict[str, Any]]:
    """Describes each `Rolling` that some stage reads."""
    described = []
    for part, first_wave in spec.open_present_waves(0).items():
        listing = spec.timelines[part].waves.listing
        all_bytes = sum(file.size for file in listing.files)
        first_files = listing.files_of(first_wave.number)
        first_bytes = sum(file.size for file in first_files)

        # Any waves before it have no examples, and count toward the estimate as such.
        bytes_built = sum(
            file.size for wave in range(first_wave.number + 1) for file in listing.files_of(wave)
        )
        examples = first_wave.facts.length
        described.append(
            {
                "part": spec.parts[part].name,
                "files": len(listing.files),
                "bytes": all_bytes,
                "waves": listing.wave_count,
                "first_wave": {
                    "files": len(first_files),
                    "bytes": first_bytes,
                    "examples": examples,
                    "tokens": first_wave.facts.tokens,
                },
                "estimated_examples": round(examples * all_bytes / bytes_built),
            }
        )
    return described


def render(parts: Sequence[Mapping[str, Any]]) -> str:
    """The parts' facts as a table."""
    header = ["rolling", "files", "waves", "the first step waits for", "an epoch has about"]
    rows = []
    for part in parts:
        first = part["first_wave"]
        rows.append(
            [
                part["part"] or "source",
                f"{part['files']:,}, of {size_of(part['bytes'])}",
                f"{part['waves']:,}",
                f"{first['files']:,} files, of {size_of(first['bytes'])}: "
                f"{first['examples']:,} examples",
                f"{part['estimated_examples']:,} examples",
            ]
        )
    return table(header, rows, _MOST_PARTS)
