# yaml-language-server: $schema=schema.json
mesh: {data: -1, model: 1}
partition: {"*": batch, id: host}
batch_size: 8
loaders:
  train:
    shuffle: true
    epochs: null
    source:
      kind: jsonl
      paths: ${DATA}/chats.jsonl
      then:
        - &chat {chat: {tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct, keep: [id]}}
        - &fitting {filter: [[len(tokens), "<=", 512]]}
        - &split {split: {sizes: {train: 0.8, eval: 0.2}, by: id}}
        - pack: {seq_len: 512, method: fit, keep: [id]}
  eval:  # a row for each conversation, so that each gets a score
    remainder: pad
    source:
      kind: jsonl
      paths: ${DATA}/chats.jsonl
      then: [*chat, *fitting, *split, {pack: {seq_len: 512, method: fit, max_segments: 1, keep: [id]}}]
