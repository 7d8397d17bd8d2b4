# As shuffle, in memory that does not grow with the number of rows.
kind: large
