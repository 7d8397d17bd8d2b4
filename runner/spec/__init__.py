"""Specs describe networks, initializers, losses and optimizers as plain data, from which torch objects are built."""
