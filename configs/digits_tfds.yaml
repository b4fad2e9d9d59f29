# yaml-language-server: $schema=schema.json
# The model axis comes first, so it spans the hosts, and hosts are replicas of each other's rows.
mesh: {model: 2, data: -1}
partition: batch
source: {kind: tfds, name: digits, data_dir: ../data, split: "train[:80%]"}
batch_size: 64
shuffle: true
epochs: 15
remainder: drop
