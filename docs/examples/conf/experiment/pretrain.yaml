# @package _global_
defaults:
  - override /data: custom
  - override /model: custom
  - override /task: custom
  - override /sampler: large # It shuffles any number of windows in constant memory.

data:
  train: {_target_: pretrain.shards, path: shards, context: "${model.context}"}
  split: {val: 0.02, test: 0.02}
model: {_target_: pretrain.GPT, vocab_size: 256, context: 64, width: 64, depth: 2, heads: 4}
task: {_target_: pretrain.next_token}
optimizer: # AdamW has the embeddings, the head, the biases and the norms.
  lr: 0.01
  groups:
    - {name: matrices, match: "blocks.*", ndim: 2, _target_: torch.optim.Muon, lr: 0.02}
train:
  max_steps: 600
  eval_every: 100
  clip_norm: 1.0
run:
  checkpoint:
    keep_every: 200 # A cool-down can branch from these steps without a replay.
