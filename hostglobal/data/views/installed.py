"""Whether a module that is installed belongs to a library, or to the user's own project.

A project that is installed into a container's image lies beside the libraries. What tells it from
them is how it got there: an installer notes a folder or a repository that it installed from.
"""

import functools
import site
import sys
import sysconfig
from pathlib import Path


def is_standard(file: str | None, module: str | None) -> bool:
    """Whether it is part of Python, or of this library."""
    if package_of(module) in (*sys.stdlib_module_names, "hostglobal"):
        return True
    return site_folder_of(file) is None and str(file).startswith(sysconfig.get_path("stdlib"))


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def site_folder_of(file: str | None) -> str | None:
    """The folder of installed packages that a file lies in, if it does."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return next((folder for folder in folders if str(file).startswith(folder)), None)


@functools.cache
def is_from_an_index(folder: str, package: str) -> bool:
    """Whether a package came from PyPI or the like, and not from a path, a URL or a plain copy."""
    # The distribution usually has the package's name, so that one is tried first.
    distributions = sorted(Path(folder).glob("*-info"))
    prefix = f"{package.lower()}-"
    named_alike = [path for path in distributions if path.name.lower().startswith(prefix)]
    owner = next(iter(named_alike), None)
    if owner is None:
        owner = next((path for path in distributions if _has_package(path, package)), None)
    if owner is None:
        return False
    # conda's packages keep the path that they were built from.
    return not (owner / "direct_url.json").exists() or "conda" in _read(owner / "INSTALLER")


def _has_package(distribution: Path, package: str) -> bool:
    files = "\n" + _read(distribution / "RECORD")
    if f"\n{package}/" in files or f"\n{package}." in files:
        return True
    return package in _read(distribution / "top_level.txt").split()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
