# Your own class or function, which gives an epoch's row numbers, or lists of them.
_target_: ???
