"""The examples that datasets give, whatever they come from. None of this needs JAX.

containers.py   the three forms in which examples are handed over
combining.py    one dataset's examples from those of others, with their work still deferred
copying.py      the copy that makes an example the caller's own
stacking.py     from examples to arrays
json_types.py   JSON's integers that must stack as floats
columns.py      the values that examples have under one name, to filter and split by
digests.py      digests of examples, which tell sources apart
"""
