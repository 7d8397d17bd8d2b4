"""The files and folders that a dataset names. Their content is part of the dataset's."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from runner.rundir.file_hashes import fingerprint_data, fingerprint_files, single_hash
from runner.rundir.other_inputs import OUTPUT_WORDS

_SAMPLE = 100


class NamedFiles:
    """`strings` are the distinct strings in each of a dataset's attributes."""

    def __init__(self, strings: Mapping[str, Collection[str]]) -> None:
        found = {where: _paths_among(texts) for where, texts in strings.items() if not _is_output(where)}
        paths = sorted({path for in_attribute in found.values() for path in in_attribute})
        folders = [path for path in paths if os.path.isdir(path)]
        self.folders = [folder for folder in folders if not Path.cwd().is_relative_to(os.path.realpath(folder))]
        self.names_project = len(self.folders) < len(folders)
        """Whether it names a folder that holds the working directory. Much besides the data changes in that."""
        covered = {os.path.abspath(folder) for folder in self.folders}
        self.files = [path for path in paths if os.path.isfile(path) and not _is_inside(path, covered)]
        self.overlooked = [where for where in found if not found[where] and _hides_paths(strings[where], covered)]
        """The attributes whose files are not hashed. Hashing them would change the ids of stored runs."""
        lone = [(where, text) for where, texts in strings.items() if len(texts) == 1 for text in texts]
        self.hints_at_more = any(_is_output(where) or os.sep in text or "*" in text for where, text in lone)
        """Whether a text may be a pattern or a prefix of files, or a folder that is not hashed, such as a cache."""

    def hashes(self) -> list[str]:
        return [fingerprint_files(self.files), *map(single_hash, fingerprint_data(self.folders).values())]


def _paths_among(texts: Collection[str]) -> list[str]:
    """A text or a token may happen to be a file's name, so many strings count only if a fair part of them exist."""
    if len(texts) > _SAMPLE and not _are_often_paths(itertools.islice(texts, 0, None, len(texts) // _SAMPLE)):
        return []
    return [os.path.expanduser(text) for text in texts if _is_path(text, is_alone=len(texts) == 1)]


def _hides_paths(texts: Collection[str], covered: set[str]) -> bool:
    """In rows such as (id, path), a sample at a fixed stride can fall on the ids alone."""
    return _are_often_paths(text for text in itertools.islice(texts, _SAMPLE) if not _is_inside(text, covered))


def _are_often_paths(sample: Iterable[str]) -> bool:
    return sum(map(_is_path, sample)) >= 10


def _is_path(text: str, is_alone: bool = False) -> bool:
    return (is_alone or any(map(str.isalnum, text))) and os.path.exists(os.path.expanduser(text))


def _is_output(where: str) -> bool:
    return not OUTPUT_WORDS.isdisjoint(where.rpartition(".")[2].lower().split("_"))


def _is_inside(path: str, folders: set[str]) -> bool:
    path = os.path.abspath(path)
    while path != (parent := os.path.dirname(path)) and parent not in folders:
        path = parent
    return parent in folders
