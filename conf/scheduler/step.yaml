# The learning rate is multiplied by gamma every step_size epochs.
lr:
  target: optimizer.lr
  type: step
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
  gamma: 0.5
  step_size: 10
