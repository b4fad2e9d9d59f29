"""Errors, settings, digests, permutations and other small pieces that every layer uses."""
