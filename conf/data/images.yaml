# A folder with one folder of images for each class, or with train/, val/ and test/ folders of those.
kind: images
path: ???
val_path: null
test_path: null
size: null # a side, or [height, width]; null: the median size, shrunk to at most 64
# To cross-validate, add folds and fold to split.
split: {val: 0.15, test: 0.15, seed: 0, stratify: true}
augment: {crop: 0, flip: false} # shift by up to `crop` pixels; mirror half of the images
