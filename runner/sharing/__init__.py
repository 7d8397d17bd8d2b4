"""Training once the steps that several runs have in common."""
