# Any optimizer class. Hydra merges mappings, so another option's arguments would reach a class that may not take them.
_target_: ???
lr: ???
groups: []
