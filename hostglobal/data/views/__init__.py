"""Views: datasets that shape another's examples, and copy none.

Each operation is a `Step` in a module of its own. Every module here is imported when sources are
first used, so a new one needs no mention elsewhere.
"""
