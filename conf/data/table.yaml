# A CSV, TSV, JSON Lines, Parquet or xlsx file, or a folder or glob of parts, and the column to predict.
kind: table
path: ???
target: ??? # a column's name or its position (-1 is the last), or a list of several
val_path: null # a file, or several by name: {news: a.csv, tweets: b.csv}
test_path: null
ignore: []
fields: [] # [{column: zip, type: category}]; what is not listed is inferred
relabel: [] # [{old: "yes.", new: "yes"}]
input_type: null # number: every column is exactly one scaled number
target_type: null # number, category or multilabel
size: null # of the images in an image column: a side, or [height, width]
split: # to cross-validate, add folds and fold
  val: 0.15
  test: 0.15
  seed: 0
  stratify: true
  time: null # a column: the latest rows are held out
  group: null # a column: rows that share a value stay together
read: # a key that is null is detected from the file
  format: null
  encoding: null
  delimiter: null
  quote: null
  decimal: null
  thousands: null
  skip_rows: null
  header: null
  missing: null
  sheet: null
  date_order: null
