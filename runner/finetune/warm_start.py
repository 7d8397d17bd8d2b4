"""`init.source`: what a new run takes over from another run, an export or a weights file. The source is only read."""

import glob
import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor, nn

from runner.config import Config, Job, StatePart
from runner.data.loader import Loader
from runner.data.schema import Schema
from runner.errors import UsageError
from runner.finetune.differences import (
    changed_inputs_by_group,
    changes_within,
    leave_out,
    leave_out_stale,
    other_code,
    without_hyperparameters,
)
from runner.finetune.model_changes import why_best_is_stale
from runner.finetune.parent import ParentState, is_checkpoint, read_history, read_named_checkpoint, read_newest
from runner.finetune.row_warnings import warn_if_export_had_other_data, warn_if_rows_shift, warn_if_splits_mix
from runner.hazards.inherited_best import SOURCE_BEST_KEY
from runner.hazards.mixed_source import MIXED_SOURCE_KEY, OTHER_CODE_KEY, other_code_at, warn_if_source_was_mixed
from runner.hazards.moved_rows import MOVED_ROWS_KEY
from runner.hazards.source_paths import warn_of_paths_in_source
from runner.mirror.reading import local_path, state_at
from runner.model.frozen_source import FrozenSource
from runner.model.origin import INHERITED_KEY, other_data_of_source
from runner.model.stored import is_export, read_export
from runner.overrides import format_value
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json
from runner.state.device_loading import DeviceLoadingWrapper
from runner.state.manager import StateManager
from runner.state.shards import Shard
from runner.state.weights import best_weights, load_weights, with_layer_versions
from runner.train.best import BestTracker
from runner.train.validation import Validation

log = logging.getLogger(__name__)

_LOADED_WITH_PROGRESS = ("meter", "metrics", "notes")
MONITOR_KEY = "source_monitor"
"""In provenance.json, `WarmStart.monitor`. A run that lacks it has kept its source's best weights under any monitor."""


@dataclass
class WarmStart:
    state: dict[str, Any]
    """The parts to load, by their names in the state manager."""
    weights: dict[str, Any]
    """The weights that these parts belong to, whether or not they are among them."""
    schema: Schema | None
    config: dict[str, Any] | None = None
    """That of the run whose state this is, if it is known."""
    new_config: dict[str, Any] = field(default_factory=dict)
    """That of the new run, to compare with."""
    has_other_files_or_code: bool = False
    """Whether a file that is an argument of the model, or any of the source's code, has changed since it was read."""
    fingerprint: dict[str, Any] | None = None
    """The `path`, `hash` and `step` of the checkpoint that was read, unless `init.step` chose it."""
    history: list[dict[str, Any]] = field(default_factory=list)
    """The lines of metrics that the new run's curves begin with."""
    monitor: list[Any] | None = None
    """The metric that picked the source's best weights, and its mode, if those are taken and the two are known."""
    best_was_kept: bool | None = None
    """In a replay, whether the run kept its source's best weights."""
    moved_rows: str | None = None
    """Why rows that the source trained on may be among the new run's validation or test rows, if they may."""
    mixed_source: str | None = None
    """The changes that the source was resumed across, within the steps that the new run goes on from."""
    other_code: list[str] = field(default_factory=list)
    """The names in which the new run's code is not what trained the step that it goes on from."""

    def load(self, config: Config, manager: StateManager, module: nn.Module, loader: Loader) -> None:
        init, state = config.init, dict(self.state)
        if "model" in state:
            load_inherited_weights(state.pop("model"), module, init.strict, loader.device)
        if _mismatches(self.weights, module.state_dict()):  # A fused optimizer would not notice a wrong shape.
            leave_out(state, ["optimizer", "ema", "best"], "the two models differ")
        if self.config is None and _lacks_parameters(state, module):
            leave_out(state, ["optimizer", "ema"], "it lacks parameters that now train")
        if self.config and "progress" in state:
            loaded = [name for name in get_args(StatePart) if name in self.state and name in manager.names]
            warn_if_rows_shift(self.config, config, state["progress"]["step"], loader, loaded)
        if init.parts != "all" and (absent := [name for name in state if name not in manager.names]):
            raise UsageError(f"init.parts: this run has no {absent[0]!r} to load into.")
        missing, unexpected = manager.load_state_dict(state, strict=False, only=state.keys() & manager.names)
        if left_out := ", ".join([*missing, *unexpected, *(name for name in state if name not in manager.names)]):
            log.info("init.source: only one of the two runs has %s, so that is left out.", left_out)
        if moved := sorted(_callback_classes(missing) & _callback_classes(unexpected)):
            log.warning(
                "init.source: %s has another place among the callbacks than it had there, so it starts without its "
                "state. Keep the source's callbacks in their order, and put new ones last.",
                " and ".join(moved),
            )
        parts = "whole state" if init.parts == "all" else ", ".join(init.parts)
        at_step = "" if init.step is None else f" at step {init.step}"
        if parts:
            log.info("Starting from the %s of %s%s.", parts, init.source, at_step)
        else:
            log.info("init.parts is empty, so none of the state of %s is loaded.", init.source)
        if init.step and "progress" not in state:
            log.info(
                "This run counts its own steps from 0. With init.parts=all it would go on from step %d.", init.step
            )

    def record(self, run: RunDirectory, monitor: str | None) -> dict[str, Any]:
        """For the new run's provenance, since its source may change or go. Call it once the run has its config."""
        best = self.state.get("best")
        return {
            MOVED_ROWS_KEY: self.moved_rows,
            INHERITED_KEY: other_data_of_source(run) if self.state else [],
            MIXED_SOURCE_KEY: self.mixed_source,
            OTHER_CODE_KEY: self.other_code,
            SOURCE_BEST_KEY: best and [best["step"], best["metrics"].get(monitor)],
            MONITOR_KEY: self.monitor,
        }

    def other_monitor(self, best: BestTracker) -> list[Any] | None:
        """The source's `monitor`, if it is not that of the new run."""
        return None if self.monitor == [best.monitor, best.mode] else self.monitor

    def check_best(self, validation: Validation) -> None:
        """After `load`, drop the best weights if they have another score here, or another metric has picked them.

        Every rank calls this. A plateau keeps its state, since stored branches were trained with it and must replay.
        """
        best = validation.best
        if not self.config or best.weights is None:
            return
        if self.other_monitor(best):
            cause: str | None = "the monitored metric or its mode differs"
        else:
            configs = self.config, self.new_config
            cause = why_best_is_stale(*configs, self.has_other_files_or_code, validation, self.best_was_kept)
        if cause:
            best.forget()
            log.info("init.source: its state of best is left out, because scores may not compare: %s.", cause)


