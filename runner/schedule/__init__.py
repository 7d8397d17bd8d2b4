"""Hyperparameter schedules: a curve gives a value for each step or epoch, and sets a target such as `optimizer.lr`."""
