"""From the paths and patterns that a user gave to files, each of them once.

The less a user spells out, the more is checked. A folder must hold one whole split and no copies.
A glob that is given alone must match one split. A list of files or of globs is taken as it is.

`finding` has the functions that formats call. It sends each path to `on_disk` or to `at_urls`, and
those two share the syntax in `patterns` and the checks in `folder_contents` and `split_names`.

A listing of the hub is kept in the cache, so that every host sees the same commit. That is why this
package is a layer above `io.cache`, while the rest of `io.storage` is below it.
"""

from hostglobal.io.storage.listing.finding import (
    COMPRESSED,
    below,
    each_of,
    find,
    folders_in,
    is_folder,
    one,
)
from hostglobal.io.storage.listing.on_disk import local_matches
from hostglobal.io.storage.listing.patterns import shown

__all__ = [
    "COMPRESSED",
    "below",
    "each_of",
    "find",
    "folders_in",
    "is_folder",
    "local_matches",
    "one",
    "shown",
]
