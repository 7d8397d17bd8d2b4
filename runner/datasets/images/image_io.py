"""Image files as a lazy array of pixels, all of one size."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from runner.data.schema import Column
from runner.datasets.images import conversion
from runner.datasets.images.bit_depth import full_pixels, is_byte_swapped, is_deep, loses_bits
from runner.datasets.images.conversion import Levels, Ranges, stored_ranges
from runner.errors import UsageError
from runner.imports import require

log = logging.getLogger(__name__)

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_MAX_DEFAULT_SIDE = 64
_GREY = ("1", "L", "LA", "I", "F")
_EXIF_ORIENTATION = 0x0112
_LUMA = (0.299, 0.587, 0.114)
_LOSES_BITS = "has 16-bit colours, of which Pillow reads only 8 bits in this format. Save it as a 16-bit PNG."
_GARBLED = "is compressed and big-endian, so Pillow garbles it when it is cut to 8 bits. Save it uncompressed."


class LazyImages:
    """An array of paths, Pillow images or arrays in Pillow's layout, decoded when indexed. None is a black image.

    Pixels are uint8, or float32 if `ranges` converts them. Given the fitted column's `state`, it warns of the first
    image that loses its content.
    """

    def __init__(
        self,
        sources: Sequence[Any],
        shape: Sequence[int],
        ranges: Ranges | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        self.sources, self.shape, self.ranges, self.state = sources, (len(sources), *shape), ranges, state
        self.dtype = np.dtype(np.float32 if ranges else np.uint8)
        self.nbytes = int(np.prod(self.shape)) * self.dtype.itemsize
        self._unchecked = np.full(len(sources), state is not None)

    @classmethod
    def fitted(cls, sources: Sequence[Any], state: Mapping[str, Any]) -> Self:
        return cls(sources, state["shape"], stored_ranges(state), state)

    def __getitem__(self, rows: Any) -> np.ndarray:
        pixels = np.zeros((len(rows), *self.shape[1:]), self.dtype)
        for out, row in zip(pixels, np.asarray(rows).tolist(), strict=True):
            if self.sources[row] is not None:
                out[:] = self._read(row)
        return pixels

    def _read(self, row: int) -> np.ndarray:
        with _open_image(source := self.sources[row]) as image:
            is_array = isinstance(image, np.ndarray)
            # This comes first, since an image that has been decoded no longer tells how its file is packed.
            problem = None if is_array else self._decoding_problem(image)
            if self.ranges or (self._unchecked[row] and is_deep(image)):
                pixels = np.atleast_3d(image) if is_array else full_pixels(image)
                if self._unchecked[row] and self.state:
                    problem = problem or conversion.find_problem(_levels(pixels, self.shape[1:]), self.state)
            if problem and self._unchecked[row]:
                name = source if isinstance(source, str | os.PathLike) else f"Image {row}"
                log.warning("%s %s Other images may be like it.", name, problem)
                self._unchecked[:] = False
            self._unchecked[row] = False
            if self.ranges:
                return _scaled(pixels, self.ranges, *self.shape[1:])
            return _eight_bits(image, image is not source, *self.shape[1:])

    def _decoding_problem(self, image: Any) -> str | None:
        if loses_bits(image):
            return _LOSES_BITS
        return _GARBLED if is_byte_swapped(image) and not self.ranges else None


def ranges_for_files(
    paths: Sequence[str], shape: Sequence[int], inherited: Column | None, notes: list[str]
) -> Ranges | None:
    """The conversion for these training images, or None to cut them to 8 bits."""
    deep, shallow, is_garbled = list[str](), list[str](), False
    for path in paths:
        with _open_image(path) as image:
            (deep if is_deep(image) else shallow).append(path)
            is_garbled |= is_byte_swapped(image)
    levels = [_read_levels(path, shape) for path in deep]
    is_needed = is_garbled or not conversion.fits_eight_bits(levels)
    all_levels = itertools.chain(levels, (_read_levels(path, shape) for path in shallow))
    ranges = conversion.choose_ranges(all_levels, is_needed, inherited)
    if ranges is (stored_ranges(inherited.state) if inherited else None):
        notes += [] if ranges else conversion.note_flat_areas(levels)
        return ranges
    if inherited:
        notes.append("init.source: its conversion of pixels does not suit these images, so one is fitted anew.")
    if ranges:
        notes.append(f"Images keep their full depth. They mostly hold {conversion.describe_ranges(ranges)}.")
    return ranges


def choose_shape(paths: Sequence[str], size: int | list[int] | None, notes: list[str]) -> tuple[int, int, int]:
    """The channels, height and width to resize to. Without `size`, the median size is scaled down to a limit."""
    sizes, grey = [], True
    for path in paths:
        with _open_image(path) as image:
            rotated = image.getexif().get(_EXIF_ORIENTATION, 1) in (5, 6, 7, 8)
            sizes.append(image.size if rotated else image.size[::-1])
            grey &= image.mode.partition(";")[0] in _GREY
    if size is None:
        median = np.median(sizes, axis=0)
        size = [max(round(side * min(1, _MAX_DEFAULT_SIDE / median.max())), 1) for side in median]
        if set(sizes) != {tuple(size)}:
            notes.append(f"Images are resized to {size[0]} x {size[1]} pixels. data.size sets another size.")
    height, width = (size, size) if isinstance(size, int) else size
    return 1 if grey else 3, height, width


@contextlib.contextmanager
def _open_image(source: Any) -> Iterator[Any]:
    pillow = require("PIL.Image", "images", "Reading images")
    try:
        with pillow.open(source) if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as image:
            yield image
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        advice = "Repair it, or remove it."
        if isinstance(error, pillow.UnidentifiedImageError) and str(source).lower().endswith((".tif", ".tiff")):
            advice += " Pillow reads no 64-bit or float colour TIFFs: save those as one .npy file, for data=arrays."
        raise UsageError(f"{source} cannot be read as an image: {error}. {advice}") from error


def _read_levels(path: str, shape: Sequence[int]) -> Levels:
    with _open_image(path) as image:
        return _levels(full_pixels(image), shape)


def _levels(pixels: np.ndarray, shape: Sequence[int]) -> Levels:
    """The levels of an image that is to be resized to `shape`."""
    levels = Levels.of(pixels[..., :3])
    # 8 bits hold a mask of 0 and 1, but not once it is shrunk: its thin lines then round to 0.
    is_shrunk_mask = levels.ceiling == levels.step and pixels.shape[0] >= 2 * shape[1]
    return dataclasses.replace(levels, is_exact=False) if is_shrunk_mask else levels


def _scaled(pixels: np.ndarray, ranges: Ranges, channels: int, height: int, width: int) -> np.ndarray:
    pillow = require("PIL.Image", "images", "Resizing images")
    values = conversion.scale_pixels(pixels[..., :3], ranges)
    if pixels.shape[2] == 4:
        alpha = pixels[..., 3:] / (1 if pixels.dtype.kind in "fb" else np.iinfo(pixels.dtype).max)
        values = values * alpha + (1 - alpha)
    if values.shape[2] > channels:
        values = (values * _LUMA).sum(2, keepdims=True)
    planes = (pillow.fromarray(plane) for plane in np.ascontiguousarray(values.transpose(2, 0, 1), np.float32))
    return np.stack([np.asarray(plane.resize((width, height), pillow.Resampling.BILINEAR)) for plane in planes])


def _eight_bits(image: Any, is_ours: bool, channels: int, height: int, width: int) -> np.ndarray:
    from PIL import Image, ImageOps

    if is_ours:
        image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes several times faster
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # converting 16 bits would clip them rather than scale them
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
