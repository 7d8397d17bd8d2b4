"""`runner evaluate`: scoring a stored model."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from runner.data.loader import Loader
from runner.data.schema import FittedData, Split, Target
from runner.datasets.custom import peek
from runner.datasets.new_data import NewDataset
from runner.datasets.options import parse_data
from runner.datasets.registry import load_split
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.model.input_changes import warn_of_arguments, warning_of_dataset_files
from runner.model.model import Model
from runner.model.origin import Origin
from runner.model.predictor import Predictor
from runner.model.preparation import build_task, find_aux_modules
from runner.model.stored import StoredModel
from runner.model.training_data import data_as_trained, note_if_trained_on
from runner.state.manager import StateDictSource
from runner.task import Batch
from runner.train import torch_settings
from runner.train.evaluation import Evaluator

log = logging.getLogger(__name__)

_LOSS_TOLERANCE = 0.01
"""The share by which another device, precision or batch size may round a loss."""


def evaluate(
    stored: StoredModel, predictor: Predictor, source: str | NewDataset | None = None, batch_size: int = 128
) -> dict[str, Any]:
    """The number of rows and the metrics of a stored model's predictor, on `source` or else on the test split."""
    model, options = predictor.model, parse_data(stored.description["data"])
    if stored.origin and (doubts := "; ".join(stored.origin.doubts)):
        log.warning("The weights of %s may belong to no single version of its code and data: %s.", stored.path, doubts)
    with predictor.code.running():
        if source is None:
            data = data_as_trained(stored, predictor.code, options, model.schema)
        else:
            with warning_of_dataset_files(predictor.code, stored.description, source):
                split = load_split(source, model.schema, options)
            if isinstance(source, str):
                note_if_trained_on(stored, options, source)
            data = FittedData(model.schema, split, test=split, first_examples=peek(split.rows) if split.collate else ())
        if data.test is None:
            raise UsageError(f"{stored.path} was trained without a test split. Name a FILE to score.")
        if data.first_examples:
            model.use_example(_with_seen_labels(data.example(), model.schema.target))
        warn_of_arguments(predictor.code, stored.description, "task")
        task = build_task(stored.description["task"], model)
        predictor.code.unversioned.warn_of_edited_classes([task, data.test.rows])
        for sentence in (lost := list(_lost_state(stored, {"loss": model.loss, "task": task}))):
            log.warning("%s", sentence)
        scores = _score(model, task, data.test, batch_size)
    if source is None and stored.origin and not lost:
        _compare_with_own_test(stored.origin, scores.get("loss"), batch_size, predictor.code.has_changes)
    return scores


def _with_seen_labels(batch: Batch, target: Target | None) -> Batch:
    """The model's checks use the training loss, which needs a target and knows no unseen label."""
    if target and target.key not in batch:
        raise UsageError(f"The new examples have no {target.key!r} to score against. `predict` needs none.")
    return batch | {target.key: batch[target.key].clamp_min(0)} if target and target.labels else batch


def _lost_state(stored: StoredModel, parts: dict[str, Any]) -> Iterator[str]:
    """A stored model is the module alone, so its loss and its task are as their constructors made them."""
    for name, part in parts.items():
        is_users = type(part).__module__.partition(".")[0] not in ("torch", "runner")
        if isinstance(part, nn.Module) and list(part.parameters()):
            yield f"The {name} has parameters of its own. A stored model lacks them, so they are untrained here."
        elif is_users and isinstance(part, StateDictSource) and _may_change(name, part.state_dict()):
            yield f"The {name} has state of its own. A stored model lacks whatever training has made of it."
    for target in stored.scheduled.targets:
        if target.partition(".")[0] in parts:
            yield f"A schedule set {target} in training. Here it has its value from the config."


def _may_change(part: str, state: Any) -> bool:
    """A subclass of one of torch's losses has its class weights in its state, and they come from the config."""
    fixed = {"weight", "pos_weight"} if part == "loss" else set()
    return bool(state.keys() - fixed) if isinstance(state, Mapping) else state is not None


def _compare_with_own_test(origin: Origin, loss: float | None, batch_size: int, is_explained: bool) -> None:
    """This notices whatever the model's score depends on and a stored model lacks.

    A difference `is_explained` if there has already been a warning of other code or files.
    """
    own, own_size = origin.test_loss, origin.eval_batch_size
    if own is None or loss is None or math.isclose(loss, own, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-4):
        return
    cause = "something that is not stored with the weights, such as an attribute that a callback sets"
    if own_size != batch_size:
        advice = f"add --batch-size {own_size}, as the run had" if own_size else "give --batch-size the run's"
        cause = f"the batch size, as a loss with random draws does ({advice}); or on {cause}"
    hint = "" if is_explained else f" Unless the code, the data or the weights file has changed, it depends on {cause}."
    log.warning("The run's own test gave a loss of %.4g, and this one gives %.4g.%s", own, loss, hint)


def _score(model: Model, task: Any, split: Split, batch_size: int) -> dict[str, Any]:
    aux_modules = find_aux_modules(model, task).to(model.device)
    evaluator = Evaluator(model.module, task, aux_modules, model.device, Distributed())
    with torch_settings.applied(model.device, deterministic=True, tf32=False):
        scores = evaluator(Loader(split, batch_size, device=model.device, shuffle=False))
    return {"rows": scores.rows, **scores.metrics}
