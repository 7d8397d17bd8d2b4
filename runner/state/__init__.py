"""Saving and restoring training state: the state manager, checkpoints, weights files and random number generators."""
