# yaml-language-server: $schema=schema.json
# The mesh of all hosts, over which the weights are handed from one group to the other.
mesh: {data: -1}
batch_size: 48
