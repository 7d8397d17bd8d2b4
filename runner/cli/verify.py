"""`runner verify`: its flags, and its exit status."""

import os

from hydra.types import RunMode

from runner.cli.composing import as_job
from runner.cli.training import parse_flags
from runner.distributed.world import World
from runner.errors import UsageError
from runner.overrides import shell_command
from runner.verify.processes import temporary_processes
from runner.verify.report import describe
from runner.verify.verdict import judge

_HELP = """\
usage: runner verify [--config-dir DIR] [--config-name NAME] [OVERRIDES]

Check that a config resumes exactly. It trains a few steps unbroken, and again with pauses and new processes, and
names the first step and tensor that differ, with the likely cause. It leaves no run behind.

The exit status is 0 if the config resumes exactly, 1 if it does not, and 2 for a mistake in it."""

_NO_SWEEP = "verify checks one config, and not a sweep. Leave out -m or hydra.mode, and give each key one value."


def verify(arguments: list[str]) -> int:
    composer, flags, _ = parse_flags(arguments, sweep_advice="verify checks one config, so choose one.")
    if flags.help:
        print(_HELP)
        return 0
    if World.from_environment().size > 1:
        raise UsageError("verify starts its own processes, of one rank each. Run it without torchrun.")
    if flags.cfg or flags.info or flags.resolve or flags.hydra_help or flags.shell_completion:
        raise UsageError(
            "verify takes no flags but --config-dir and --config-name. To see the config, leave out verify."
        )
    if flags.multirun or "hydra.mode=MULTIRUN" in flags.overrides:
        raise UsageError(_NO_SWEEP)
    if folder := next((word for word in flags.overrides if "=" not in word and os.path.isdir(word)), None):
        raise UsageError(
            f"verify takes the overrides of a training command, and not a run. To check that run's config:\n"
            f"  {shell_command(['verify', '--config-dir', folder, '--config-name', 'config'])}"
        )
    config = composer.compose(flags.overrides)
    if config.hydra.mode == RunMode.MULTIRUN:
        raise UsageError(_NO_SWEEP)
    job = as_job(config)
    with temporary_processes({name: str(value) for name, value in config.hydra.job.env_set.items()}) as processes:
        verdict = judge(job, processes)
    print(describe(verdict))
    return 0 if verdict.outcome == "exact" else 1
