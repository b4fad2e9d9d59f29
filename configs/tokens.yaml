# yaml-language-server: $schema=schema.json
# A language model's input, to try `hostglobal explain` and `hostglobal run` on.
mesh: {data: -1, seq: 2}
partition: batch
source: {kind: tokens, paths: ../data/tokens/*.bin, dtype: uint16, seq_len: 2048}
batch_size: 64
shuffle: true
epochs: null
