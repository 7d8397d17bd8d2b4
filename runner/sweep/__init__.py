"""Many runs: failure isolation, search and the leaderboard."""
