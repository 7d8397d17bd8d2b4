"""A typed config in, a wired and restored Runner out."""
