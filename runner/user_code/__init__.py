"""The user's own code: finding it, hashing it, and importing exactly the version that was hashed.

Start with snapshot.py, which reads the code, and import_hook.py, which imports from that snapshot. A file's *label* is
its path from the folder on `sys.path`. A *late* file is one that only running the code imports, say with `importlib`.
"""
