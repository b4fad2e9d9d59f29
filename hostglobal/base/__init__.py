"""Errors, settings, digests, permutations and other small pieces that every layer uses.

Every module here imports without JAX, so that a process that only prepares data never loads it.
"""
