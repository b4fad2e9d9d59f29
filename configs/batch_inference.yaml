# yaml-language-server: $schema=schema.json
mesh: {data: -1}
partition: full
batch_size: 128
remainder: pad
