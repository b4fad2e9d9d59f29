"""The loader: global batches that depend on the source and the seed alone."""
