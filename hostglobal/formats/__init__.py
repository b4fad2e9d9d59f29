"""One file for each format. A format knows its bytes, and leaves the rest to `storage`."""
