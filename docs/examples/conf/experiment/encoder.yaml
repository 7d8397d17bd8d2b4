# @package _global_
defaults:
  - override /data: table
  - override /model: custom
  - override /sampler: bucket # Texts of similar length share a batch, so that little is padded.
  - override /scheduler: cosine

data:
  path: tickets.csv # made-up rows
  target: category
  fields:
    - {column: text, type: raw}
model: {_target_: encoder.Classifier, pretrained: sentence-transformers/all-MiniLM-L6-v2}
optimizer:
  lr: 1.0e-4
  groups:
    - {name: head, match: "*.classifier.*", lr: 1.0e-3} # The head starts from nothing.
scheduler:
  lr: {warmup: 5}
train:
  epochs: 5
  batch_size: 8
  clip_norm: 1.0
  monitor: val/accuracy
