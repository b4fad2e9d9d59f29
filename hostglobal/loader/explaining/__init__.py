"""Who holds what, in words and as a picture, with or without a cluster."""
