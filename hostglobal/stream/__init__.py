"""Streams of global batches, on which hosts agree step by step."""
