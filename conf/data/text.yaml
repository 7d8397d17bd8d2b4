# A plain text file, for predicting each next character.
kind: text
path: ???
context: 64 # the characters that the model sees at once
encoding: null
# To cross-validate, add folds and fold to split.
split: {val: 0.05, test: 0.05, seed: 0} # taken from the file's end, so the seed has no effect
