"""RUN/code/: a copy of the user's source files that a run imported. Only `--stored-code` executes it."""

from collections.abc import Mapping
from pathlib import Path

from runner.errors import explain_write_errors
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.user_code.source_file import read_if_there
from runner.user_code.syntax import hash_bytes


def store_code(directory: RunDirectory, sources: Mapping[str, bytes], recorded: Mapping[str, str]) -> None:
    """Bring the copy to the `recorded` hashes, as far as `sources` has those bytes. This also repairs it."""
    with explain_write_errors(directory.code):
        for label, source in sources.items():
            path = directory.code / label
            if hash_bytes(source) == recorded.get(label) and read_if_there(str(path)) != source:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(source)


def read_stored_code(directory: RunDirectory) -> dict[str, bytes | None]:
    """The run's source files by label. One that is missing, or is not what the run recorded, is None."""
    recorded = Fingerprints.read_or_empty(directory).code
    labels = [label for label in recorded if label.endswith(".py") and not Path(label).is_absolute()]
    sources = {label: None if ".." in label else read_if_there(str(directory.code / label)) for label in labels}
    return {label: text if hash_bytes(text or b"") == recorded[label] else None for label, text in sources.items()}
