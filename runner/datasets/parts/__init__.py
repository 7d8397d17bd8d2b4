"""A table in parts: a folder or a glob of files, read as the one file that they would make."""
