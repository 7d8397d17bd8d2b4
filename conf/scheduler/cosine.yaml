# The learning rate warms up, then follows a cosine decay.
lr:
  target: optimizer.lr
  type: cosine
  unit: step
  event: before_step
  initial_value: ${optimizer.lr}
  warmup: 40
  length: null  # includes the warm-up; null is the whole run
  final_value: 0.0
