# The learning rate is multiplied by gamma at each milestone.
lr:
  target: optimizer.lr
  type: multistep
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
  gamma: 0.3
  milestones: [15, 25]