def _callback_classes(state_names: Iterable[str]) -> set[str]:
    """A callback's state has a name such as callbacks.0-Norms."""
    return {name.partition("-")[2] for name in state_names if name.startswith("callbacks.")}


def source_path(job: Job, step: int | None = None) -> Path:
    """Of a URL, this fetches what is needed for the state at `step`, or else at `init.step`."""
    need = state_at(job.config.init.step if step is None else step)
    path = local_path(job.config.init.source or "", need, "init.source")
    if not path.exists():
        advice = "Give a run's directory, an export or a weights file."
        if "*" in str(path) and glob.glob(str(path)):
            advice = f"A shell does not expand * in an override, so write init.source=$(echo {path})."
        elif path.match("checkpoints/step-*") and RunDirectory(path.parent.parent).provenance.exists():
            advice = f"Name its run, {path.parent.parent}, and set init.step. A step that was not kept is replayed."
        raise UsageError(f"init.source: {path} does not exist. {advice}")
    if path.name == "checkpoints" and RunDirectory(path.parent).has_checkpoint():
        raise UsageError(f"init.source: name one of the checkpoints in {path}, or their run, {path.parent}.")
    return path


def from_stored(job: Job, lazy: bool = False) -> WarmStart:
    """The warm start from what `init.source` has on the disk. A run gives its newest checkpoint.

    With `lazy`, the tensors stay in their files where the format allows, for a run that has no room for all of them.
    """
    init, path = job.config.init, source_path(job)
    rebuild = FrozenSource(trusted=job.config.named_code())
    if is_checkpoint(path):
        return from_state(job, read_named_checkpoint(path, init.step, rebuild, lazy))
    if path.is_dir() and (parent := read_newest(RunDirectory(path), rebuild, lazy)):
        return from_state(job, parent, best=init.weights == "best")
    if RunDirectory(path).provenance.exists() and (init.parts != ["model"] or not RunDirectory(path).has_weights()):
        raise UsageError(f"init.source: {path} has no checkpoint. Set init.step, and the steps up to it are replayed.")
    if init.parts != ["model"]:
        raise UsageError(f"init.parts: {path} has no checkpoint, so it can give only [model]. Name a run's directory.")
    if path.is_dir():
        run, path = path, RunDirectory(path).weights / f"{init.weights}.safetensors"
        if not path.exists() and (others := sorted(path.parent.glob("*.safetensors"))):
            raise UsageError(f"init.weights: {run} has no checkpoint and no {path.name}. It has {others[0].name}.")
        if not path.exists():
            raise UsageError(f"init.source: {run} has no checkpoint and no weights. Is it a run that has trained?")
    if is_export(path):
        description, weights = read_export(path)
        moved_rows = warn_if_export_had_other_data(job, path, description)
        return WarmStart({"model": weights}, weights, inherited_schema(job, description), moved_rows=moved_rows)
    weights, model_json, moved_rows = load_weights(path, rebuild, lazy=lazy), None, None
    if owner := _run_of_weights(path):
        model_json = read_json(owner.model)
        moved_rows = warn_if_splits_mix(job, owner)
    return WarmStart({"model": weights}, weights, inherited_schema(job, model_json), moved_rows=moved_rows)


