"""A per-process cache of loaded data, so that the trials of a sweep read and fit it only once."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from runner.data.schema import FittedData, Schema
from runner.datasets.options import DataOptions
from runner.datasets.parts.files import fingerprint_paths
from runner.datasets.registry import load_data
from runner.rundir.file_hashes import fingerprint_files

_MAX_ENTRIES = 2
_entries: list[tuple[Any, FittedData, str]] = []


def cached_data(
    options: DataOptions, schema: Schema | None, inherit: Schema | None, sampler: str | None = None
) -> FittedData:
    if options.named_code():
        # This is not cached, because the user's objects may be stateful.
        return load_data(options, schema, inherit=inherit, sampler=sampler)
    fingerprint = fingerprint_paths(options)
    # A memory map stays with its file, even when another one with the content that it once had takes its name.
    source = (os.getcwd(), options, fingerprint, [os.stat(path).st_ino for path in _files_among(fingerprint)])
    for (cached_source, *fitted_with), data, images in _entries:
        fits = data.schema == schema if schema else fitted_with == [None, inherit]
        fits = fits and not any(map(os.path.isfile, data.missing_files))
        if cached_source == source and fits and images == fingerprint_files(data.files):
            return data
    del _entries[: 1 - _MAX_ENTRIES]
    data = load_data(options, schema, inherit=inherit)
    # Data that changed while it was read is not what the fingerprint names, even if the change is undone later.
    if fingerprint_paths(options) == fingerprint:
        _entries.append(((source, schema, inherit), data, fingerprint_files(data.files)))
    return data


def _files_among(paths: Iterable[str]) -> Iterator[str]:
    return filter(os.path.isfile, map(os.path.expanduser, paths))
