"""Opening and exporting a trained model, from a run's directory or from an export."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from runner import imports
from runner.checkpoint_names import step_in_name
from runner.data.devices import choose_device
from runner.data.schema import Schema
from runner.errors import UsageError
from runner.hazards.inherited_best import note_if_best_is_inherited
from runner.hazards.mixed_source import doubt_of_first_step
from runner.mirror.reading import BEST_WEIGHTS, local_path
from runner.model.description import describe_model, named_code, with_exact_values
from runner.model.export_file import is_export, read_export, write_export
from runner.model.frozen_source import FrozenSource
from runner.model.input_changes import warn_of_arguments
from runner.model.lost_keys import lost_keys, warn_of_lost_keys
from runner.model.model import build_model
from runner.model.model_code import ModelCode
from runner.model.options import parse_model
from runner.model.origin import Origin
from runner.model.predictor import Predictor, writing
from runner.model.recovery import Recovery
from runner.model.scheduled_values import ScheduledValues
from runner.model.views import DESCRIPTION
from runner.objects.nodes import LOOKUP
from runner.rundir.directory import RunDirectory
from runner.rundir.trust import require_trust, trusting_code
from runner.seeds import derive_seed
from runner.state.rng import fork_rng, seed_all
from runner.urls import is_url

__all__ = ["StoredModel", "describe_model", "export", "is_export", "load", "named_code", "read_export"]

log = logging.getLogger(__name__)


class ModelAtStep(NamedTuple):
    """What takes the place of a run's best weights, which the run then need not have."""

    weights: dict[str, Any]
    scheduled: dict[str, float] | None
    run: RunDirectory
    """The one that trained them. Before a branch's first step, that is its source, which may have another model."""
    step: int
    is_best: bool
    """Whether they were the run's best weights at this step. If they stayed so, its test has scored them."""
    was_replayed: bool = False


@dataclass(frozen=True)
class StoredModel:
    """What a run or an export holds, once it has been checked. No code that it names has been imported."""

    path: Path
    description: dict[str, Any]
    weights: dict[str, Any]
    origin: Origin | None
    scheduled: ScheduledValues

    @classmethod
    def read(cls, path: str | Path, at_step: ModelAtStep | None = None, *, stored_code: bool = False) -> Self:
        run = RunDirectory(path := at_step.run.path if at_step else local_path(path, BEST_WEIGHTS, "RUN"))
        if not path.is_dir():
            return cls(path, *read_export(path), Origin.read(path), ScheduledValues.of_export(path))
        if not run.model.is_file() and not run.config.is_file() and not run.has_checkpoint():
            raise UsageError(f"{path} is not a run directory: it has no {DESCRIPTION}. {_how_to_name_a_run(path)}")
        recovery = Recovery(run, FrozenSource(stored_code=stored_code))
        scheduled = ScheduledValues.of_run(run)
        weights, values = (at_step.weights, at_step.scheduled) if at_step else recovery.read_best(scheduled.sets_model)
        description, origin = with_exact_values(recovery.read(DESCRIPTION), run.read_any_config()), Origin.read(path)
        if not (at_step and at_step.was_replayed):  # A replay has warned already.
            warn_of_lost_keys(run, description)
        if origin and at_step:
            was_tested = at_step.is_best and at_step.step == recovery.result.get("best_step")
            origin = replace(origin, test_loss=origin.test_loss if was_tested else None).at_step(run, at_step.step)
        return cls(path, description, weights, origin, scheduled.with_values(values, run))

    def explain_best_weights(self, source: str | Path) -> None:
        """Say if a run's best weights are unfinished, or its source's. `source` is their path or URL."""
        result = RunDirectory(self.path).read_result() if self.path.is_dir() else None
        run = source if is_url(source) else self.path
        if result and result.get("reason") == "diverged":
            log.info("%s diverged at step %s, so these are its best weights from before that.", run, result.get("step"))
        elif result and result["status"] != "finished":
            log.info("%s has not finished, so these are its best weights so far.", run)
        elif result:
            note_if_best_is_inherited(RunDirectory(self.path), result)

    def build(self, device: torch.device, *, trust_code: bool = False, stored_code: bool = False) -> Predictor:
        description, names = self.description, named_code(self.description)
        code = ModelCode(self.path, names, self.origin, stored_code)
        if names and not trust_code and not self.path.is_dir():
            raise UsageError(
                f"{self.path} names Python code, which opening it would run: {', '.join(map(repr, names))}. "
                "If you trust its sender, add --trust-code, or trust_code=True in Python."
            )
        require_trust(self.path, names, stored_code=stored_code)
        task_code = list(imports.named_code(description["task"]))  # `predict` goes without it.
        is_passed = description["model"].get("_target_") == LOOKUP
        code.warn_of_changes(unimported=task_code, passed=description["model"] if is_passed else None)
        warn_of_arguments(code, description, "model", "loss")
        with code.running(), fork_rng(torch.device("cpu")):
            if not is_passed:
                code.warn_of_inexact_copy()
            schema, options = Schema.from_dict(description["schema"]), parse_model(description["model"])
            if self.origin and self.origin.seed is not None:
                seed_all(derive_seed(self.origin.seed, "init"), devices=False)
            try:
                model = build_model(options, description["loss"], schema, None, initialize=False)
            except UsageError as error:
                raise code.with_advice(str(error)) from error
            code.unversioned.warn_of_edited_classes([*model.module.modules(), model.loss])
            predictor = Predictor(model.to(device), description, code)
            predictor.load_weights(self.weights)
            self.scheduled.apply(model.module, self.path)
            model.to(device).module.eval()
        return predictor


