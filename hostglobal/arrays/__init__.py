"""One batch: from host arrays to global arrays, and back. Nothing here communicates."""
