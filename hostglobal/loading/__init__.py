"""The loader: an order of examples that depends on the source and the seed alone."""
