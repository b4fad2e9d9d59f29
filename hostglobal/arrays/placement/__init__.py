"""The ways in and out of global arrays, other than lifting and lowering each host's own batch.

    shards.py     an array as pieces that each say where they belong, and back
    partial.py    arrays whose value is the sum of what their devices store
    scatter.py    from the whole value on one host to a global array
    gather.py     from a global array to the whole value, on one host or on all
    reduce.py     sums and extremes of each host's small values
    own_rows.py   each row of a step's results, on exactly one host

The last four communicate. `wire.py` moves bytes between hosts for them, and `blocks.py` turns the
blocks of arrays into those bytes. The words are explained in `hostglobal/arrays/__init__.py`.
"""
