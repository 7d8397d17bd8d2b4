"""The built-in kinds of data: from the user's files to fitted and encoded splits."""
