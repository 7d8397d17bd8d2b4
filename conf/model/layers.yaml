# Your own list of layers, from an experiment file or the command line.
layers: ???
