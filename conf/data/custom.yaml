# Your own map-style or stateful iterable datasets.
kind: custom
train:
  _target_: ???
val: null # {_target_: ...}, or several by name; null: split from a map-style train
test: null
collate: null # {_target_: ...}: a function from a list of examples to a batch
target: null # the target's key in examples that are dicts, or a list of several; null: target, label or labels
target_type: null # number, category, multilabel or raw
classes: null # the number of classes, or their names; null: the dataset's `classes`, or a scan of its labels
# To cross-validate, add folds and fold to split.
split: {val: 0.15, test: 0.15, seed: 0, stratify: true}
