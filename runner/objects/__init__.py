"""Modules and datasets that are passed to `runner.run`, in place of the config's `_target_` nodes."""
