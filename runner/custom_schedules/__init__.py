"""Schedules other than a curve on the optimizer: torch's schedulers, and attributes or setters as targets."""
