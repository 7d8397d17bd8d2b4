"""Curves, and setting a target from one."""
