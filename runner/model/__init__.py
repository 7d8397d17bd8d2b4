"""A fitted schema, a network and the decoding of its output: what is trained, exported and predicts."""
