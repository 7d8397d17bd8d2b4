# Rows of similar length share a batch, so that little is padded.
kind: bucket
column: null # a sequence, or its length; null: an example's longest sequence
function: null # or the dotted name of a function from an example to its length
max_tokens: null # fills each batch up to this many tokens, padding included, in place of train.batch_size
