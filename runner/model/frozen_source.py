"""Rebuilding a run's lost frozen tensors from where they came from. A tensor is taken only if its hash agrees."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.checkpoint_names import MANIFEST
from runner.data.devices import named_tensors
from runner.data.schema import Schema
from runner.errors import RunError, UsageError, first_line
from runner.frozen.writing import FrozenWriter, sha256_of
from runner.mirror.reading import local_path, state_at
from runner.model.description import describe_model, named_code
from runner.model.model import build_model
from runner.model.model_code import ModelCode
from runner.model.options import parse_model
from runner.model.origin import MAX_ANCESTORS, Origin
from runner.model.preparation import build_task, find_aux_modules
from runner.rundir.directory import RunDirectory, owning_run
from runner.rundir.json_files import read_json
from runner.rundir.trust import require_trust
from runner.seeds import derive_seed
from runner.state.checkpoints import Checkpoints, LazyCheckpoints, read_checkpoint_with_refs
from runner.state.codec import is_dense
from runner.state.frozen_files import FrozenRef, folder_for
from runner.state.frozen_refs import describe_lost_tensors, read_frozen
from runner.state.manifest import DamagedCheckpoint
from runner.state.rng import fork_rng, seed_all
from runner.state.tensor_file import DTYPES_BY_NAME
from runner.state.weights import load_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FrozenSource:
    """A `Rebuild` for the frozen/ folder of any run."""

    write: bool = False
    """Whether to put the tensors back into the folder. A mere reader of the run changes nothing."""
    replay: Callable[[Path, int], Any] | None = None
    """Gives a run's state at a step that has no checkpoint."""
    trusted: Collection[str] | None = None
    """If given, the model is built only if it names no other code."""
    stored_code: bool = False

    def checkpoints(self, run: RunDirectory, lazy: bool = False) -> Checkpoints:
        return (LazyCheckpoints if lazy else Checkpoints)(run.checkpoints, rebuild=self)

    def __call__(self, folder: Path, lost: Collection[FrozenRef]) -> dict[str, Tensor]:
        run, problem = RunDirectory(folder.parent), describe_lost_tensors(folder, lost)
        found: dict[str, Tensor] = {}
        used: list[str] = []
        outcomes = []
        for source, states in self._sources(run, lost, MAX_ANCESTORS):
            before = len(found)
            try:
                if _gather(lost, states, found):
                    self._report(folder, problem, [*used, source], {ref: found[ref.sha256] for ref in lost})
                    return found
                outcomes.append(f"{source}: the hash does not agree")
            except Exception as error:  # The user's constructor may raise anything, and another source may do.
                outcomes.append(f"{source}: {first_line(error) or type(error).__name__}")
            used += [source] * (len(found) > before)
        tried = "".join(f"\n  {outcome}" for outcome in outcomes) or f"\n  {run} has no config to tell of a source"
        raise RunError(
            f"{describe_lost_tensors(folder, [ref for ref in lost if ref.sha256 not in found])}. "
            f"It cannot be rebuilt from its source:{tried}\nNothing was changed. Restore or copy the folder {folder}, "
            "or bring back the source as it was when the run began, or train again with run.resume=restart."
        )

    def _report(self, folder: Path, problem: str, sources: list[str], tensors: Mapping[FrozenRef, Tensor]) -> None:
        advice = " Run its training command again to repair it."
        if self.write:
            try:
                FrozenWriter(folder).store(tensors)
                advice = ""
            except RunError as error:
                advice = f" {error}"
        log.warning("%s. It was rebuilt from %s, and the hash agrees.%s", problem, " and ".join(sources), advice)

    def _sources(
        self, run: RunDirectory, lost: Collection[FrozenRef], ancestors: int
    ) -> Iterator[tuple[str, Iterator[Any]]]:
        """Each source's description and its states. A state is read only when it is asked for."""
        if not (config := run.read_any_config()):
            return
        init = config.get("init") or {}
        if named := init.get("source"):
            source = Path(named)
            # A source that cannot be fetched is reported later, as one that fails.
            with contextlib.suppress(RunError, UsageError):
                source = local_path(named, state_at(init.get("step")), "init.source")
            yield f"init.source ({named})", _stored_states(source, init.get("step"), lost)
        yield f"the model that the config of {run} builds", self._initial_states(run, config)
        yield f"the checkpoints of {run}", _checkpoint_states(run)  # One may have been saved with `always`.
        if named and self.replay and init.get("step") is not None:
            yield f"a replay of {named}", map(self.replay, [source], [init["step"]])
        if named and ancestors:  # The source may have lost the same tensors, and have a source of its own.
            yield from self._sources(RunDirectory(owning_run(source)), lost, ancestors - 1)

    def _initial_states(self, run: RunDirectory, config: dict[str, Any]) -> Iterator[Any]:
        """The modules as the run's first attempt built them."""
        stored = next(_checkpoint_states(run), None) or run.read_description()
        if stored is None:
            raise UsageError("it has neither an intact checkpoint nor a model.json")
        schema = Schema.from_dict(stored["schema"])
        names = named_code(describe_model(config, schema))
        if self.trusted is not None and (unknown := set(names) - set(self.trusted)):
            listed = ", ".join(sorted(unknown))
            raise UsageError(f"it names code that this config does not ({listed}), so run its own command first")
        require_trust(run, names, stored_code=self.stored_code)
        code = ModelCode(run.path, names, Origin.read(run.path), use_stored=self.stored_code)
        with code.running(), _seeded_as_a_run(config["seed"]):
            model = build_model(parse_model(config["model"]), config["loss"], schema, None)
            modules = nn.ModuleList([model.module, find_aux_modules(model, build_task(config["task"], model))])
        yield modules.state_dict()


