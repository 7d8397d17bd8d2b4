# @package _global_
# Can the model learn at all? Every step trains on the first batch, and validation scores that batch.
train:
  debug: {steps: 200, overfit: true}
run:
  resume: fork
  log_every: 10
