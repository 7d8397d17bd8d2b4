# The learning rate is multiplied by factor when validation stops improving.
lr:
  target: optimizer.lr
  type: plateau
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
  factor: 0.5
  patience: 3  # how many validations without improvement are tolerated
  threshold: 1.0e-4  # an improvement must beat the best score by more than this fraction of it
  cooldown: 0
  min_value: 0.0
  metric: null  # null is train.monitor
  mode: null  # min or max; null follows train.monitor_mode
