"""What is derived from files: entries that outlast a run, and decoded blocks in memory.

A step that wants something cached for each file states a `Recipe` (entries.py) and calls `build`
(builder.py). That finds the entries through a manifest (manifests.py), makes those that are
missing, and writes them through drafts.py to the `Store` (store.py). Large parts of an entry are
read by range, and checked by index.py or checksums.py. inventory.py lists and removes it all.

blocks.py stands apart: it keeps decoded blocks in memory, and writes nothing.
"""
