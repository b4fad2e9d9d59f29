"""Sources that open files, for `hg.Loader`. A path may be local, or a URL."""

from hostglobal.data.formats.arrow.csv import csv as _csv
from hostglobal.data.formats.arrow.ipc import arrow as _arrow
from hostglobal.data.formats.arrow.parquet import parquet as _parquet
from hostglobal.data.formats.arrow.results import results as _results
from hostglobal.data.formats.arrow.text import text as _text
from hostglobal.data.formats.fields.xarray import xarray as _xarray
from hostglobal.data.formats.records.images import images as _images
from hostglobal.data.formats.records.jsonl import jsonl as _jsonl
from hostglobal.data.formats.records.mds import mds as _mds
from hostglobal.data.formats.records.megatron import documents as _documents
from hostglobal.data.formats.records.npy import arrays as _arrays
from hostglobal.data.formats.records.records import records as _records
from hostglobal.data.formats.records.tars import tars as _tars
from hostglobal.data.formats.records.tfds import tfds as _tfds
from hostglobal.data.formats.records.tokens import tokens as _tokens
from hostglobal.data.formats.robots.lerobot import lerobot as _lerobot
from hostglobal.data.sources.of_chats import chats, preferences
from hostglobal.data.sources.of_sources import concat, of, zip
from hostglobal.data.sources.of_text import tokenized
from hostglobal.data.sources.registry import FORMATS, register
from hostglobal.data.sources.source import ImageSource, RobotSource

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
results = register(_results)
xarray = register(_xarray)
lerobot = register(_lerobot, RobotSource)

__all__ = ["chats", "concat", "of", "preferences", "tokenized", "zip"]
__all__ += FORMATS
