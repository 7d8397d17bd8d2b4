# Every row once in each epoch, in a random order. This is the default.
kind: shuffle
