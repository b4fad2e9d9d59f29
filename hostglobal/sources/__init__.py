"""Sources that open files, for `hg.Loader`. A path may be local, or a URL."""

from hostglobal.formats.arrow_files import arrow as _arrow
from hostglobal.formats.csv import csv as _csv
from hostglobal.formats.images import images as _images
from hostglobal.formats.jsonl import jsonl as _jsonl
from hostglobal.formats.mds import mds as _mds
from hostglobal.formats.megatron import documents as _documents
from hostglobal.formats.npy import arrays as _arrays
from hostglobal.formats.parquet import parquet as _parquet
from hostglobal.formats.records import records as _records
from hostglobal.formats.tars import tars as _tars
from hostglobal.formats.text import text as _text
from hostglobal.formats.tfds import tfds as _tfds
from hostglobal.formats.tokens import tokens as _tokens
from hostglobal.sources.of_chats import chats, preferences
from hostglobal.sources.of_sources import concat, of, zip
from hostglobal.sources.of_text import tokenized
from hostglobal.sources.registry import FORMATS, register
from hostglobal.sources.source import ImageSource

arrays = register(_arrays)
tokens = register(_tokens)
tfds = register(_tfds)
parquet = register(_parquet)
jsonl = register(_jsonl)
csv = register(_csv)
text = register(_text)
arrow = register(_arrow)
mds = register(_mds)
records = register(_records)
tars = register(_tars)
images = register(_images, ImageSource)
documents = register(_documents)

__all__ = ["chats", "concat", "of", "preferences", "tokenized", "zip"]
__all__ += FORMATS