def _how_to_name_a_run(path: Path) -> str:
    if path.parent.name == "checkpoints" and (step := step_in_name(path.name)) is not None:
        return f"To use that checkpoint on the command line, name {path.parent.parent} and add --step {step}."
    return "`python -m runner list` shows runs."


def load(
    path: str | Path, *, trust_code: bool = False, device: str | torch.device = "cpu", stored_code: bool = False
) -> Predictor:
    """The best weights of a run directory, or an export. Either may be given by its URL in an object store.

    An export, or a run from a store, needs `trust_code` if it names Python code.
    With `stored_code`, a run's model is built from the run's own copy of the code, and not from the project's files.
    """
    device = choose_device(device) if isinstance(device, str) else device
    with trusting_code(trust_code):
        stored = StoredModel.read(path, stored_code=stored_code)
        predictor = stored.build(device, trust_code=trust_code, stored_code=stored_code)
    predictor.code.attach_to(predictor.model.module)
    return predictor


def export(
    source: str | Path,
    out: str | Path,
    *,
    format: str | None = None,
    trust_code: bool = False,
    stored_code: bool = False,
    at_step: ModelAtStep | None = None,
) -> None:
    """Write a run's or an export's model. By default that is ONNX if `out` ends in .onnx, and safetensors otherwise."""
    if format != "huggingface" and str(out).endswith("/"):
        raise UsageError(f"--out: {out} names a folder. Name a file, or add --format huggingface.")
    stored = StoredModel.read(source, at_step, stored_code=stored_code)
    if at_step is None:
        stored.explain_best_weights(source)
    source, out = stored.path, Path(out)
    if format == "huggingface":
        from runner.model.huggingface.export import check_folder, write_huggingface

        check_folder(out)
        predictor = stored.build(torch.device("cpu"), trust_code=trust_code, stored_code=stored_code)
        with predictor.code.running(), fork_rng(torch.device("cpu")):
            write_huggingface(predictor.model, stored.description, out)
        return
    sources = [source / DESCRIPTION, *source.glob("weights/*")] if source.is_dir() else [source]
    if format == "onnx" or (format is None and out.suffix.lower() == ".onnx"):
        from runner.model.onnx_export import write_onnx

        with writing(out, sources):
            predictor = stored.build(torch.device("cpu"), trust_code=trust_code, stored_code=stored_code)
            with predictor.code.running():
                write_onnx(predictor.model, out)
        return
    names = named_code(stored.description)
    code = ModelCode(source, names, stored.origin, stored_code)
    code.warn_of_changes(unimported=names)
    warn_of_arguments(code, stored.description, "model", "loss")
    if LOOKUP in names:
        log.info("The run was given Python objects. If the model is one, the export opens only where that was passed.")
    elif names:
        earlier_code = stored.origin and stored.origin.earlier_code
        where = f", which is in {earlier_code or RunDirectory(source).code}" if stored_code or earlier_code else ""
        log.info("The export names %s. Whoever opens it needs that code%s, and --trust-code.", ", ".join(names), where)
    origin = stored.origin and replace(stored.origin, doubts=[*stored.origin.doubts, *_export_doubts(stored, at_step)])
    with writing(out, sources):
        write_export(out, stored.description, stored.weights, origin, stored.scheduled)


def _export_doubts(stored: StoredModel, at_step: ModelAtStep | None) -> Iterator[str]:
    """What only the run's directory can tell, so that the export has to record it."""
    if at_step and (doubt := doubt_of_first_step(at_step.run, at_step.step)):
        yield f"the run {doubt}"
    if stored.path.is_dir() and (mappings := lost_keys(RunDirectory(stored.path), stored.description)):
        yield f"the run's config.yaml was not intact at the export, so the keys of {mappings} are taken as strings"
