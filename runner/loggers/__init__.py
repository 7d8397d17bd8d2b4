"""Where a run's metrics and figures go: metrics.jsonl, TensorBoard and the console."""
