# The learning rate warms up, stays constant, and decays at the end of the run.
lr:
  target: optimizer.lr
  type: wsd
  unit: step
  event: before_step
  initial_value: ${optimizer.lr}
  warmup: 40
  decay: 0.2  # a share of the length if below 1, or else a number of steps
  shape: linear  # of the decay: linear, cosine or sqrt
  length: null  # includes the warm-up and the decay; null is the whole run
  final_value: 0.0
