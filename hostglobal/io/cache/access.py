"""Who may read an entry: nobody who could not read each local file that it was made from.

An entry may hold a file's very text, as tokens. So in a folder that several users share, it gets a
mode and a group that are no more open than those of its files, and of the folders above them.
"""

import contextlib
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from hostglobal.base.settings import is_url
from hostglobal.io.cache.keys import stamps_in


class Access(NamedTuple):
    mode: int  # the most that a file may allow; the umask still applies
    group: int | None = None  # the one that it must belong to, if only a group may read it


PRIVATE = Access(0o600)
_OPEN = Access(0o666)


def access_for(key: Any, cache: Path) -> Access:
    """The access for an entry in the folder `cache`, from the files whose stamps are in its key."""
    locations = {stamp.location for stamp in stamps_in(key)}
    files = {Path(os.path.realpath(location)) for location in locations if not is_url(location)}

    # A closed folder hides the files in it. One that holds the cache too hides the entry as well.
    real_cache = Path(os.path.realpath(cache))
    folders = {folder for file in files for folder in file.parents}
    folders -= {real_cache, *real_cache.parents}

    # A reader must pass every gate. One that lets only its group in narrows who may read.
    gates = [(file, stat.S_IROTH, stat.S_IRGRP) for file in files]
    gates += [(folder, stat.S_IXOTH, stat.S_IXGRP) for folder in folders]
    groups = set()
    for path, lets_others_in, lets_group_in in gates:
        try:
            status = path.stat()
        except OSError:
            return PRIVATE
        if status.st_mode & lets_others_in:
            continue
        if not status.st_mode & lets_group_in:
            return PRIVATE
        groups.add(status.st_gid)

    if len(groups) > 1:  # only a member of all of them could read every file
        return PRIVATE
    return Access(0o660, groups.pop()) if groups else _OPEN


def create(path: str, flags: int, access: Access) -> int:
    """Opens a new file as `os.open` does, with no more than this access."""
    descriptor = os.open(path, flags, access.mode)
    if access.group is not None and os.fstat(descriptor).st_gid != access.group:
        try:
            os.fchown(descriptor, -1, access.group)
        except OSError:  # we are not in that group
            with contextlib.suppress(OSError):  # not every mount has modes
                os.fchmod(descriptor, PRIVATE.mode)
    return descriptor
