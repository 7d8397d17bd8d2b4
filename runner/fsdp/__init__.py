"""`run.parallel=fsdp`: each rank holds some rows of every parameter, by torch's `fully_shard`."""
