"""Views: datasets that shape another's examples, and copy none.

Each operation on one dataset is a `Step`. Every module here is imported when sources are first
used, so a new step needs no mention elsewhere. CONTRIBUTING.md shows how to add one.

Most steps build on one of two modules:

    grouping.py   sorts examples into groups, in one pass that the cache keeps
    changing.py   passes each example through a function

The operations, each with the modules that help it:

    select.py     slices and `select`
    filter.py     conditions.py, condition_values.py and value_files.py
    split.py      `split` and `groups`
    unique.py     the first example of each value
    map.py        versioned.py, function_keys.py and installed.py, which give a user's function its
                  key, for a filter too
    windows.py    runs.py and the others that it lists
    concat.py     several datasets, end to end
    zip.py        side by side; alignment.py checks that their rows line up

lineage.py follows views down to their records. buckets.py serves a `Budget`, and some_files.py
serves `prepare`.
"""
