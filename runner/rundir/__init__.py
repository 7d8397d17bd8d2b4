"""The run directory: its id, files, lock, fingerprints and provenance. Nothing here imports torch."""
