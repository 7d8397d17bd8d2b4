"""Arguments, Hydra and its plugins, exit status."""
