"""A run's state at any step, for `init.step` and `--step`: a step that has no checkpoint is trained again."""
