"""Formats whose examples can each be read alone."""
