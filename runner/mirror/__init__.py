"""Keeping runs in an object store, and reading them from there."""
