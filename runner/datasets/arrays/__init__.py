"""Data that is one array of inputs and one of targets."""
