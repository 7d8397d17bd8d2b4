"""`data=text`: running text, cut into windows for predicting each next character."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from runner.data.schema import TARGET, UNSEEN, Column, FittedData, Input, Schema, Split, Target, abbreviate
from runner.datasets.options import TextOptions
from runner.datasets.readers.text_file import read_text
from runner.errors import UsageError
from runner.task import Batch

KEY = "text"
UNKNOWN = "\N{REPLACEMENT CHARACTER}"
"""Id 0, which stands for every character that the training text lacks."""
_CHUNK = 1 << 22


@dataclass(frozen=True)
class RandomWindow:
    """Crops `context` characters from each window, at a random offset, with the next characters as targets."""

    context: int

    def __call__(self, batch: Batch, bits: Tensor) -> Batch:
        windows = batch[KEY].long()
        if (offsets := windows.shape[1] - self.context) > 1:
            windows = windows.gather(1, (bits % offsets)[:, None] + torch.arange(self.context + 1, device=bits.device))
        following = windows[:, 1:]
        return {KEY: windows[:, :-1].contiguous(), TARGET: following.masked_fill(following == 0, UNSEEN).contiguous()}


def load(options: TextOptions, schema: Schema | None, inherited: Schema | None) -> FittedData:
    text, context, split = read_text(options.path, options.encoding), options.context, options.split
    test_from = len(text) - round(len(text) * split.test)
    val_from = max(test_from - round(len(text) * split.val), 0)
    notes: list[str] = []
    warnings: list[str] = []
    schema = schema or _fit(text[:val_from], context, inherited, notes)
    where = f"part of {options.path}"
    train = _windows(text[:val_from], 2 * context, schema, f"The training {where}", warnings)
    val = _windows(text[val_from:test_from], context + 1, schema, f"The val {where}", warnings) if split.val else None
    test = _windows(text[test_from:], context + 1, schema, f"The test {where}", warnings) if split.test else None
    return FittedData(schema, train, val, test, notes, warnings)


def read(source: Any, schema: Schema, options: TextOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    """A text to evaluate on, or prompts (a list, or a file's lines), each cut or padded on the left to one window."""
    context = schema.inputs[0].shape[0]
    if labelled:
        return _windows(read_text(source, options.encoding), context + 1, schema, str(source), warnings), None
    import pyarrow as pa

    rows = read_text(source, options.encoding).splitlines() if isinstance(source, str | os.PathLike) else source
    prompts: list[Any] = [row.get(KEY) if isinstance(row, Mapping) else row for row in rows]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise UsageError("Expected prompts: a list of strings, or a file with one on each line.")
    fill = next((char for char in "\n " if char in schema.vocabulary), UNKNOWN)
    ids = _encode("".join(prompt[-context:].rjust(context, fill) for prompt in prompts), schema.vocabulary)
    return Split({KEY: ids.reshape(-1, context).astype(np.int64)}), pa.table({KEY: prompts})


def _fit(text: str, context: int, inherited: Schema | None, notes: list[str]) -> Schema:
    vocabulary = (UNKNOWN, *sorted(set(text) - {UNKNOWN}))
    if inherited and inherited.target and inherited.target.kind == "sequence":
        if set(vocabulary) <= set(inherited.vocabulary):
            vocabulary = inherited.vocabulary
        else:
            notes.append("The text has characters that the parent's lacks, so the model needs new embeddings and head.")
    counts = np.bincount(_encode(text, vocabulary), minlength=len(vocabulary))
    return Schema(
        (Input(KEY, "sequence", (context,), sizes=(len(vocabulary),)),),
        Target(TARGET, "next character", "sequence", vocabulary, tuple(counts.tolist())),
        (Column(KEY, "text", f"{len(text):,} training characters, in windows of {context}"),),
        vocabulary,
    )


def _encode(text: str, vocabulary: Sequence[str]) -> np.ndarray:
    table = np.zeros(0x110000, np.uint8 if len(vocabulary) <= 256 else np.int32)
    table[[ord(char) for char in vocabulary]] = np.arange(len(vocabulary))
    chunks = (text[at : at + _CHUNK].encode("utf-32-le", "surrogatepass") for at in range(0, len(text) + 1, _CHUNK))
    return np.concatenate([table[np.frombuffer(chunk, "<u4")] for chunk in chunks])


def _windows(text: str, length: int, schema: Schema, where: str, warnings: list[str]) -> Split:
    """Windows that start every `context` characters."""
    context = schema.inputs[0].shape[0]
    if len(text) < length:
        raise UsageError(
            f"data.context: {where} has {len(text):,} characters, and needs {length:,}. "
            "Use a shorter context, a longer text or another data.split."
        )
    ids = _encode(text, schema.vocabulary)
    if unknown := int((ids == 0).sum()):
        names = abbreviate(sorted(set(text) - set(schema.vocabulary[1:])))
        warnings.append(f"{where} has {unknown:,} characters that are not in the vocabulary ({names}).")
    return Split({KEY: sliding_window_view(ids, length)[::context].copy()}, transform=RandomWindow(context))
