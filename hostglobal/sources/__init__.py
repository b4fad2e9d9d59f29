"""Sources that open files, for `hg.Loader`. A path may be local, or a URL."""

from hostglobal.sources.formats.images import images
from hostglobal.sources.formats.jsonl import jsonl
from hostglobal.sources.formats.megatron import documents
from hostglobal.sources.formats.npy import arrays
from hostglobal.sources.formats.parquet import parquet
from hostglobal.sources.formats.records import records
from hostglobal.sources.formats.tars import tars
from hostglobal.sources.formats.tfds import tfds
from hostglobal.sources.formats.tokens import tokens
from hostglobal.text.tokenized import tokenized

__all__ = [
    "arrays",
    "documents",
    "images",
    "jsonl",
    "parquet",
    "records",
    "tars",
    "tfds",
    "tokenized",
    "tokens",
]
