"""Formats that pyarrow decodes, a block of rows at a time.

by_block.py has the dataset that they share, and by_piece.py what the formats of text add to that.
The formats are parquet.py, ipc.py, csv.py and text.py. values.py makes examples of their rows.
"""
