"""`run.checkpoint.frozen=once`: storing each tensor that does not train once, and not in every checkpoint."""
