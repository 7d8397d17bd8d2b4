"""MLflow, W&B and users' own loggers. They are sent what a run has committed, from the files in its directory."""
