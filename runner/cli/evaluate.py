"""`runner evaluate`: scoring a stored model."""

import logging
import os
from typing import Any

from runner.data.loader import Loader
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.model.preparation import build_task, find_aux_modules
from runner.model.stored import load
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_data
from runner.rundir.json_files import read_json
from runner.train import backend
from runner.train.evaluation import Evaluator

log = logging.getLogger(__name__)

_BATCH_SIZE = 128


def evaluate(source: str, file: str | None = None, *, trust_code: bool = False) -> dict[str, Any]:
    """The number of rows and the metrics, on `file` or else on the test split."""
    predictor = load(source, trust_code=trust_code, device="auto")
    model, description = predictor.model, predictor.description
    options = parse_data(description["data"])
    if file is not None:
        split = load_split(file, model.schema, options)
    else:
        now = fingerprint_data(options.paths())
        then = (read_json(RunDirectory(source).fingerprints) or {}).get("data", {}) if os.path.isdir(source) else {}
        for path, fingerprint in now.items():
            if fingerprint is None or then.get(path, fingerprint) != fingerprint:
                problem = "is not here" if fingerprint is None else "has changed since training"
                raise UsageError(f"{path} {problem}, so the test split cannot be found again. Name a FILE to score.")
        if (test := load_data(options, model.schema).test) is None:
            raise UsageError(f"{source} was trained without a test split. Name a FILE to score.")
        split = test
    task = build_task(description["task"], model)
    aux_modules = find_aux_modules(model, task).to(model.device)
    for name, module in aux_modules.items():
        if list(module.parameters()):
            log.warning(
                "The %s has parameters of its own. A stored model lacks them, so they are untrained here.", name
            )
    evaluator = Evaluator(model.module, task, aux_modules, model.device, Distributed())
    with backend.torch_settings(model.device, deterministic=True, tf32=False):
        scores = evaluator(Loader(split, _BATCH_SIZE, device=model.device, shuffle=False))
    return {"rows": scores.rows, **scores.metrics}
