# The learning rate falls in a straight line.
lr:
  target: optimizer.lr
  type: linear
  unit: step
  event: before_step
  initial_value: ${optimizer.lr}
  step_constant: 0  # held until here
  step_max_value: null  # where the line ends; null is the end of the run
  max_value: 0.0  # the value at the end of the line