def _gather(lost: Collection[FrozenRef], states: Iterator[Any], found: dict[str, Tensor]) -> bool:
    """Add the lost tensors that these states have, under whatever name. Returns whether all are found now."""
    for state in states:
        for _, tensor in named_tensors(state):
            wanted = [ref for ref in lost if ref.sha256 not in found and is_dense(tensor) and ref.shape == tensor.shape]
            for dtype in {ref.dtype for ref in wanted}:  # Loading a source converts it to the model's dtypes.
                candidate = tensor.detach().to("cpu", DTYPES_BY_NAME[dtype], copy=True).contiguous()
                if (sha256 := sha256_of(candidate)) in {ref.sha256 for ref in wanted}:
                    found[sha256] = candidate
        if all(ref.sha256 in found for ref in lost):
            return True
    return False


def _stored_states(source: Path, step: int | None, lost: Collection[FrozenRef]) -> Iterator[Any]:
    """What the source has in a frozen/ of its own comes first. There, the same tensor has the same name."""
    folders = RunDirectory(source).frozen, folder_for(source)
    yield [read_frozen(folder, ref.sha256) for folder in folders for ref in lost]
    if not source.is_dir():
        yield load_weights(source)
    elif manifest := read_json(source / MANIFEST):
        yield read_checkpoint_with_refs(source, manifest["step"])
    else:
        run = RunDirectory(source)
        yield from _checkpoint_states(run, step)
        yield from map(load_weights, sorted(run.weights.glob("*.safetensors")))


def _checkpoint_states(run: RunDirectory, first: int | None = None) -> Iterator[Any]:
    """They lack what is in frozen/, so they can be read whatever has become of that."""
    committed = Checkpoints(run.checkpoints).committed()
    for step in sorted(committed, key=lambda step: (step != first, -step)):
        with contextlib.suppress(DamagedCheckpoint, RunError, OSError):
            yield read_checkpoint_with_refs(committed[step], step)


@contextlib.contextmanager
def _seeded_as_a_run(seed: int) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with fork_rng():
            seed_all(derive_seed(seed, "init"))
            yield
    finally:
        torch.set_num_threads(threads)
