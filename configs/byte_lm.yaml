# yaml-language-server: $schema=schema.json
# The sequence axis comes first, so it spans the hosts: each stores a part of every row it reads.
mesh: {seq: 2, data: -1}
partition:
  "*": batch
  byte_weights: replicated
holds: examples
batch_size: 16
