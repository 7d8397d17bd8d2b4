"""Files as people save them, read into clean and typed Arrow tables or plain text."""
