# An .npz file of inputs and targets, or an .npy file of each.
kind: arrays
path: ???
input: null # names within an .npz file; null: x and y, or the like
target: null # or a list of several
target_path: null
val_path: null
val_target_path: null
test_path: null
test_target_path: null
input_type: null # vector, image or raw
target_type: null # number, category, multilabel or raw
# To cross-validate, add folds and fold to split.
split: {val: 0.15, test: 0.15, seed: 0, stratify: true}
augment: {crop: 0, flip: false} # shift by up to `crop` pixels; mirror half of the images
