"""`data=images`: a folder with one folder of images for each class."""

import os
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.schema import FittedData, Schema, Split, abbreviate
from runner.datasets.arrays import npy
from runner.datasets.arrays.examples import Examples, encode_examples, load_examples
from runner.datasets.arrays.memory_map import RowView
from runner.datasets.images.conversion import SAMPLE_IMAGES, first_problem, stored_ranges
from runner.datasets.images.image_io import SUFFIXES, LazyImages, choose_shape, ranges_for_files
from runner.datasets.labels import Labels
from runner.datasets.options import ImagesOptions, config_key
from runner.datasets.split_names import SPLIT_NAMES, named_as_held_out
from runner.datasets.splits import sample, split_rows
from runner.errors import UsageError
from runner.imports import require

_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}


def load(options: ImagesOptions, schema: Schema | None, inherited: Schema | None) -> FittedData:
    notes: list[str] = []
    root = _folder(options.path, "data.path")
    children = sorted(child for child in root.iterdir() if child.is_dir() and not _is_hidden(child.name))
    folders = {_SPLIT_OF[child.name.lower()]: child for child in children if child.name.lower() in _SPLIT_OF}
    # A train/ folder without subfolders is a class (as beside plane/ and car/), not a split.
    if "train" not in folders or not any(child.is_dir() for child in folders["train"].iterdir()):
        folders = {"train": root}
    elif others := [child.name for child in children if child not in folders.values()]:
        notes.append(f"{root} has a train folder, so these folders beside it are not read: {abbreviate(others)}.")
    for part, path in options.held_out_paths().items():
        if part.startswith("val/"):
            folders.pop("val", None)
        folders[part] = _folder(path, config_key(part, "path"))
    listed = {part: _labelled_images(folder, notes) for part, folder in folders.items()}
    shape, ranges = schema.inputs[0].shape if schema else (), None
    if not schema:
        paths, labels = listed["train"]
        rows = split_rows(len(paths), options.split, [], folders, strata=labels.codes)["train"]
        sampled = [paths[row] for row in sample(rows, SAMPLE_IMAGES)]
        old = column if inherited and (column := inherited.column("image")) and column.type == "image" else None
        shape = old.state["shape"] if old and options.size is None else choose_shape(sampled, options.size, notes)
        ranges = ranges_for_files(sampled, shape, old, notes)
    found = {
        part: Examples(str(folders[part]), LazyImages(paths, shape, ranges), labels)
        for part, (paths, labels) in listed.items()
    }
    data = load_examples(found, options, schema, inherited, notes)
    return replace(data, warnings=[*data.warnings, *_find_leaks(folders, *listed["train"])])


def _find_leaks(folders: Mapping[str, Path], paths: list[str], labels: Labels) -> Iterator[str]:
    """Warnings about training images that are held out, or that lie in a folder which is named as if they should be."""
    root = folders["train"]
    held_out = [folders[part] for part in ("val", "test") if part in folders]
    read = {Path(folder).resolve() for folder in set(map(os.path.dirname, paths))} if held_out else set()
    inside = [folder for folder in held_out if any(other.is_relative_to(folder.resolve()) for other in read)]
    # Beside plane/ and car/, a train/ is a class. A split's folder holds class folders, and no images of its own.
    usual_depth = os.path.join(root, "class", "image").count(os.sep)
    is_nested = all(path.count(os.sep) > usual_depth for path in paths)
    if inside:
        yield f"{inside[0]} is held out, but {root} holds it, so the model trains on it too. Move it out."
    elif is_nested and (name := named_as_held_out(labels.names)):
        yield (
            f"{root / name} is read as a class, as is each folder beside it. If they are splits, name them in "
            "data.path, data.val_path and data.test_path."
        )


