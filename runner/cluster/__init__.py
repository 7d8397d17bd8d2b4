"""Turning the tasks that Slurm or submitit has started into the ranks of one run."""
