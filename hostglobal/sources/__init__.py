"""Sources that open files, for `hg.Loader`."""

from hostglobal.sources.formats.npy import arrays
from hostglobal.sources.formats.tfds import tfds
from hostglobal.sources.formats.tokens import tokens

__all__ = ["arrays", "tfds", "tokens"]
