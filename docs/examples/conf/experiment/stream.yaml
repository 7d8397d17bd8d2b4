# @package _global_
defaults:
  - override /data: custom

data:
  train: {_target_: stream.Sums, seed: 0}
  val: {_target_: stream.Sums, seed: 1, length: 100}
  test: {_target_: stream.Sums, seed: 2, length: 100}
train:
  max_steps: 300
  eval_every: 50
