"""The user's code that is alive in this process already, as in a script or a notebook, and so may differ from its file.

A command imports the user's code only after it has been read, so nothing here affects its first run.
main_definitions.py hashes what `__main__` defines, apart from what volatile.py finds to differ at each start.
imported_modules.py compares a module with its file, and module_constants.py finds what the program has set in it.
"""
