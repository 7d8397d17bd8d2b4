"""New data for a model of `data=custom`: the user's own dataset, given another file or other arguments."""

import glob
import logging
import os
import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

from numpy.lib.format import MAGIC_PREFIX
from omegaconf import OmegaConf

from runner.datasets.arrays.memory_map import open_arrays
from runner.datasets.options import CustomOptions, DataOptions, is_path_argument, text_arguments
from runner.errors import UsageError
from runner.rundir.identity import flatten
from runner.rundir.other_inputs import OUTPUT_WORDS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NewDataset:
    """A `_target_` node, in the place of `data.test`."""

    node: dict[str, Any]
    given: frozenset[str] = frozenset()
    """The dotted keys of the arguments that say what the new data is. The others are as they were in training."""

    def paths(self) -> list[str]:
        """The files that its arguments name, at any depth. A path argument may also be a folder or a glob."""
        found = []
        for key, value in text_arguments(self.node):
            path = os.path.expanduser(value)
            if os.path.isfile(path) or (os.path.isdir(path) and _is_named_as_paths(key)):
                found.append(path)
            elif _is_named_as_paths(key):
                found += _matches(path)
        return found


def with_arguments(options: DataOptions, arguments: Mapping[str, Any]) -> NewDataset:
    """`arguments` has dotted keys below `data.test`. Another `_target_` gets none of the stored arguments."""
    if not isinstance(options, CustomOptions):
        raise UsageError(f"data.test: this model was trained with data={options.kind}, not custom. Name a FILE.")
    _, node = _test_dataset(options)
    merged = OmegaConf.create(node if arguments.get("_target_", node["_target_"]) == node["_target_"] else {})
    for key, value in arguments.items():
        OmegaConf.update(merged, key, value, merge=False)
    # Of several files, one that training had too is taken for a vocabulary or the like, unless it is the `path`.
    given, stored = flatten(arguments), flatten(node)
    files = {key for key, value in given.items() if _names_files(key, value)}
    retyped = {key for key in files - {"path"} if len(files) > 1 and _is_same_path(given[key], stored.get(key))}
    for key in retyped:
        OmegaConf.update(merged, key, stored[key], merge=False)  # The run's hashes are by this spelling.
    return NewDataset(cast(dict[str, Any], OmegaConf.to_container(merged)), frozenset(given.keys() - retyped))


def for_file(options: CustomOptions, file: str, keys: list[str]) -> NewDataset | None:
    """The dataset with `file` as its path, or None for a NumPy file, which has the model's `keys` as they are."""
    _, node = _test_dataset(options)
    paths, is_numpy = _file_arguments(node), _is_numpy(file, node)
    if is_numpy and (len(paths) != 1 or {name or keys[0] for name in open_arrays(file, "FILE")} >= set(keys)):
        if len(paths) == 1 and _has_same_suffix(node[paths[0]], file):
            log.warning(
                "%s has the model's keys, so it is read as it is, without whatever %s does to its rows. "
                "To have the dataset read it, write data.test.%s=%s in its place.",
                *(file, node["_target_"], paths[0], file),
            )
        return None
    if len(paths) != 1:
        example = next(iter(paths or [key for key in node if not key.startswith("_")]), "KEY")
        has = f"{len(paths)} path arguments" if paths else "no argument `path`"
        raise UsageError(
            f"FILE: {file} is no NumPy file, and the dataset {node['_target_']} has {has} to take it. "
            f"On the command line, set the dataset's arguments in its place, as in data.test.{example}={file}."
        )
    return NewDataset(node | {paths[0]: file})


def reused_options(options: CustomOptions, source: Any) -> dict[str, Any]:
    """The stored dataset's arguments that also serve to read `source`, nested as they are in the `data` group."""
    part, node = _test_dataset(options)
    kept: dict[str, Any] = {}
    if isinstance(source, NewDataset):
        kept = _without(source.node, source.given)
    elif isinstance(source, str | os.PathLike) and len(paths := _file_arguments(node)) == 1:
        is_read_as_it_is = not _has_same_suffix(node[paths[0]], source) and _is_numpy(os.fspath(source), node)
        kept = {} if is_read_as_it_is else {key: value for key, value in node.items() if key != paths[0]}
    kept = {key: value for key, value in kept.items() if OUTPUT_WORDS.isdisjoint(key.split("_"))}
    for name in reversed(part.split("/")):
        kept = {name: kept}
    return kept


def _without(node: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """A copy that lacks these dotted keys. A list goes whole if one of its items is named."""
    kept = {}
    for name, value in node.items():
        below = [key.partition(".")[2] for key in keys if key.partition(".")[0] == name]
        if not below or (isinstance(value, Mapping) and all(below)):
            kept[name] = _without(value, below) if below else value
    return kept


def _test_dataset(options: CustomOptions) -> tuple[str, dict[str, Any]]:
    """Its part and its node. A held-out dataset is preferred, since the training one may augment."""
    nodes = options.datasets()
    part = "test" if nodes.get("test") else next((part for part in nodes if part != "train"), "train")
    return part, dict(nodes[part])


def _file_arguments(node: Mapping[str, Any]) -> list[str]:
    """Those that could take a FILE."""
    return ["path"] if "path" in node else [key for key in node if key.endswith("_path")]


def _takes_as_glob(node: Mapping[str, Any], file: str) -> bool:
    """Whether FILE is a glob that matches, and the dataset is known to expand one because it was trained on one."""
    paths = _file_arguments(node)
    expands_globs = len(paths) == 1 and "*" in str(node[paths[0]])
    return expands_globs and not os.path.exists(os.path.expanduser(file)) and bool(_matches(file))


def _matches(pattern: str) -> list[str]:
    return glob.glob(os.path.expanduser(pattern), recursive=True)


def _is_named_as_paths(key: str) -> bool:
    return is_path_argument(key.rpartition(".")[2].removesuffix("s"))


def _names_files(key: str, value: Any) -> bool:
    return _is_named_as_paths(key) or (isinstance(value, str) and os.path.exists(value))


def _is_same_path(one: Any, other: Any) -> bool:
    """Lists of paths are the same only if they are spelt alike."""
    are_paths = isinstance(one, str) and isinstance(other, str)
    return os.path.realpath(one) == os.path.realpath(other) if are_paths else one is not None and one == other


def _has_same_suffix(one: Any, other: Any) -> bool:
    return os.path.splitext(str(one))[1] == os.path.splitext(other)[1]


def _is_numpy(file: str, node: Mapping[str, Any]) -> bool:
    """Raises if FILE cannot be read, unless it is a folder, or a glob for the dataset `node`."""
    if os.path.isdir(path := os.path.expanduser(file)) or _takes_as_glob(node, file):
        return False
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    try:
        with open(path, "rb") as stream:
            return stream.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
    except OSError as error:
        raise UsageError(f"FILE: cannot read {file}: {error.strerror}.") from error
