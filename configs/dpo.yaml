# yaml-language-server: $schema=schema.json
mesh: {data: -1}
partition: batch
batch_size: 16
source:
  kind: jsonl
  paths: ${DATA}/pairs.jsonl
  then:
    - preferences: {tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct}
    - filter: [[len(chosen.tokens), "<=", 128], [len(rejected.tokens), "<=", 128]]
    - split: {sizes: {train: 0.8, eval: 0.2}, by: id}
pad:
  values: {chosen: &side {tokens: 0, loss_mask: false}, rejected: *side}
  lengths: [64, 128]
loaders:
  train: {shuffle: true, epochs: null}
  eval: {remainder: pad}
