# yaml-language-server: $schema=schema.json
mesh: {data: -1, model: 1}
partition: batch
batch_size: 32
shuffle: true
seed: 7
epochs: null
