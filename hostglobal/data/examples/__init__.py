"""The dataset protocol, and the examples that datasets give: containers, copies and digests."""
