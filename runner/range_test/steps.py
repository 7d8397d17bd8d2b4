"""Training a config for a few steps at rising learning rates, without a run directory."""

import contextlib
import gc
import itertools
import logging
import math
import tempfile
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner import output_dir
from runner.config import Job
from runner.data.devices import choose_device
from runner.distributed.context import Distributed
from runner.errors import UsageError, first_line
from runner.experiment.build import Components, build_components
from runner.experiment.isolation import isolated_torch
from runner.finetune.warm_start import load_inherited_weights
from runner.loggers.python_logging import logging_only_errors
from runner.range_test.curve import LossCurve
from runner.range_test.rate_keys import base_rate, curve_peak, cycle_peak, sets_rate
from runner.replay.retraining import read_warm_start
from runner.schedule.scheduler import ParamScheduler, evenly_spaced, run_length
from runner.seeds import derive_seed
from runner.state.rng import seed_all
from runner.train.device_errors import is_out_of_memory
from runner.train.step_metrics import step_loss
from runner.user_code.import_hook import importing_from

log = logging.getLogger(__name__)

_CONTROL_RATE = 1e-20
"""The rate of the control, whose weights must not move. Some optimizers divide by their rate, so it is not 0."""


def measure_losses(job: Job, doubled: Job, curve: LossCurve) -> None:
    """Fill `curve`. `doubled` is the job with all the rates in its config doubled.

    That is built first, and gives the control losses. It also shows which rates the config cannot reach, because the
    user's code sets them.
    """
    job = job.with_code()
    # The second build logs all that the first would.
    with logging_only_errors(), _building(replace(doubled, code=job.code)) as components:
        scaled_peaks = _peak_rates(doubled, components)
        control_rates = [(group, _CONTROL_RATE) for group in _param_groups(components).values()]
        losses = _train_at_rates(components, control_rates, [1] * len(curve.rates))
        curve.control = list(itertools.takewhile(math.isfinite, losses))
        losses.close()
    del components, control_rates
    gc.collect()  # Two models need not fit in memory at once.
    with _building(job) as components:
        peaks, groups = _peak_rates(job, components), _param_groups(components)
        fixed = [name for name in peaks if math.isclose(scaled_peaks[name], peaks[name])]
        if len(fixed) == len(peaks):
            raise UsageError(
                "optimizer.lr: no rate of this run follows that key, so there is nothing to suggest. If your task or "
                "schedule sets a rate of its own, pass it ${optimizer.lr} as an argument."
            )
        if held := [name for name in fixed if peaks[name]]:
            log.warning("The rate of %s does not follow optimizer.lr, so it stays as it is.", ", ".join(held))
        if len(components.phases) > 1:
            log.warning("The loss is the sum over the task's phases. If they compete, as in a GAN, it says little.")
        for name in fixed:
            groups.pop(name)["lr"] = peaks[name]
        base = base_rate(job)
        ratios = [(group, peaks[name] / base) for name, group in groups.items()]
        _record_until_end(curve, _train_at_rates(components, ratios, curve.rates))


@contextlib.contextmanager
def _building(job: Job) -> Iterator[Components]:
    assert job.code
    config = job.with_run_options(compile=False, graph=False).config
    device = choose_device(config.run.device)
    with (
        tempfile.TemporaryDirectory() as scratch,
        output_dir.set_to(scratch),
        importing_from(job.code),
        isolated_torch(config, device, job.code),
    ):
        warm_start = read_warm_start(job, device, Distributed(), Path(scratch))
        components = build_components(config, device, Distributed(), None, warm_start.schema if warm_start else None)
        if warm_start and "model" in warm_start.state:
            load_inherited_weights(warm_start.state["model"], components.model.module, config.init.strict, device)
        del warm_start
        seed_all(derive_seed(config.seed, "train", 0, 0))
        yield components


def _param_groups(components: Components) -> dict[str, dict[str, Any]]:
    """The parameter groups that have something to train and a rate, by phase and name."""
    return {
        f"{name}.{group.get('name', index)}": group
        for name, phase in components.phases.items()
        for index, group in enumerate(phase.optimizer.param_groups)
        if group["params"] and group.get("lr") is not None
    }


def _peak_rates(job: Job, components: Components) -> dict[str, float]:
    """Each group's rate when its schedule is at its highest. All else that is scheduled is left at its first value."""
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
    peaks = {name: float(group.get("initial_lr", group["lr"])) for name, group in _param_groups(components).items()}
    components.scheduler.apply("before_step", 0, 0)
    return peaks


def _train_at_rates(
    components: Components, ratios: list[tuple[dict[str, Any], float]], rates: Sequence[float]
) -> Generator[float, None, None]:
    """Take a step at each rate, which each group multiplies by its ratio."""
    with contextlib.closing(components.loader.step_batches(0, len(rates))) as batches:
        for rate, batch in zip(rates, batches, strict=True):
            for group, ratio in ratios:
                group["lr"] = rate * ratio
            yield float(step_loss(components.train_step(batch), components.loader.device))


def _record_until_end(curve: LossCurve, losses: Generator[float, None, None]) -> None:
    try:
        with contextlib.closing(losses):
            for loss in losses:
                curve.add(loss)
                if curve.ended_by:
                    return
    except (RuntimeError, ValueError) as error:
        # Some losses raise on the NaN of a model that has diverged. The control has passed these very batches.
        if not curve.losses or isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        curve.ended_by = f"the step failed ({type(error).__name__}: {first_line(error)})"
