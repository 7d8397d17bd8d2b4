# @package _global_
defaults:
  - override /data: custom
  - override /model: custom
  - override /task: custom

tokenizer:
  _target_: transformers.AutoTokenizer.from_pretrained
  _args_: ["${model.pretrained}"]
  pad_token: <|endoftext|> # GPT-2 has none of its own.
data:
  train: {_target_: lora.tickets, path: tickets.csv, tokenizer: "${tokenizer}"}
  collate: {_target_: transformers.DataCollatorForLanguageModeling, tokenizer: "${tokenizer}", mlm: false}
model: {_target_: lora.adapted, pretrained: distilbert/distilgpt2, rank: 8}
task: {_target_: lora.next_token}
train:
  epochs: 4
  batch_size: 8
run:
  checkpoint:
    frozen: once # The base model is stored once, and each checkpoint holds only the adapter.
