"""Threads and worker processes that share the work on examples, and their messages."""
