"""Options for a step's speed and memory: CUDA graphs, torch.compile, activation checkpointing and the profiler."""
