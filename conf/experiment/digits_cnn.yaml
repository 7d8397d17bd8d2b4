# @package _global_
# An experiment is one overlay on the defaults. Copy this file into ./conf/experiment/ to start your own.
defaults:
  - override /model: cnn
  - override /scheduler: cosine

data:
  augment:
    crop: 1

train:
  epochs: 20
  ema: 0.98
