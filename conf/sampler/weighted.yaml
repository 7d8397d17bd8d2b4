# Each row is drawn in proportion to its weight.
kind: weighted
column: null # the column of weights
function: null # or the dotted name of a function from an example to its weight
