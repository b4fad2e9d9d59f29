"""Formats that pyarrow decodes, a block of rows at a time."""
