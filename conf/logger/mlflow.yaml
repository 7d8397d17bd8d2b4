# The server is the one in MLFLOW_TRACKING_URI.
mlflow:
  _logger_: true
  experiment: null  # null heeds MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID, or else is runner
