"""Sources that open files, for `hg.Loader`."""

from hostglobal.sources.array_files import arrays
from hostglobal.sources.prepared_tfds import tfds
from hostglobal.sources.token_files import tokens

__all__ = ["arrays", "tfds", "tokens"]
