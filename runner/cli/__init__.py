"""The command line: argument parsing, everything that calls Hydra, and the exit status."""
