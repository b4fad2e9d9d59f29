"""Examples by index: the dataset core, and the formats, views and text that build on it.

The core is the modules of this folder. Read them in this order:

    dataset.py        `Dataset` and `Shard`, the protocol that all the rest shares
    root.py           `Root`: a dataset that reads files or memory
    view.py           `View`: a dataset that is made from others, by an `IndexMap` (index_map.py)
    selection.py      the views that choose examples, and change none
    step.py           `Step`: one operation, as Python, YAML and `prepare` all know it
    keys.py           the names under which the cache keeps what is made from a shard
    identity.py       the digests that hosts compare, and that states record
    schema.py         the rule by which files that differ get one type for each column

checks.py, trial.py and stored_tokens.py serve the views and text. targets.py counts the tokens that
have a loss, and within_waves.py has the rules that steps follow inside a `Rolling`. The folders,
from the bottom up:

    examples/, media/   the examples themselves: copying, stacking, and decoding images
    formats/            a `Root` for each format of file
    views/              filter, split, map and the other steps
    text/               tokenizing and packing
    sources/            `Source`, and the functions that users call
"""
