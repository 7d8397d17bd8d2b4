# @package _global_
defaults:
  - override /model: custom
  - override /task: custom
  - override /optimizer: adam

model: {_target_: gan.Pair, latent: 16, width: 128}
task: {_target_: gan.Adversarial, critic_lr: 0.002}
optimizer: {lr: 0.001, betas: [0.5, 0.999]}
train:
  epochs: 40
  monitor: null # No loss of a GAN says which weights are best, so the last ones count.
