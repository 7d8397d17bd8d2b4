"""The dataloader: the order of rows, workers, batches, devices, and the schema that says what a batch holds."""
