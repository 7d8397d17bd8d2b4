# The learning rate decays linearly.
lr:
  target: optimizer.lr
  type: linear
  unit: step
  event: before_step
  initial_value: ${optimizer.lr}
  step_constant: 0  # constant until this step
  step_max_value: null  # the step at which the decay ends; null is the end of the run
  max_value: 0.0  # the final value, which may be below the initial one
