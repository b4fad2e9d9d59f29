# yaml-language-server: $schema=schema.json
mesh: {data: -1, model: 1}
partition: batch
batch_size: 16
shuffle: true
source:
  kind: mix
  sources:
    docs: {kind: parquet, paths: "${DATA}/docs/*.parquet"}
    code: {kind: jsonl, paths: "${DATA}/code/*.jsonl"}
  weights: {0: {docs: 0.7, code: 0.3}}  # to change the mix, add a stage at a position to come
  tokenize: {tokenizer: openai-community/gpt2, bos: <|endoftext|>, eos: <|endoftext|>}
  pack: {seq_len: 64}
