"""Who has state, and storing it safely."""
