"""Scalars, figures and hyperparameters as TensorBoard's Event messages."""

import html
import re
import struct
import time
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams import plugin_data_pb2

from runner.errors import UsageError
from runner.rundir.overrides import format_value
from runner.task import Figure


def file_version() -> Event:
    return Event(wall_time=time.time(), file_version="brain.Event:2")


def purge_from(step: int) -> Event:
    """Tells a running server to forget what it has read from `step` on."""
    event = _event(step)
    event.session_log.status = SessionLog.START
    return event


def scalars(step: int, values: Mapping[str, Any]) -> Event:
    """A point for each value that is a number."""
    event = _event(step)
    add = event.summary.value.add
    for tag, value in values.items():
        if isinstance(value, float | int) or getattr(value, "ndim", None) == 0:
            add(tag=tag, simple_value=float(value))
    return event


def figure(step: int, tag: str, content: Figure) -> Event:
    event = _event(step)
    value = event.summary.value.add(tag=tag)
    image: Any = content
    if hasattr(image, "dtype") and getattr(image.dtype, "kind", "") not in ("U", "O"):
        if image.dtype != "uint8" or image.ndim != 3 or image.shape[2] != 3:
            found = f"{image.dtype} of shape {list(image.shape)}"
            raise UsageError(f"Figure {tag!r}: an image is uint8 of shape [height, width, 3], but this is {found}.")
        value.image.height, value.image.width, value.image.colorspace = image.shape
        value.image.encoded_image_string = _png(image)
    else:
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(_html(content).encode(errors="replace"))
    return event


def hparams(values: Mapping[str, Any]) -> Event:
    """A row of the HParams tab. With no experiment summary, the server takes its columns from all the runs."""
    data = plugin_data_pb2.HParamsPluginData()
    data.session_start_info.start_time_secs = time.time()
    for key, value in values.items():
        if value is None:
            continue  # An empty cell. The word "null" in a column of numbers would hide the runs that have a number.
        cell = data.session_start_info.hparams[key]
        if isinstance(value, bool):
            cell.bool_value = value
        elif isinstance(value, int | float) and abs(value) <= 2**53:
            cell.number_value = value
        else:
            # The tab filters by the JSON form of a text, and so hides a run whose text JSON would escape.
            text = (value if isinstance(value, str) else format_value(value)).replace('"', "'")
            if isinstance(value, list) and len(text) > 60:  # A model's layers would push the metrics off the screen.
                text = f"{len(value)} items, {zlib.crc32(text.encode()):08x}"
            cell.string_value = re.sub(r"[^ -~]|\\", lambda found: quote(found[0], errors="replace"), text)
    event = _event(0)
    summary = event.summary.value.add(tag="_hparams_/session_start_info")
    summary.metadata.plugin_data.plugin_name = "hparams"
    summary.metadata.plugin_data.content = data.SerializeToString()
    summary.tensor.dtype = types_pb2.DT_FLOAT
    summary.tensor.tensor_shape.dim.add(size=0)
    return event


def _html(content: Any) -> str:
    """Text or a table as one block of HTML, which Markdown passes through untouched."""

    def literal(text: object) -> str:
        # TensorBoard's Markdown looks for code fences even inside HTML.
        return re.sub("[`~]", lambda found: f"&#{ord(found[0])};", html.escape(str(text)))

    def row(cells: Any, tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{literal(cell)}</{tag}>" for cell in cells) + "</tr>"

    if isinstance(content, str):
        return f"<pre>{literal(content)}</pre>"
    head, body = "".join(row(cells, "th") for cells in content[:1]), "".join(row(cells, "td") for cells in content[1:])
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def _png(image: Any) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, _ = image.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits a colour, RGB
    pixels = zlib.compress(b"".join(b"\0" + line.tobytes() for line in image))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def _event(step: int) -> Event:
    return Event(wall_time=time.time(), step=step)
