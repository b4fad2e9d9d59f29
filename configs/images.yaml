# yaml-language-server: $schema=schema.json
mesh: {data: -1}
batch_size: 64
shuffle: true  # for tars in a bucket, {lanes: 256, size: 64} takes far fewer requests
epochs: 10
remainder: drop
