"""Sources that open files, for `hg.Loader`. A path may be local, or a URL."""

from hostglobal.formats.images import images
from hostglobal.formats.jsonl import jsonl
from hostglobal.formats.megatron import documents
from hostglobal.formats.npy import arrays
from hostglobal.formats.parquet import parquet
from hostglobal.formats.records import records
from hostglobal.formats.tars import tars
from hostglobal.formats.tfds import tfds
from hostglobal.formats.tokens import tokens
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
