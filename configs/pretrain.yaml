# yaml-language-server: $schema=schema.json
mesh: {data: -1, model: 1}
partition: batch
batch_size: 16
source: &mix
  kind: mix
  sources:
    docs: &docs {kind: parquet, paths: "${DATA}/docs/*.parquet"}
    code:  # the large part, which is tokenized a few files at a time while the model trains
      kind: jsonl
      paths: "${DATA}/code/*.jsonl"
      rolling: {files: 2}
  then:  # for each part
    - tokenize:
        tokenizer: openai-community/gpt2
        bos: <|endoftext|>
        eos: <|endoftext|>
        special: text
        bad: drop
    - filter: [[len(tokens), ">=", 16]]
    - split: {sizes: {train: 0.98, eval: 0.02}, by: id}  # each loader takes the side of its name
    - pack: {seq_len: 64}
  weights: {0: {docs: 0.7, code: 0.3}}  # to change the mix, add a stage at a position to come
  unit: tokens
  max_epochs: {docs: 4}
  label: part
loaders:
  train: {shuffle: true, microbatches: 2}
  eval:
    source:
      <<: *mix
      weights: null
      sources:  # of the large part, only the held-out documents of two files
        docs: *docs
        code: {kind: jsonl, paths: "${DATA}/code/{0..1}.jsonl"}
    epochs: 1
    remainder: pad
