"""Formats whose examples can each be read alone.

by_record.py has the dataset that most of them share, which keeps an index of each file's records
in the cache. These build on it:

    jsonl.py      JSON. json_records.py finds its records, json_numbers.py gives its numbers their
                  types, json_tables.py refuses a table that would be one record, and json_tape.py
                  keeps the parsed records for the passes after the index
    tars.py       WebDataset's tars
    mds.py        Mosaic's shards
    megatron.py   Megatron's documents
    records.py    bare TFRecord (tfrecord.py) and ArrayRecord (arrayrecord.py) files
    tfds.py       those two with TFDS's metadata, decoded by tfds_features.py

These need no index: tokens.py, with token_inspection.py; npy.py; and images.py.
"""
