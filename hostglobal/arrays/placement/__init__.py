"""Other placements: shards, partial sums, and data that starts or ends on one host."""
