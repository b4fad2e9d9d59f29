# yaml-language-server: $schema=schema.json
mesh: {data: -1}
partition: batch
batch_size: {budget: 4096, by: frames, multiple: 8}
pad: {values: {features: 0, is_speech: false}, lengths: [32, 56, 88, 152, 256]}
loaders:
  train: {shuffle: true, epochs: null}
  eval: {remainder: pad}
