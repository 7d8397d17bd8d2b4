# 1,797 handwritten digits of 8 x 8 pixels, which come with the package.
kind: digits
# To cross-validate, add folds and fold to split.
split: {val: 0.15, test: 0.15, seed: 0, stratify: true}
augment: {crop: 0, flip: false} # shift by up to `crop` pixels; mirror half of the images
