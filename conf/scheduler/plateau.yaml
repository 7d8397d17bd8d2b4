# The learning rate is multiplied by factor when validation stops improving.
lr:
  target: optimizer.lr
  type: plateau
  unit: epoch
  event: before_step
  initial_value: ${optimizer.lr}
  factor: 0.5
  patience: 3  # validations without progress that are let pass
  threshold: 1.0e-4  # progress is a gain of more than this share of the best score
  cooldown: 0
  min_value: 0.0
  metric: null  # null is train.monitor
  mode: null  # min or max; null follows train.monitor_mode
