"""Building a model for a dataset's schema, the supervised task that trains it, and prediction and export."""
