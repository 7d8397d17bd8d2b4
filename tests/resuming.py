"""Small runs in this process, and ways to cut them off."""

import functools

import pytest

from runner.cli.composing import Composer
from runner.experiment.launch import launch

SMALL = ["model.width=8", "model.depth=1", "train.batch_size=128", "train.epochs=3", "run.log_every=3"]
"""Ten steps an epoch, with dropout."""


class Killed(BaseException):
    """Nothing in runner handles this, so nothing more is saved."""


@functools.cache
def _job(overrides):
    return Composer().job(overrides)  # This takes longer than a small run does.


def train(*overrides, callbacks=()):
    return launch(_job(tuple(map(str, overrides))), callbacks)


def at_step(step, action):
    """A callback that acts once this many steps are done."""
    return lambda runner: runner.step == step and action(runner)


def kill_at(step, *overrides):
    def kill(_):
        raise Killed

    with pytest.raises(Killed):
        train(*overrides, callbacks=[at_step(step, kill)])
