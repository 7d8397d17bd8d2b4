"""Predicting labels, numbers or text with a trained model."""

import contextlib
import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from runner.data.loader import Loader
from runner.data.schema import Split
from runner.datasets.new_data import NewDataset, reused_options
from runner.datasets.options import CustomOptions, DataOptions, parse_data
from runner.datasets.parts.files import split_glob, table_files
from runner.datasets.registry import read_inputs
from runner.errors import RunError, UsageError, explain_write_errors
from runner.model.dry_run import dry_run_mode
from runner.model.generation import continue_text
from runner.model.input_changes import warn_of_arguments, warning_of_dataset_files
from runner.model.model import Model
from runner.model.model_code import ModelCode
from runner.model.predict_step import has_predict_step, predict_by_task
from runner.model.predictions import PREDICT_STEP_HINT, prediction_columns, prediction_rows
from runner.state.device_loading import DeviceLoadingWrapper
from runner.state.tf32 import using_tf32
from runner.urls import UPLOAD_IT, refuse_url

log = logging.getLogger(__name__)

_MAX_ROWS, _MAX_VALUES = 128, 2**16
"""A batch has at most this many rows and input values. Its size is the largest power of two that fits."""


class Predictor:
    """What `runner.load` returns. `description` is the content of the run's `model.json`."""

    def __init__(self, model: Model, description: dict[str, Any], code: ModelCode) -> None:
        self.model, self.description, self.code = model, description, code

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Replace the module's weights, with those of another step of its run, say."""
        with self.code.running():
            try:
                DeviceLoadingWrapper(self.model.module, self.model.device).load_state_dict(weights)
            except RuntimeError as error:
                problem = f"{self.code.path}: the weights do not fit the model. Has its code changed? {error}"
                raise self.code.with_advice(problem) from error

    def predict(self, rows: Any) -> list[dict[str, Any]]:
        """`rows` is a path or Python rows. Each gets a dict with `prediction`, and a classifier's `probabilities`."""
        if isinstance(rows, list | tuple) and not rows:
            return []
        values, _ = self._run(rows)
        return values if isinstance(values, list) else prediction_rows(self.model.schema.target, *values)

    def write_predictions(self, file: str | Path | NewDataset, out: str | Path) -> int:
        """Write `file`'s own columns and the predictions as CSV. Returns the number of rows."""
        import pyarrow as pa

        from runner.model.csv_output import write_csv

        with writing(Path(out), _input_files(file, parse_data(self.description["data"]))):
            with self._refusing_if_read(Path(out)):
                values, table = self._run(file)
            target = self.model.schema.target
            cells = _as_columns(values) if isinstance(values, list) else prediction_columns(target, *values)
            added = {name: pa.array(column) for name, column in cells.items()}
            names, columns = (table.column_names, table.columns) if table is not None else ([], [])
            write_csv(Path(out), [*_rename_clashes(names, added), *added], [*columns, *added.values()])
        self._warn_if_part(Path(out), file)
        return len(next(iter(added.values())))

    @contextlib.contextmanager
    def _refusing_if_read(self, out: Path) -> Iterator[None]:
        """The user's dataset may read more than its arguments show, such as every file in a folder."""
        if not out.exists():
            yield
            return
        with (watch := self.code.watch_of(out)).watching():
            yield
        if watch.has_read(str(out)):
            raise _would_lose_input(out)

    def _warn_if_part(self, out: Path, file: str | Path | NewDataset) -> None:
        options = parse_data(self.description["data"])
        for path in [str(file), *options.paths()] if options.kind == "table" else ():
            if split_glob(path) and out.resolve() in map(Path.resolve, table_files(path)):
                return log.warning("%s now counts as a part of %s. Move it before that table is read again.", out, path)

    def _run(self, source: Any) -> tuple[tuple[np.ndarray, np.ndarray] | list[dict[str, Any]], Any]:
        """The outputs, decoded and raw, or else a finished dict for each row; and the source's own columns."""
        model, target = self.model, self.model.schema.target
        # cuDNN uses TF32 by default, but the run's metrics were computed without it.
        no_tf32 = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
        with (
            self.code.running(),
            dry_run_mode(model.module, model.device),
            using_tf32(False) if model.device.type == "cuda" else contextlib.nullcontext(),
            no_tf32 if model.device.type == "cuda" else contextlib.nullcontext(),
        ):
            with warning_of_dataset_files(self.code, self.description, source):
                split, table = read_inputs(source, model.schema, parse_data(self.description["data"]))
            if target and target.kind == "sequence":
                model.check()
                prompts = table.column(0).to_pylist()
                return [{"prediction": continue_text(model, model.module, prompt)} for prompt in prompts], table
            if has_predict_step(task := self.description["task"]):
                warn_of_arguments(self.code, self.description, "task")
                loader = Loader(split, self._batch_size(), device=model.device, shuffle=False)
                return predict_by_task(task, model, loader), table
            output = _joined(list(self._outputs(split)))
        output = output.double() if output.is_floating_point() else output
        values = model.decode(output)
        if (bad_rows := (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()).numel():
            raise RunError(
                f"The model gives NaN or infinity for {len(bad_rows):,} rows, "
                f"the first being row {int(bad_rows[0]) + 1}. Check their values, and whether training diverged."
            )
        return (values.numpy(), output.numpy()), table

    def _batch_size(self) -> int:
        values = sum(math.prod(input.shape) for input in self.model.schema.inputs)
        return min(_MAX_ROWS, 1 << max(_MAX_VALUES // max(values, 1), 1).bit_length() - 1)

    def _outputs(self, split: Split) -> Iterator[Tensor]:
        """Rounding depends on the batch size, so short batches are padded to full size by repeating their last row."""
        model, size = self.model, self._batch_size()
        for position, batch, rows in Loader(split, size, device=model.device, shuffle=False).one_pass():
            # The loader's last batch can be one row longer than the others, and is then cut in two.
            starts = range(0, rows, size) if rows != size and _has_rows(batch, rows) else ()
            indices = [[min(row, rows - 1) for row in range(start, start + size)] for start in starts]
            first = _take(batch, indices[0]) if indices else batch
            if position == 0 and not isinstance(output := model.check(first), Tensor):
                problem = f"model: to predict, it must give a tensor, not a {type(output).__name__}."
                raise UsageError(f"{problem} {PREDICT_STEP_HINT}")
            outputs = [model.output(model.module, _take(batch, index)) for index in indices]
            if outputs and all(len(output) == size for output in outputs):
                yield torch.cat(outputs)[:rows].cpu()
            else:
                yield model.output(model.module, batch)[:rows].cpu()


def _joined(outputs: list[Tensor]) -> Tensor:
    if not outputs:
        raise UsageError("There are no rows to read.")
    if len({output.shape[1:] for output in outputs}) > 1:
        raise UsageError(
            f"model: its outputs differ in shape between batches, so they make no table. {PREDICT_STEP_HINT}"
        )
    return torch.cat(outputs)


def _as_columns(rows: list[dict[str, Any]]) -> dict[str, list[str | None]]:
    """A column for each key. What is not text is written as JSON."""

    def cell(value: Any) -> str | None:
        return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

    names = dict.fromkeys(name for row in rows for name in row) or ["prediction"]
    return {str(name): [cell(row.get(name)) for row in rows] for name in names}


def _has_rows(column: Any, rows: int) -> bool:
    """Only the collate function knows where the rows are in an object, or in the joined nodes of several graphs."""
    if isinstance(column, dict):
        return all(_has_rows(part, rows) for part in column.values())
    if isinstance(column, Tensor | np.ndarray):
        return column.shape[:1] == (rows,)
    return isinstance(column, Sequence) and not isinstance(column, PackedSequence) and len(column) == rows


def _take(column: Any, index: list[int]) -> Any:
    if isinstance(column, dict):
        return {key: _take(value, index) for key, value in column.items()}
    return column[index] if isinstance(column, Tensor) else [column[row] for row in index]


def _rename_clashes(names: list[str], added: Iterable[str]) -> Iterator[str]:
    """The input's column names, with a prefix on those that clash with an added column."""
    clashing, taken = set(added), {*names, *added}
    for name in names:
        new = name
        while name in clashing and new in taken:
            new = f"input_{new}"
        if new != name:
            log.info("The input's column %r is written as %r.", name, new)
        taken.add(new)
        yield new


def _input_files(file: str | Path | NewDataset, options: DataOptions) -> Iterator[Path]:
    """The user's dataset may read all that a glob matches, and not only a table's parts."""
    if isinstance(options, CustomOptions) and not isinstance(file, NewDataset):
        yield from map(Path, NewDataset(reused_options(options, file)).paths())  # A vocabulary, say.
        file = NewDataset({"path": str(file)})
    for path in file.paths() if isinstance(file, NewDataset) else [str(file)]:
        yield from table_files(path)


@contextlib.contextmanager
def writing(out: Path, sources: Iterable[Path]) -> Iterator[None]:
    """Refuse an output that would replace one of its sources, make its folder, and explain a failure to write."""
    refuse_url(out, "--out", UPLOAD_IT)
    if out.is_dir():
        raise UsageError(f"--out: {out} is a directory. Name a file.")
    if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
        raise _would_lose_input(out)
    with explain_write_errors(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        yield


def _would_lose_input(out: Path) -> UsageError:
    return UsageError(f"--out: {out} is also an input, and would be lost. Name another file.")
