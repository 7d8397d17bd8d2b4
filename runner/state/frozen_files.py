"""A run's frozen/ folder, in which each tensor is a file that is named by its SHA-256. This needs no torch."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from runner import atomic

FOLDER = "frozen"
_SHA256 = re.compile(r"[0-9a-f]{64}")
_IN_A_REFERENCE = re.compile(r'"sha256\\?": \\?"([0-9a-f]{64})')
"""In a weights file's header the quotes are escaped."""


@dataclass(frozen=True)
class FrozenRef:
    """Stands for a frozen tensor in a checkpoint or a weights file. Tied tensors have equal references."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    sha256: str

    def __post_init__(self) -> None:
        if not _SHA256.fullmatch(self.sha256):
            raise ValueError(f"{self.sha256!r} is no SHA-256")


def file_of(folder: Path, sha256: str) -> Path:
    return folder / f"{sha256}.safetensors"


def folder_for(path: Path) -> Path:
    """The folder of a checkpoint or a weights file: its run's, or one that was copied beside it."""
    places = Path(os.path.abspath(path)), path.resolve()
    of_run = [place.parent.parent / FOLDER for place in places if place.parent.name in ("checkpoints", "weights")]
    folders = [*of_run, *(place.parent / FOLDER for place in places)]
    return next(filter(Path.is_dir, folders), folders[0])


def is_intact(file: Path) -> bool:
    """Whether the file is there and has the hash in its name. An OSError means that it is unreadable, not damaged."""
    try:
        with open(file, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == file.stem
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return False


def hashes_in(files: Iterable[Path]) -> set[str]:
    """The hashes in these states and in the headers of these weights files. They are not parsed, so may be damaged."""
    found: set[str] = set()
    for file in files:
        with open(file, "rb") as stream:
            length = -1 if file.suffix == ".json" else min(int.from_bytes(stream.read(8), "little"), 2**27)
            found.update(_IN_A_REFERENCE.findall(stream.read(length).decode("latin-1")))
    return found


def remove_unused(folder: Path) -> None:
    """Delete the tensors that nothing in the run refers to, and the folder if that is all of them."""
    with contextlib.suppress(OSError):  # A failure costs only space.
        if files := list(folder.glob("*.safetensors")):
            used = hashes_in([*folder.parent.glob("checkpoints/*/state*.json"), *folder.parent.glob("weights/*")])
            for file in files:
                if _SHA256.fullmatch(file.stem) and file.stem not in used:
                    file.unlink()
        atomic.remove_leftovers(folder)
        folder.rmdir()
