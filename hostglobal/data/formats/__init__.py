"""The formats of files, each in a module that has its opener. CONTRIBUTING.md says how to add one.

Those in records/ can read any example alone, and most build on records/by_record.py. Those in
arrow/ decode a block of rows at a time, and build on arrow/by_block.py.
"""
