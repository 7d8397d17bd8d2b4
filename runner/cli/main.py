"""The entry point. It dispatches to a command, and turns exceptions into an exit status."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from runner.cli.commands import COMMANDS
from runner.cli.output import show_logs
from runner.cli.streams import open_missing_streams, outliving_the_terminal
from runner.distributed.context import is_connected
from runner.distributed.world import World
from runner.errors import DistributedError, Diverged, Interrupted, LaunchError, RunError, UsageError, suggest
from runner.rundir.import_guard import not_importing_from_runs
from runner.signals import handling_stop_signals

_STATUS_FILE = "RUNNER_STATUS_FILE"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 finished or paused; 1 a failure; 2 a mistake in the config or data; 128 + N stopped by signal N."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    open_missing_streams()
    show_logs()
    status_file = os.environ.pop(_STATUS_FILE, None)  # A command that a callback starts must not end the job with it.
    try:
        with handling_stop_signals(_exit_at_once):
            return _dispatch(arguments)
    except Interrupted as stop:
        return _print_error(stop, 128 + stop.signum)
    except UsageError as error:
        return _print_error(error, 2, status_file)
    except DistributedError as error:
        if error.report:
            if error.__cause__:
                traceback.print_exception(error.__cause__)
            _print(str(error))
        else:
            time.sleep(1)  # torchrun ends all ranks as soon as one exits, so let the failed rank print first.
        os._exit(1)  # Tearing down a broken process group can hang.
    except RunError as error:
        return _print_error(error, 1, status_file if isinstance(error, Diverged) else None)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # `runner list | head`
        return 128 + signal.SIGPIPE
    finally:
        if status_file:
            os.environ[_STATUS_FILE] = status_file


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in COMMANDS:
        with not_importing_from_runs():
            return COMMANDS[first](arguments[1:]) or 0
    if first.isidentifier():
        raise UsageError(f"There is no command {first!r}. {suggest(first, COMMANDS)} To train, give only overrides.")
    from runner.cli.training import train

    return train(arguments)


def _print_error(error: BaseException, status: int, status_file: str | None = None) -> int:
    """Every rank has the same error, so only one prints it."""
    text = str(error) if status > 128 else f"Error: {error}"
    if status_file:
        # torchrun answers any failure with a restart, which cannot fix a mistake or divergence. So slurm.sbatch gets
        # the status through a file, and torchrun is told that all is well. The rank that creates the file prints.
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileExistsError), open(status_file, "x") as file:
                _print(text)
                file.write(f"{status}\n")
            return 0
    if isinstance(error, LaunchError) or _is_reporter():
        _print(text)
    else:
        time.sleep(3)  # torchrun would kill rank 0 before it has printed if this rank exited first.
    return status


def _is_reporter() -> bool:
    """Each torchrun has a terminal of its own, while Slurm joins the output of all nodes."""
    with contextlib.suppress(LaunchError):
        world = World.from_environment()
        return world.is_rank_zero if "SLURM_JOB_ID" in os.environ and is_connected() else world.local_rank == 0
    return True


def _print(text: str) -> None:
    with outliving_the_terminal():
        print(text, file=sys.stderr)


def _exit_at_once(signum: int, _: Any) -> None:
    """Outside the training loop there is nothing to save, and a run survives being killed at any time."""
    with contextlib.suppress(OSError):
        os.write(2, f"\n{Interrupted(signum)}\n".encode())
    for child in multiprocessing.active_children():
        if child.daemon:  # A loader worker ends with its parent only once it has got past its fork.
            child.kill()
    os._exit(128 + signum)
