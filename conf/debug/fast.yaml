# @package _global_
# Does everything run? A few steps, and a few batches of validation and of the test.
train:
  debug: {steps: 3, eval_batches: 2, overfit: false}
run:
  resume: fork
