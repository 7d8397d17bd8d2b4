# The learning rate is multiplied by gamma after every epoch.
lr:
  target: optimizer.lr
  type: exponential
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
  gamma: 0.95
