"""`init.source`: what a new run takes over from another run, an export or a weights file. The source is only read."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from torch import Tensor, nn

from runner.config import Config, Job, StatePart
from runner.data.schema import Schema
from runner.errors import UsageError
from runner.model.stored import is_export, read_export
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import canonical
from runner.rundir.json_files import read_json
from runner.state.checkpoints import Checkpoints
from runner.state.manager import StateManager
from runner.state.weights import load_weights

log = logging.getLogger(__name__)

_LOADED_WITH_PROGRESS = ("meter", "metrics", "notes")


@dataclass
class WarmStart:
    state: dict[str, Any]
    """The parts to load, by their names in the state manager."""
    weights: dict[str, Any]
    """The weights that these parts belong to, whether or not they are among them."""
    schema: Schema | None


def read_warm_start(job: Job) -> WarmStart | None:
    if job.config.init.source is None:
        return None
    state, weights, stored_schema = _read_source(job, Path(os.path.expanduser(job.config.init.source)))
    schema = Schema.from_dict(stored_schema) if stored_schema else None
    if schema and not set(schema.named_code()) <= set(job.config.named_code()):
        log.warning("init.source: its fields name code that this config does not, so they are fitted anew.")
        schema = None
    return WarmStart(state, weights, schema)


def _read_source(job: Job, path: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any] | None]:
    init, run = job.config.init, RunDirectory(path)
    if not path.exists():
        raise UsageError(f"init.source: {path} does not exist. Give a run's directory, an export or a weights file.")
    if path.is_dir() and (found := Checkpoints(run.checkpoints).load(repair=False)):
        return _chosen_parts(job, run, found[1]), found[1]["model"], found[1]["schema"]
    if init.parts != ["model"]:
        raise UsageError(f"init.parts: {path} has no checkpoint, so it can give only [model]. Name a run's directory.")
    if path.is_dir():
        path = run.weights / f"{init.weights}.safetensors"
        if not path.exists():
            raise UsageError(f"init.source: {run} has no checkpoint and no weights. Is it a run that has trained?")
    if is_export(path):
        description, weights = read_export(path)
        return {"model": weights}, weights, description["schema"]
    # A file in a run's weights/ has its schema in that run's model.json.
    model_json = read_json(RunDirectory(path.parent.parent).model) if path.parent.name == "weights" else None
    weights = load_weights(path)
    return {"model": weights}, weights, (model_json or {}).get("schema")


def _chosen_parts(job: Job, run: RunDirectory, stored: dict[str, Any]) -> dict[str, Any]:
    init = job.config.init
    names = [name for name in get_args(StatePart) if name in stored] if init.parts == "all" else list(init.parts)
    for name in names:
        if name not in stored:
            raise UsageError(f"init.parts: {run} has no {name!r}.")
    state = {name: stored[name] for name in (*names, *(_LOADED_WITH_PROGRESS if "progress" in names else ()))}
    # An optimizer's state belongs to the last weights, whichever scored best.
    if "model" in state and init.weights == "best" and "optimizer" not in state:
        state["model"] = stored["best"]["weights"] or stored["model"]
    if "optimizer" in state:  # Without their groups, the optimizers keep the new config's hyperparameters.
        state["optimizer"] = {name: saved | {"groups": []} for name, saved in state["optimizer"].items()}
    if "progress" in state:
        state["progress"] = state["progress"] | {"ended": None}
    _leave_out_stale(state, job, run.read_config_fast() or {})
    return state


def _leave_out_stale(state: dict[str, Any], job: Job, old: dict[str, Any]) -> None:
    """Drop the parts that only have a meaning under the old config."""

    def changed(key: str) -> bool:
        return canonical(old.get(key), key) != canonical(job.raw.get(key), key)

    if changed("data"):
        _leave_out(state, ["loader"], "the data differs")
    if changed("data") or changed("loss"):  # Class weights, say, are part of a loss's state.
        _leave_out(state, ["loss"], "the data or the loss differs")
    if changed("data") or changed("loss") or changed("task"):
        _leave_out(state, ["best"], "scores on other data, or of another loss or task, do not compare")
        for schedule in state.get("scheduler", {}).values():
            schedule.pop("kind", None)  # A plateau's state is such a score. Without its kind, it is not loaded.
    if old.get("optimizer", {}).get("_target_") != job.config.optimizer.get("_target_"):
        _leave_out(state, ["optimizer"], "the optimizer is of another class")
    if not set(old.get("init", {}).get("freeze", ())) <= set(job.config.init.freeze):
        _leave_out(state, ["optimizer", "ema"], "parameters that were frozen may now train")


def _leave_out(state: dict[str, Any], names: list[str], reason: str) -> None:
    if dropped := [name for name in names if state.pop(name, None)]:
        log.info("init.source: its state of %s is left out, because %s.", " and ".join(dropped), reason)


def load_warm_start(warm_start: WarmStart, config: Config, manager: StateManager, module: nn.Module) -> None:
    init, state = config.init, dict(warm_start.state)
    if "model" in state:
        load_inherited_weights(state.pop("model"), module, init.strict)
    if _mismatches(warm_start.weights, module.state_dict()):  # A fused optimizer would not notice a wrong shape.
        _leave_out(state, ["optimizer", "ema", "best"], "the two models differ")
    if init.parts != "all" and (absent := [name for name in state if name not in manager.names]):
        raise UsageError(f"init.parts: this run has no {absent[0]!r} to load into.")
    missing, unexpected = manager.load_state_dict(state, strict=False, only=state.keys() & manager.names)
    if left_out := ", ".join([*missing, *unexpected, *(name for name in state if name not in manager.names)]):
        log.info("init.source: only one of the two runs has %s, so that is left out.", left_out)
    log.info(
        "Starting from the %s of %s.", "whole state" if init.parts == "all" else ", ".join(init.parts), init.source
    )


def _mismatches(source: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    found = {key: "not in the source" for key in own if key not in source}
    for key, value in source.items():
        if key not in own:
            found[key] = "not in this model"
        elif isinstance(value, Tensor) and value.shape != own[key].shape:
            found[key] = f"{list(value.shape)} in the source, {list(own[key].shape)} here"
    return found


def load_inherited_weights(source: dict[str, Any], module: nn.Module, strict: bool) -> None:
    mismatches = _mismatches(source, module.state_dict())
    listing = "".join(f"\n  {key}: {reason}" for key, reason in mismatches.items())
    matching = {key: value for key, value in source.items() if key not in mismatches}
    if source and not matching:
        raise UsageError(f"init.source: none of its weights fit this model.{listing}")
    if mismatches and strict:
        raise UsageError(f"init.source: some weights do not fit. With init.strict=false they are skipped.{listing}")
    if mismatches:
        log.info("init.source: these weights are skipped:%s", listing)
    module.load_state_dict(matching, strict=False)
