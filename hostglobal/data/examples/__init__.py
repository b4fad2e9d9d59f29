"""The reader protocol, and the examples that readers give: containers, copies and digests."""
