"""Undoing, or warning of, some habits of the user's code that would give one run two scores."""