def _run_of_weights(file: Path) -> RunDirectory | None:
    """The run whose weights/ holds the file. A project may have a weights/, a config.yaml and a model.json too."""
    if file.parent.name != "weights":
        return None
    run = RunDirectory(file.parent.parent)
    schema = (read_json(run.model) or {}).get("schema")
    return run if run.provenance.exists() or (isinstance(schema, dict) and "inputs" in schema) else None


def from_state(job: Job, parent: ParentState, best: bool = False) -> WarmStart:
    """The parts that `init.parts` names. With `best`, the model gets the best weights up to that state."""
    init, run, stored = job.config.init, parent.run, parent.state
    parts = [name for name in get_args(StatePart) if name in stored]
    names = parts if init.parts == "all" else list(init.parts)
    if absent := [name for name in names if name not in parts]:
        raise UsageError(f"init.parts: {run} has no {' or '.join(map(repr, absent))}. It has {format_value(parts)}.")
    state = {name: stored[name] for name in (*names, *(_LOADED_WITH_PROGRESS if "progress" in names else ()))}
    # An optimizer's state belongs to the last weights, whichever scored best.
    if "model" in state and best and "optimizer" not in state:
        state["model"] = best_weights(stored)
    if "optimizer" in state:
        state["optimizer"] = without_hyperparameters(state["optimizer"], job, parent)
    if "progress" in state:
        state["progress"] = state["progress"] | {"ended": None}
    mixed_source = changes_within(parent) if "progress" in state else None
    warn_if_source_was_mixed(run, mixed_source)
    inputs = changed_inputs_by_group(job, run)
    leave_out_stale(state, job, parent, inputs)
    warn_of_paths_in_source(state, run, "the new run")
    moved_rows = warn_if_splits_mix(job, run) if names else None
    warm_start = WarmStart(state, stored["model"], inherited_schema(job, stored), run.read_config_fast(), job.raw)
    differing = other_code(job, parent) if "best" in state or "progress" in state else []
    warm_start.has_other_files_or_code = "model" in inputs or bool(differing)
    warm_start.moved_rows, warm_start.mixed_source = moved_rows, mixed_source
    if "best" in state and "monitor_mode" in (result := run.read_result() or {}):
        warm_start.monitor = [result.get("monitor"), result["monitor_mode"]]
    if "progress" in state and "model" in state:
        warm_start.other_code = sorted({*differing, *other_code_at(run, parent.step)})
    if init.step is None and parent.fingerprint:
        warm_start.fingerprint = {"path": os.path.normpath(init.source or ""), **parent.fingerprint}
    if init.step is not None and "progress" in state:
        warm_start.history = [line for line in read_history(run, warn=True) if line["step"] <= parent.step]
    return warm_start


def inherited_schema(job: Job, stored: dict[str, Any] | None) -> Schema | None:
    """The schema in a source's checkpoint or description. Its fields may import only what the new config names."""
    schema = Schema.from_dict(stored["schema"]) if stored and stored.get("schema") else None
    if schema and not set(schema.named_code()) <= set(job.config.named_code()):
        log.warning("init.source: its fields name code that this config does not, so they are fitted anew.")
        return None
    return schema


def _lacks_parameters(state: dict[str, Any], module: nn.Module) -> bool:
    """Without the source's config, only its state can show that some parameters were frozen."""
    trainable = {name for name, param in module.named_parameters() if param.requires_grad}
    optimized = {name for saved in state.get("optimizer", {}).values() for name in saved["state"]}
    return any(names and trainable - names for names in (optimized, set(state.get("ema", {}).get("sums", ()))))


def _mismatches(source: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    found = {key: "not in the source" for key in own if key not in source}
    for key, value in source.items():
        if key not in own:
            found[key] = "not in this model"
        elif isinstance(value, Tensor | Shard) and isinstance(own[key], Tensor) and value.shape != own[key].shape:
            found[key] = f"{list(value.shape)} in the source, {list(own[key].shape)} here"
    return found


def _with_tied_names(source: dict[str, Any], module: nn.Module) -> dict[str, Any]:
    """safetensors and Hugging Face store a tied tensor under only one of its names."""
    own = {name: value for name, value in module.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    stored = {id(tensor): source[name] for name, tensor in own.items() if name in source}
    return {name: stored[id(tensor)] for name, tensor in own.items() if id(tensor) in stored} | source


def load_inherited_weights(
    source: dict[str, Any], module: nn.Module, strict: bool, device: torch.device | str = "cpu"
) -> None:
    stored, source = source, _with_tied_names(source, module)
    mismatches = _mismatches(source, module.state_dict())
    listing = "".join(f"\n  {key}: {reason}" for key, reason in mismatches.items())
    matching = {key: value for key, value in source.items() if key not in mismatches}
    if source and not matching:
        raise UsageError(f"init.source: none of its weights fit this model.{listing}")
    if mismatches and strict:
        raise UsageError(f"init.source: some weights do not fit. With init.strict=false they are skipped.{listing}")
    if mismatches:
        log.info("init.source: these weights are skipped:%s", listing)
    matching = with_layer_versions(matching, stored)
    DeviceLoadingWrapper(module, torch.device(device)).load_state_dict(matching, strict=False)
