"""Image files as a lazy array of uint8 pixels, all of one size."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from runner.errors import UsageError
from runner.imports import require

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_MAX_DEFAULT_SIDE = 64
_GREY = ("1", "L", "LA", "I", "F")
_EXIF_ORIENTATION = 0x0112


class LazyImages:
    """An array of paths or Pillow images, decoded when indexed. None stands for a missing image, which is black."""

    dtype = np.dtype(np.uint8)

    def __init__(self, sources: Sequence[Any], shape: Sequence[int]) -> None:
        self.sources, self.shape = sources, (len(sources), *shape)
        self.nbytes = int(np.prod(self.shape))

    def __getitem__(self, rows: Any) -> np.ndarray:
        pixels = np.zeros((len(rows), *self.shape[1:]), np.uint8)
        for out, row in zip(pixels, np.asarray(rows).tolist(), strict=True):
            if self.sources[row] is not None:
                out[:] = _read_pixels(self.sources[row], *self.shape[1:])
        return pixels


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
        raise UsageError(f"{source} cannot be read as an image: {error}. Repair it, or remove it.") from error


def _read_pixels(source: Any, channels: int, height: int, width: int) -> np.ndarray:
    with _open_image(source) as image:
        from PIL import Image, ImageOps

        if image is not source:
            image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG decodes several times faster
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # converting 16 bits would clip them rather than scale them
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)