def read(source: Any, schema: Schema, options: ImagesOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    """Images to evaluate or predict, from a folder, files, Pillow images or arrays."""
    import pyarrow as pa

    items = list(source) if isinstance(source, list | tuple) else [source]
    shape, state = schema.inputs[0].shape, schema.columns[0].state
    is_resizable = isinstance(source, list | tuple) and all(_is_image_array(item, shape) for item in items)
    if is_resizable and not stored_ranges(state):
        # Without a conversion, only 8-bit pixels are resized. Other arrays must have the model's shape.
        if _needs_cutting(items, state, warnings):
            items = [_high_bytes(item) for item in items]
        is_resizable = all(item.dtype == np.uint8 for item in items)
        if is_resizable:
            items = [require("PIL.Image", "images", "Resizing images").fromarray(item) for item in items]
    named = bool(items) and all(isinstance(item, str | os.PathLike) for item in items)
    is_images = named or (items and (is_resizable or hasattr(items[0], "getexif")))
    if not is_images or (isinstance(source, str | os.PathLike) and str(source).lower().endswith((".npy", ".npz"))):
        examples, source_table = npy.read_examples(source, schema, options, labelled)
        pixels, rows = examples.inputs, np.arange(examples.inputs.shape[0])
        if _needs_cutting(pixels[sample(rows, SAMPLE_IMAGES)], state, warnings):
            examples = replace(examples, inputs=RowView(pixels, rows, _high_bytes))
        return encode_examples(examples, schema, warnings), source_table
    labels = None
    if labelled:
        items, labels = _labelled_images(_folder(source, "FILE"), warnings)
    elif named:
        items = [path for item in items for path in (_scan(Path(item), warnings) if Path(item).is_dir() else [item])]
    examples = Examples(str(source) if labelled else "The images", LazyImages(items, shape), labels)
    source_table = pa.table({"path": [os.fsencode(item).decode(errors="replace") for item in items]}) if named else None
    return encode_examples(examples, schema, warnings), source_table


def _is_image_array(item: Any, shape: tuple[int, ...]) -> bool:
    """Whether it is an array in Pillow's layout (height, width and perhaps channels), which can be resized."""
    is_pixels = isinstance(item, np.ndarray) and item.dtype.kind in "biuf" and item.ndim > 1
    return is_pixels and item.shape[2:] in ((), (3,), (4,)) and (item.dtype == np.uint8 or item.shape != shape)


def _needs_cutting(images: Any, state: dict[str, Any], warnings: list[str]) -> bool:
    """Whether these are 16-bit arrays for a model that cuts 16-bit files to 8 bits. Other arrays are on that scale."""
    is_16_bit = all(image.dtype == np.uint16 for image in images) and any(image.max() > 255 for image in images)
    if not is_16_bit or stored_ranges(state):
        return False
    if problem := first_problem(images, state):
        warnings.append(f"An image {problem}")
    return True


def _high_bytes(pixels: np.ndarray) -> np.ndarray:
    return (pixels >> 8).astype(np.uint8)


def _folder(path: str | Path, where: str) -> Path:
    if not (folder := Path(path).expanduser()).is_dir():
        raise UsageError(f"{where}: {path} is not a folder. Expected one with a folder of images for each class.")
    return folder


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _scan(folder: Path, notes: list[str]) -> list[str]:
    """The paths of the images at any depth, sorted so that their order is the same on every file system."""
    paths: list[str] = []
    skipped: list[str] = []
    for directory, dirs, names in os.walk(folder, followlinks=True):
        real = Path(directory).resolve()
        skipped += [os.path.join(directory, name) for name in dirs if _is_hidden(name)]
        # A symlink to an ancestor is skipped, as it would recurse forever.
        dirs[:] = [name for name in dirs if not _is_hidden(name) and not real.is_relative_to((real / name).resolve())]
        for name in names:
            wanted = name.lower().endswith(SUFFIXES) and not _is_hidden(name)
            (paths if wanted else skipped).append(os.path.join(directory, name))
    if skipped:
        names = sorted(os.path.relpath(path, folder) for path in skipped)
        notes.append(f"{folder}: skipped what is hidden or not an image: {abbreviate(names)}.")
    if not paths:
        raise UsageError(f"{folder} holds no images ({', '.join(SUFFIXES)}).")
    return sorted(paths, key=lambda path: unicodedata.normalize("NFC", path))


def _labelled_images(folder: Path, notes: list[str]) -> tuple[list[str], Labels]:
    paths, start = _scan(folder, notes), len(os.path.join(folder, ""))
    if loose := [path[start:] for path in paths if os.sep not in path[start:]]:
        if len(loose) == len(paths):
            raise UsageError(f"{folder} has images but no class folders. Put each in a folder named after its class.")
        notes.append(f"{folder}: skipped images that are in no class folder: {abbreviate(loose)}.")
    paths = [path for path in paths if os.sep in path[start:]]
    # macOS stores accents in file names decomposed (NFD), and Linux usually does not.
    names = [unicodedata.normalize("NFC", path[start:].partition(os.sep)[0]) for path in paths]
    return paths, Labels.of(np.array(names))
