"""Habits of the user's code that would give one run two scores. Each is undone or warned of."""
