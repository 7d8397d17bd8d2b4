"""The `init` keys: starting from the weights or the state of another run, and freezing parameters."""
