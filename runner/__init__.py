"""A Hydra-configured PyTorch experiment runner."""
