"""One file a format. Most build on `by_record` or on `by_block`."""
