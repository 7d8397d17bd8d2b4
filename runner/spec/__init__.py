"""Layers, initializers, losses and optimizers as data."""
