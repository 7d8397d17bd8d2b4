# docs/configuration.md explains each key. Every key but `name`, `tags`, `notes` and `run` is part of a run's id, so
# changing a default here would change users' run ids. Add an option instead; list a new key in ADDED_KEYS
# (runner/rundir/identity.py).
defaults:
  - _self_
  - data: digits
  - model: mlp
  - task: supervised
  - optimizer: adamw
  - scheduler: constant
  - project_defaults
  - experiment: null

name: null
tags: []
notes: null
seed: 0
loss: null
callbacks: null  # a list or a mapping; null, so that either can be merged into it

train:
  epochs: 30
  max_steps: null
  batch_size: 32
  accumulate: 1
  clip_norm: null
  precision: fp32
  ema: null
  eval_every: null
  limit_val_batches: null
  monitor: val/loss
  monitor_mode: auto
  patience: null

init:
  source: null
  step: null
  weights: best
  parts: [model]
  strict: true
  freeze: []

run:
  root: outputs
  mirror: null
  lease: 60
  trust_code: false
  device: auto
  threads: auto
  workers: auto
  placement: auto
  eval_batch_size: auto
  deterministic: true
  parallel: auto
  blocks: auto
  activation_checkpointing: false
  graph: auto
  compile: false
  channels_last: auto
  profile: false
  resume: auto
  share: auto
  pause_at: null
  max_time: null
  log_every: 100
  checkpoint:
    every_steps: null
    every_seconds: auto
    keep: 2
    keep_every: null
    keep_best: null
    frozen: always
