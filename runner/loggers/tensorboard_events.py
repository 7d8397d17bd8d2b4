"""Scalars, figures and hyperparameters as TensorBoard's Event messages."""

import json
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

from runner.overrides import format_value
from runner.task import EncodedFigure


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


def figure(step: int, tag: str, content: EncodedFigure) -> Event:
    event = _event(step)
    value = event.summary.value.add(tag=tag.encode(errors="replace"))
    if content.format == "png":
        value.image.width, value.image.height = struct.unpack_from(">II", content.data, 16)
        value.image.encoded_image_string = content.data
    elif content.format == "wav":
        value.audio.num_channels, value.audio.sample_rate = struct.unpack_from("<HI", content.data, 22)
        value.audio.content_type, value.audio.encoded_audio_string = "audio/wav", content.data
    elif content.format == "json":
        bins = json.loads(content.data)
        value.histo.min, value.histo.max, value.histo.num = bins["edges"][0], bins["edges"][-1], sum(bins["counts"])
        value.histo.bucket_limit.extend(bins["edges"][1:])
        value.histo.bucket.extend(bins["counts"])
    else:
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(content.data)
    return event


def figure_in(value: Any) -> EncodedFigure | None:
    """What `figure` has put in this value of an event's summary."""
    if value.HasField("image"):
        return EncodedFigure("png", value.image.encoded_image_string)
    if value.HasField("audio"):
        return EncodedFigure("wav", value.audio.encoded_audio_string)
    if value.HasField("histo"):
        bins = {"edges": [value.histo.min, *value.histo.bucket_limit], "counts": list(map(int, value.histo.bucket))}
        return EncodedFigure("json", json.dumps(bins).encode())
    return EncodedFigure("html", value.tensor.string_val[0]) if value.tensor.string_val else None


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


def _event(step: int) -> Event:
    return Event(wall_time=time.time(), step=step)
