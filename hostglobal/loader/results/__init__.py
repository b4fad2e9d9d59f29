"""Writes the results of a loader's rows, each exactly once."""
