"""The run directory: identity, lock, history, TensorBoard and provenance. Nothing here imports torch."""
