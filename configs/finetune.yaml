# yaml-language-server: $schema=schema.json
mesh: {data: -1, model: 1}
partition: batch
batch_size: 16
pad: {values: {tokens: 0, loss_mask: false}, lengths: [32, 64, 128, 256]}
loaders:
  train:
    shuffle: true
    epochs: null
    source:
      kind: jsonl
      paths: ${DATA}/train.jsonl
      tokenize: &tokenize
        tokenizer: openai-community/gpt2
        column: [prompt, answer]
        train_on: answer
        eos: <|endoftext|>
  eval:
    remainder: pad
    source: {kind: jsonl, paths: "${DATA}/eval.jsonl", tokenize: *tokenize}
