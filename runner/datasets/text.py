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
    notes: list[str] = []
    text, context, split = read_text(options.path, options.encoding, "data.path", notes), options.context, options.split
    test_from = len(text) - round(len(text) * split.test)
    train_texts, val_text = (_fold if split.folds else _hold_out_end)(text, test_from, options)
    warnings: list[str] = []
    schema = schema or _fit("".join(train_texts), context, inherited, notes)
    where = f"part of {options.path}"
    train = _windows(train_texts, 2 * context, schema, f"The training {where}", warnings)
    val = None if val_text is None else _windows([val_text], context + 1, schema, f"The val {where}", warnings)
    test = _windows([text[test_from:]], context + 1, schema, f"The test {where}", warnings) if split.test else None
    return FittedData(schema, train, val, test, notes, warnings)


def read(source: Any, schema: Schema, options: TextOptions, labelled: bool, warnings: list[str]) -> tuple[Split, Any]:
    """A text to evaluate on, or prompts (a list, or a file's lines), each cut or padded on the left to one window."""
    context = schema.inputs[0].shape[0]
    if labelled:
        text = read_text(source, options.encoding, "FILE", warnings)
        return _windows([text], context + 1, schema, str(source), warnings), None
    import pyarrow as pa

    if isinstance(source, str | os.PathLike):
        source = read_text(source, options.encoding, "FILE", warnings).splitlines()
    prompts: list[Any] = [row.get(KEY) if isinstance(row, Mapping) else row for row in source]
    if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
        raise UsageError("Expected prompts: a list of strings, or a file with one on each line.")
    fill = next((char for char in "\n " if char in schema.vocabulary), UNKNOWN)
    ids = _encode("".join(prompt[-context:].rjust(context, fill) for prompt in prompts), schema.vocabulary)
    return Split({KEY: ids.reshape(-1, context).astype(np.int64)}), pa.table({KEY: prompts})


def _hold_out_end(text: str, test_from: int, options: TextOptions) -> tuple[list[str], str | None]:
    val_from = max(test_from - round(len(text) * options.split.val), 0)
    return [text[:val_from]], text[val_from:test_from] if options.split.val else None


def _fold(text: str, test_from: int, options: TextOptions) -> tuple[list[str], str | None]:
    """The training text on either side of the fold, and the fold, which is a stretch of whole windows.

    Neighbours overlap by one character, since a stretch's first character is only read and never predicted.
    """
    context = options.context
    windows = options.split.fold_range(max(test_from - 1, 0) // context, "windows of data.context characters")
    start, stop = windows.start * context, windows.stop * context
    sides = [text[: start + 1], text[stop:test_from]]
    return [side for side in sides if len(side) >= 2 * context] or [max(sides, key=len)], text[start : stop + 1]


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


def _windows(texts: Sequence[str], length: int, schema: Schema, where: str, warnings: list[str]) -> Split:
    """Windows that start every `context` characters. None spans two of the texts."""
    context = schema.inputs[0].shape[0]
    if (shortest := min(map(len, texts))) < length:
        raise UsageError(
            f"data.context: {where} has {shortest:,} characters, and needs {length:,}. "
            "Use a shorter context, a longer text or another data.split."
        )
    encoded = [_encode(text, schema.vocabulary) for text in texts]
    if unknown := sum(int((ids == 0).sum()) for ids in encoded):
        names = abbreviate(sorted(set().union(*texts) - set(schema.vocabulary[1:])))
        warnings.append(f"{where} has {unknown:,} characters that are not in the vocabulary ({names}).")
    windows = np.concatenate([sliding_window_view(ids, length)[::context] for ids in encoded])
    return Split({KEY: np.ascontiguousarray(windows)}, transform=RandomWindow(context))
