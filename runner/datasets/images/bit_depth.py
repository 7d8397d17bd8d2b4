"""A Pillow image's pixels at the depth of its file, which Pillow does not always give by itself."""

import sys
from typing import Any

import numpy as np

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
} | {"LA;16B": "RGBA"}
"""Pillow keeps only the high byte of 16-bit colours. Decoding again with this raw mode gives the low byte."""
_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
"""libtiff decompresses to the machine's byte order, but Pillow before 13.1 unpacks these raw modes as big-endian."""


def is_deep(image: Any) -> bool:
    """Whether `full_pixels` gives anything but uint8."""
    return image.mode.partition(";")[0] in ("I", "F") or _has_low_bytes(image) or _tag(image, _SAMPLE_FORMAT) == 2


def loses_bits(image: Any) -> bool:
    """Whether its file has 16-bit colours in a layout of which Pillow can give only 8 bits."""
    if not getattr(image, "tile", None) or is_deep(image):
        return False
    decoder, _, _, arguments = image.tile[0]
    has_wide_samples = image.mode == "RGB" and decoder.startswith("ppm") and arguments[-1] > 255
    return has_wide_samples or _tag(image, _BITS_PER_SAMPLE) == 16 or ";16" in _raw_mode(image)


def is_byte_swapped(image: Any) -> bool:
    """Whether Pillow would garble it."""
    return _raw_mode(image) in _NATIVE_ORDER and image.tile[0][0] == "libtiff" and bool(image.filename)


def full_pixels(image: Any) -> np.ndarray:
    """Upright pixels by height, width and channel. The channels are grey, RGB or RGBA."""
    from PIL import ImageOps

    if _has_low_bytes(image):
        raw_mode = _raw_mode(image)
        high, low = (_decode_again(image, mode).astype(np.uint16) for mode in (raw_mode, _LOW_BYTES[raw_mode]))
        return high << 8 | (low[..., [1, 1, 1, 3]] if raw_mode == "LA;16B" else low)
    if not is_deep(image):
        has_alpha = image.mode in ("LA", "PA", "RGBA") or "transparency" in image.info
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA" if has_alpha else "RGB"))
    if is_byte_swapped(image):
        pixels = _decode_again(image, _NATIVE_ORDER[_raw_mode(image)])
    else:
        pixels = np.asarray(ImageOps.exif_transpose(image))
    if image.mode in ("I", "L") and (bits := _tag(image, _BITS_PER_SAMPLE)):
        # Pillow holds a TIFF's integers as int32 or uint8, whatever their sign.
        pixels = pixels.astype(f"{'i' if _tag(image, _SAMPLE_FORMAT) == 2 else 'u'}{bits // 8}")
    return pixels[..., None]


def _has_low_bytes(image: Any) -> bool:
    is_planar = _tag(image, _PLANAR_CONFIGURATION) == 2
    return _raw_mode(image) in _LOW_BYTES and bool(image.filename) and not is_planar


def _tag(image: Any, tag: int) -> int | None:
    value = getattr(image, "tag_v2", {}).get(tag)
    return value[0] if isinstance(value, tuple) else value  # type: ignore[no-any-return]


def _raw_mode(image: Any) -> str:
    """How the pixels of a PNG or TIFF are packed. An image that is already decoded no longer tells."""
    if image.format not in ("PNG", "TIFF") or not getattr(image, "tile", None):
        return ""
    arguments = image.tile[0][3]
    return str(arguments if isinstance(arguments, str) else arguments[0])


def _decode_again(image: Any, raw_mode: str) -> np.ndarray:
    """The upright pixels of the image's file, unpacked in another way. `image` stays as it is."""
    from PIL import Image, ImageOps

    with Image.open(image.filename) as opened:
        again: Any = opened
        again.seek(image.tell())
        for index, tile in enumerate(again.tile):
            args = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
            # A tile is a plain tuple in Pillow 10, and a named one later.
            again.tile[index] = tile._replace(args=args) if hasattr(tile, "_replace") else (*tile[:3], args)
        return np.asarray(ImageOps.exif_transpose(again))
