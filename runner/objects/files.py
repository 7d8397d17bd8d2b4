"""The files and folders that a dataset names. Their content is part of the dataset's."""

import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from runner.rundir.file_hashes import fingerprint_data, fingerprint_files, single_hash
from runner.rundir.other_inputs import OUTPUT_WORDS

_SAMPLE = 100


class NamedFiles:
    """`strings` are the distinct strings in each of a dataset's attributes."""

    def __init__(self, strings: Mapping[str, Collection[str]]) -> None:
        paths = sorted({path for where, texts in strings.items() for path in _paths_among(texts, where)})
        folders = [path for path in paths if os.path.isdir(path)]
        self.folders = [folder for folder in folders if not Path.cwd().is_relative_to(os.path.realpath(folder))]
        self.names_project = len(self.folders) < len(folders)
        """Whether it names a folder that holds the working directory. Much besides the data changes in that."""
        covered = {os.path.abspath(folder) for folder in self.folders}
        self.files = [path for path in paths if os.path.isfile(path) and not _is_inside(path, covered)]
        lone = [(where, text) for where, texts in strings.items() if len(texts) == 1 for text in texts]
        self.hints_at_more = any(_is_output(where) or os.sep in text or "*" in text for where, text in lone)
        """Whether a text may be a pattern or a prefix of files, or a folder that is not hashed, such as a cache."""

    def hashes(self) -> list[str]:
        return [fingerprint_files(self.files), *map(single_hash, fingerprint_data(self.folders).values())]


def _paths_among(texts: Collection[str], where: str) -> list[str]:
    """A text or a token may happen to be a file's name, so many strings count only if a fair part of them exist."""

    def exists(text: str) -> bool:
        return (len(texts) == 1 or any(map(str.isalnum, text))) and os.path.exists(os.path.expanduser(text))

    if _is_output(where):
        return []
    if len(texts) > _SAMPLE and sum(map(exists, itertools.islice(texts, 0, None, len(texts) // _SAMPLE))) < 10:
        return []
    return [os.path.expanduser(text) for text in texts if exists(text)]


def _is_output(where: str) -> bool:
    return not OUTPUT_WORDS.isdisjoint(where.rpartition(".")[2].lower().split("_"))


def _is_inside(path: str, folders: set[str]) -> bool:
    path = os.path.abspath(path)
    while path != (parent := os.path.dirname(path)) and parent not in folders:
        path = parent
    return parent in folders
