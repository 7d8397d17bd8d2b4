"""The package's entry points: load the training data, and encode new files or rows for a trained model.

Each kind of source is a module with `load` and `read`, imported only when it is used.
"""

import importlib
import logging
from types import ModuleType
from typing import Any

from runner.data.schema import FittedData, Schema, Split
from runner.datasets.options import DataOptions
from runner.urls import DOWNLOAD_IT, refuse_url

log = logging.getLogger(__name__)

_MODULES = {"table": "tabular.dataset", "arrays": "arrays.npy", "images": "images.folder"}


def load_data(
    options: DataOptions, schema: Schema | None = None, *, inherit: Schema | None = None, sampler: str | None = None
) -> FittedData:
    """Read, split, fit and encode: a pure function of the arguments and the files.

    With `schema`, nothing is fitted. `inherit` is the schema of the run being fine-tuned: only what it lacks is fitted.
    Under the `sampler` "large", a dataset of the user's may have more rows than can be listed.
    """
    return _module(options).load(options, schema, inherit, *([sampler] if options.kind == "custom" else []))


def load_split(source: Any, schema: Schema, options: DataOptions) -> Split:
    """Encode another file that has targets, or a `NewDataset`, to evaluate on."""
    return _read(source, schema, options, labelled=True)[0]


def read_inputs(source: Any, schema: Schema, options: DataOptions) -> tuple[Split, Any]:
    """Encode rows to predict, from a path or from Python. Also returns them as an Arrow table of text, or None."""
    return _read(source, schema, options, labelled=False)


def _read(source: Any, schema: Schema, options: DataOptions, labelled: bool) -> tuple[Split, Any]:
    refuse_url(source, "FILE", DOWNLOAD_IT)
    warnings: list[str] = []
    result = _module(options).read(source, schema, options, labelled, warnings)
    for warning in warnings:
        log.warning("%s", warning)
    return result


def _module(options: DataOptions) -> ModuleType:
    return importlib.import_module(f"runner.datasets.{_MODULES.get(options.kind, options.kind)}")
