# @package _global_
defaults:
  - override /data: custom
  - override /model: custom

data:
  train: {_target_: spirals.Spirals, size: 900, noise: 0.03}
model: {_target_: spirals.Net, width: 64}
loss: {_target_: spirals.FocalLoss, gamma: 1.0}
task:
  metrics:
    worst_recall: {_target_: spirals.worst_recall}
optimizer:
  lr: 0.02
scheduler:
  lr: null
  rate: {target: optimizer.lr, type: spirals.inverse_root, unit: epoch, start: "${optimizer.lr}"}
  focus: {target: loss.gamma, type: linear, unit: step, initial_value: 1.0, max_value: 2.0}
callbacks:
  - _target_: spirals.Travel
train:
  epochs: 12
