"""Training a config for a few steps at rising learning rates, without a run directory."""

import contextlib
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner import output_dir
from runner.config import Job
from runner.data.devices import choose_device
from runner.distributed.context import Distributed
from runner.errors import UsageError
from runner.experiment.build import Components, build_components
from runner.experiment.isolation import isolated_torch
from runner.experiment.replay import read_warm_start
from runner.finetune.warm_start import load_inherited_weights
from runner.range_test.curve import LossCurve
from runner.range_test.rate_keys import base_rate, curve_peak, cycle_peak, sets_rate
from runner.schedule.scheduler import ParamScheduler, evenly_spaced, run_length
from runner.seeds import derive_seed
from runner.state.rng import seed_all
from runner.train import backend
from runner.train.step_metrics import step_loss
from runner.user_code.importing import importing_from

log = logging.getLogger(__name__)


def measure_losses(job: Job, doubled: Job, curve: LossCurve) -> None:
    """Fill `curve`. `doubled` is the job with all the rates in its config doubled.

    The user's code may set a rate that the config cannot reach. Only a build of `doubled` shows which those are.
    """
    job, scaled_peaks = job.with_code(), None
    if "_target_" in job.config.task or any(spec.code for spec in job.config.scheduler.values()):
        with _built(doubled.with_code(), with_weights=False) as components:
            scaled_peaks = _peak_rates(doubled, components)
        del components  # Two models need not fit in memory at once.
    with _built(job, with_weights=True) as components:
        peaks, groups = _peak_rates(job, components), _groups(components)
        fixed = [name for name in peaks if scaled_peaks and math.isclose(scaled_peaks[name], peaks[name])]
        if len(fixed) == len(peaks):
            raise UsageError(
                "optimizer.lr: no rate of this run follows that key, so there is nothing to suggest. If your task or "
                "schedule sets a rate of its own, pass it ${optimizer.lr} as an argument."
            )
        if held := [name for name in fixed if peaks[name]]:
            log.warning("The rate of %s does not follow optimizer.lr, so it stays as it is.", ", ".join(held))
        if len(components.phases) > 1:
            log.warning("The loss is the sum over the task's phases. If they compete, as in a GAN, it says little.")
        components.scheduler.apply("before_step", 0, 0)  # All else that is scheduled stays at its first value.
        for name in fixed:
            groups.pop(name)["lr"] = peaks[name]
        base = base_rate(job)
        seed_all(derive_seed(job.config.seed, "train", 0, 0))
        _train(components, [(group, peaks[name] / base) for name, group in groups.items()], curve)


@contextlib.contextmanager
def _built(job: Job, with_weights: bool) -> Iterator[Components]:
    assert job.code
    config = job.with_run_options(compile=False, graph=False).config
    device = choose_device(config.run.device)
    with (
        tempfile.TemporaryDirectory() as scratch,
        output_dir.set_to(scratch),
        importing_from(job.code),
        isolated_torch(config, device),
    ):
        warm_start = read_warm_start(job, device, Distributed(), Path(scratch))
        components = build_components(config, device, Distributed(), None, warm_start.schema if warm_start else None)
        if with_weights and warm_start and "model" in warm_start.state:
            load_inherited_weights(warm_start.state["model"], components.model.module, config.init.strict, device)
        del warm_start
        yield components


def _groups(components: Components) -> dict[str, dict[str, Any]]:
    """The parameter groups that have something to train and a rate, by phase and name."""
    return {
        f"{name}.{group.get('name', index)}": group
        for name, phase in components.phases.items()
        for index, group in enumerate(phase.optimizer.param_groups)
        if group["params"] and group.get("lr") is not None
    }


def _peak_rates(job: Job, components: Components) -> dict[str, float]:
    """Each group's rate when its schedule is at its highest."""
    progress, cycle = components.progress, cycle_peak(job)
    for name, schedule in components.scheduler:
        spec = job.config.scheduler[name]
        if isinstance(schedule, ParamScheduler) and (sets_rate(spec) or not isinstance(spec.target, str)):
            counts = evenly_spaced(run_length(spec.unit, progress.steps, progress.steps_per_epoch), 1000)
            schedule.setter(curve_peak(spec) or max(schedule.preview(counts)))
    for phase in components.phases.values() if cycle else ():
        for index, group in enumerate(phase.optimizer.param_groups):
            group["initial_lr"] = cycle[index] if isinstance(cycle, list) else cycle
    # One of torch's schedulers may have begun a warm-up. It has then noted the full rate as `initial_lr`.
    return {name: float(group.get("initial_lr", group["lr"])) for name, group in _groups(components).items()}


def _train(components: Components, ratios: list[tuple[dict[str, Any], float]], curve: LossCurve) -> None:
    with contextlib.closing(components.loader.step_batches(0, len(curve.rates))) as batches:
        for rate, batch in zip(curve.rates, batches, strict=True):
            for group, ratio in ratios:
                group["lr"] = rate * ratio
            try:
                curve.add(float(step_loss(components.train_step(batch), components.loader.device)))
            except (RuntimeError, ValueError) as error:
                # Some losses and distributions raise on the NaN of a model that has diverged.
                if (
                    len(curve.losses) <= curve.skipped
                    or isinstance(error, UsageError)
                    or backend.is_out_of_memory(error)
                ):
                    raise
                curve.ended_by = f"the step failed ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
            if curve.ended_by:
                return
