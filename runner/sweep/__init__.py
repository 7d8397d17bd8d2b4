"""Sweeps: grids, hyperparameter search, parallel workers and the leaderboard."""
