# The learning rate stays as it is.
lr:
  target: optimizer.lr
  type: constant
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
