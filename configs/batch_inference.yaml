# yaml-language-server: $schema=schema.json
mesh: {data: -1}
partition:
  image: full
  rows: replicated
batch_size: 128
