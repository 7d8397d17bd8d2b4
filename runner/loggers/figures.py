"""Encoding a figure as bytes, so that it no longer changes with the tensors that it was made from."""

import html
import io
import json
import re
import struct
import sys
import wave
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from runner.errors import UsageError
from runner.task import Audio, EncodedFigure, Figure, Histogram, Image

_BINS = 64
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
"""By the number of channels: grey, RGB and RGBA."""


def encode_figure(name: str, figure: Figure) -> EncodedFigure:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A figure's name is a text that is not empty, but this is {name!r}.")
    try:
        return _encode(figure)
    except UsageError as error:
        raise UsageError(f"Figure {name!r}: {error}") from None


def _encode(figure: Any) -> EncodedFigure:
    if isinstance(figure, EncodedFigure):
        return figure
    if isinstance(figure, Image):
        return EncodedFigure("png", _png(_pixels(_numbers(figure.pixels))))
    if isinstance(figure, Audio):
        return EncodedFigure("wav", _wav(_numbers(figure.samples), figure.sample_rate))
    if isinstance(figure, Histogram):
        return EncodedFigure("json", json.dumps(_histogram(_numbers(figure.values))).encode())
    if hasattr(figure, "savefig"):
        return EncodedFigure("png", _render(figure))
    if hasattr(figure, "getbands"):  # A Pillow image
        return _encode(Image(figure.convert("RGBA" if "A" in figure.getbands() else "RGB")))
    if hasattr(figure, "dtype") and getattr(figure.dtype, "kind", "") not in ("U", "O"):
        if (pixels := _numbers(figure)).dtype != "uint8" or pixels.ndim != 3 or pixels.shape[2] != 3:
            raise UsageError(
                f"an image is uint8 of shape [height, width, 3], but this is {pixels.dtype} of shape "
                f"{list(pixels.shape)}. Say what it is with runner.Image, runner.Histogram or runner.Audio."
            )
        return EncodedFigure("png", _png(pixels))
    is_table = isinstance(figure, list | tuple | np.ndarray) and all(isinstance(row, Sized) for row in figure)
    if not is_table and not isinstance(figure, str):
        raise UsageError(
            "expected a text, a list of rows, a matplotlib figure, or a runner.Image, runner.Histogram or "
            f"runner.Audio, but got a {type(figure).__name__}. A callback logs a number with run.log."
        )
    return EncodedFigure("html", _html(figure).encode(errors="replace"))


def _numbers(values: Any) -> np.ndarray:
    if hasattr(values, "full_tensor"):  # Gathering here would hang, as only rank 0 encodes.
        raise UsageError("this tensor is sharded over the ranks. Call its full_tensor() on every rank, and log that.")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.to_dense() if values.is_sparse else values
        # NumPy lacks bfloat16 and the 8-bit floats.
        values = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"expected one tensor or array of numbers ({error}).") from error
    if array.dtype.kind not in "biuf":
        raise UsageError(f"expected real numbers, but got {array.dtype}.")
    return array


def _pixels(array: np.ndarray) -> np.ndarray:
    """As uint8 of height, width and channels."""
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim == 3 and pixels.shape[2] not in _PNG_COLOUR_TYPES:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in _PNG_COLOUR_TYPES or not pixels.size:
        raise UsageError(
            f"an image is [height, width], with 1, 3 or 4 channels first or last, but this is {list(array.shape)}. "
            "Join a batch into one image first."
        )
    if pixels.dtype.kind in "fb":
        pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)).clip(0, 1) * 255)
    return pixels.astype(np.float32).clip(0, 255).astype(np.uint8)


def _png(pixels: np.ndarray) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)  # 8 bits a channel
    lines = zlib.compress(b"".join(b"\0" + line.tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")


def _render(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    if pyplot := sys.modules.get("matplotlib.pyplot"):  # It keeps every figure in memory until that is closed.
        pyplot.close(figure.figure)
    return file.getvalue()


def _wav(array: np.ndarray, sample_rate: Any) -> bytes:
    if not isinstance(sample_rate, int | np.integer) or not 0 < sample_rate < 2**29:
        raise UsageError(f"sample_rate is a whole number of samples a second, but this is {sample_rate!r}.")
    frames = array[:, None] if array.ndim == 1 else array
    if frames.ndim == 2 and frames.shape[1] > 2:
        frames = frames.T
    if frames.ndim != 2 or frames.shape[1] not in (1, 2) or not (frames.dtype.kind == "f" or frames.dtype == "int16"):
        raise UsageError(
            "audio is floats from -1 to 1, or int16, with 1 or 2 channels first or last, but this is "
            f"{array.dtype} of shape {list(array.shape)}."
        )
    if frames.dtype.kind == "f":
        frames = np.rint(np.nan_to_num(frames.astype(np.float32)).clip(-1, 1) * 32767)
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((frames.shape[1], 2, int(sample_rate), len(frames), "NONE", ""))
        sound.writeframes(frames.astype(np.int16).tobytes())
    return file.getvalue()


def _histogram(array: np.ndarray) -> dict[str, list[float]]:
    """Equal bins from the least finite value to the greatest. With no such value, there is one empty bin."""
    values = array[np.isfinite(array)] if array.dtype.kind == "f" else array.ravel().astype(np.float64)
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    shares = np.linspace(0, 1, _BINS + 1)
    edges = np.unique((low * (1 - shares) + high * shares).clip(low, high))  # high - low could overflow.
    if len(edges) == 1:
        return {"edges": [low, high], "counts": [values.size]}
    return {"edges": edges.tolist(), "counts": np.histogram(values, edges)[0].tolist()}


def _html(content: Any) -> str:
    """Text or a table as one block of HTML, which Markdown passes through untouched."""

    def literal(text: object) -> str:
        # TensorBoard's Markdown looks for code fences even inside HTML.
        return re.sub("[`~]", lambda found: f"&#{ord(found[0])};", html.escape(str(text)))

    def row(cells: Any, tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{literal(cell)}</{tag}>" for cell in cells) + "</tr>"

    if isinstance(content, str):
        return f"<pre>{literal(content)}</pre>"
    header, rows = _header_and_rows(content)
    head, body = "".join(row(cells, "th") for cells in header), "".join(row(cells, "td") for cells in rows)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _header_and_rows(table: Any) -> tuple[list[Any], list[Any]]:
    """The header is a list of at most one row. Records have their keys as that, and a list of texts has none."""
    if len(table) and all(isinstance(row, Mapping) for row in table):
        keys = list(dict.fromkeys(key for row in table for key in row))
        return [keys], [[row.get(key, "") for key in keys] for row in table]
    rows = [[row] if isinstance(row, str) else row for row in table]
    return ([], rows) if all(isinstance(row, str) for row in table) else (rows[:1], rows[1:])
