"""From a parsed config to a result: launch.py finds the run, build.py makes it, attempt.py restores and trains it."""
