"""`runner find-lr`: its flags, and what it prints."""

import argparse
import logging
import math
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.cli import gpu_environment
from runner.cli.composing import Composer, as_job
from runner.cli.training import parse_flags
from runner.config import Job
from runner.distributed.world import World
from runner.errors import Interrupted, RunError, UsageError
from runner.loggers.python_logging import logging_only_errors
from runner.range_test.curve import LossCurve
from runner.range_test.plots import IMAGE_SUFFIXES, save_image, text_plot
from runner.range_test.rate_keys import base_rate, scaling_overrides
from runner.signals import handling_stop_signals

log = logging.getLogger(__name__)

_MIN_STEPS = 30


def find_lr_command(arguments: list[str]) -> None:
    options, rest = _parser().parse_known_args(arguments)
    _check(options)
    composer, flags, _ = parse_flags(rest, sweep_advice="find-lr tests one config, so choose one.")
    if flags.multirun or flags.cfg or flags.info or flags.resolve or flags.hydra_help or flags.shell_completion:
        raise UsageError("find-lr tests one config. Of Hydra's flags it takes only --config-dir and --config-name.")
    with composer.loader.reusing_files():
        _find(composer, flags.overrides, options)


def _find(composer: Composer, given: list[str], options: argparse.Namespace) -> None:
    def compose(*extra: str) -> Job:
        with logging_only_errors():  # The user's own overrides have had their warnings, and these are only tried.
            return composer.job([*given, *extra])

    config = composer.compose(given)
    job, curve = as_job(config), LossCurve.between(options.min_lr, options.max_lr, options.steps)
    base, doubled = base_rate(job), compose(*scaling_overrides(job, 2, compose))
    with gpu_environment.applied(gpu_environment.read(config)), handling_stop_signals(_unwind):
        from runner.range_test.steps import measure_losses

        measure_losses(job, doubled, curve)
        if not curve.losses:
            raise RunError("The loss is not finite even before the first update. Check the data and the loss.")
        print(text_plot(curve, min(shutil.get_terminal_size().columns, 100)), end="\n\n", flush=True)
        _draw(curve, options.out)
    overrides = scaling_overrides(job, _explain(curve) / base, compose)
    print(f"Add this to the end of your command:\n{shlex.join(overrides)}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="runner find-lr",
        usage="%(prog)s [FLAGS] [--config-dir DIR] [--config-name NAME] [OVERRIDES]",
        description="Train a few steps at rising learning rates, and suggest a rate. It leaves no run behind.",
        allow_abbrev=False,
    )
    parser.add_argument("--min-lr", type=float, default=1e-7, metavar="RATE", help="1e-7 by default")
    parser.add_argument("--max-lr", type=float, default=10.0, metavar="RATE", help="10 by default")
    parser.add_argument("--steps", type=int, default=100, metavar="N", help="100 by default")
    parser.add_argument("--out", type=Path, default="find-lr.png", metavar="IMAGE", help="find-lr.png by default")
    return parser


def _check(options: argparse.Namespace) -> None:
    if World.from_environment().size > 1:
        raise UsageError("find-lr trains in one process. Run it without torchrun; train.batch_size means the same.")
    if not 1e-30 <= options.min_lr < options.max_lr <= 1e30 or math.isclose(options.min_lr, options.max_lr):
        found = f"{options.min_lr:g} to {options.max_lr:g}"
        raise UsageError(f"--min-lr and --max-lr: the rates must be above 0, and must rise, but go from {found}.")
    if options.steps < _MIN_STEPS:
        raise UsageError(f"--steps: must be at least {_MIN_STEPS}, but is {options.steps}.")
    if options.out.suffix.lower() not in IMAGE_SUFFIXES or not options.out.parent.is_dir():
        endings = ", ".join(IMAGE_SUFFIXES)
        raise UsageError(f"--out: {options.out} must be in a folder that exists, and end in one of {endings}.")


def _unwind(signum: int, _: Any) -> None:
    """The usual handler exits at once, which would leave the temporary folder behind."""
    raise Interrupted(signum)


def _draw(curve: LossCurve, path: Path) -> None:
    """An image that cannot be made must not cost the suggestion."""
    if not find_spec("matplotlib"):
        log.info("For an image too, install runner's 'plot' extra: in its checkout, pip install '.[plot]'")
        return
    try:
        save_image(curve, path)
        print(f"Image: {path}")
    except RunError as error:
        log.warning("%s", error)


def _explain(curve: LossCurve) -> float:
    """Print how the test went, and return the suggestion."""
    last = curve.rates[len(curve.losses) - 1]
    if curve.ended_by:
        print(f"The test ended after {len(curve.losses)} steps, at a rate of {last:.2g}: {curve.ended_by}.")
    if (suggestion := curve.suggestion()) is None:
        raise RunError(
            f"The loss did not fall between {curve.rates[0]:.2g} and {last:.2g}, so there is no "
            "rate to suggest. Try more --steps, a larger train.batch_size or another range (--min-lr, --max-lr), "
            "and debug=overfit to see whether the model can learn at all."
        )
    if curve.is_still_falling:
        log.warning("The loss was still falling at %.2g, so a higher rate may be better. Raise --max-lr.", last)
    print(f"The suggested rate is {suggestion:g}, halfway down the longest fall of the loss.")
    return suggestion
