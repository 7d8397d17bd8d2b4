"""`runner board`: its flags, and the loop that keeps it up to date."""

import logging
import time

from runner.cli.listing import parser_with_filters, selection_of
from runner.errors import RunError, UsageError
from runner.sweep.selection import Selection
from runner.urls import is_url

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 2.0
_STORE_REFRESH_SECONDS = 10.0
"""A store charges for each request."""


def board_command(arguments: list[str]) -> None:
    parser = parser_with_filters("board", "Start TensorBoard on this machine, with each run labelled by what differs.")
    parser.add_argument("--port", type=int, help="by default, the first free one from 6006 on; 0 is any that is free")
    flags = parser.parse_args(arguments)
    if flags.port is not None and not 0 <= flags.port < 2**16:
        raise UsageError(f"--port: must be from 0 to 65535, but is {flags.port}.")
    _serve(flags.root, selection_of(flags), flags.sort, flags.port)


def _serve(root: str, selection: Selection, sort: str | None, port: int | None) -> None:
    """Show the runs in the folder or under the URL `root`, which is only read, until a signal ends the process."""
    try:
        from runner.board.runs import LabelledRuns, select_runs
        from runner.board.server import first_screen, serving
    except ModuleNotFoundError as error:  # Before 2.21, it imports pkg_resources, which setuptools has dropped.
        raise UsageError(f"TensorBoard cannot start ({error}). Upgrade it: pip install 'tensorboard>=2.21'") from error

    shown, runs, problem = select_runs(root, selection, sort), LabelledRuns(), ""
    with serving(runs, root, port) as address:
        log.info("Reading the runs under %s (%d so far). Ctrl-C stops the board.", root, len(shown))
        runs.show(shown)
        print(address + first_screen(entry.path for entry in shown.values()), flush=True)
        pause = shortest = _STORE_REFRESH_SECONDS if is_url(root) else _REFRESH_SECONDS
        while True:
            time.sleep(pause)
            began = time.monotonic()
            try:
                shown, problem = select_runs(root, selection, sort), ""
            except (UsageError, RunError, OSError) as error:  # The root may be gone for a while, or be changing.
                if problem != (problem := str(error)):
                    log.warning("%s", problem)
            pause = max(shortest, 10 * (time.monotonic() - began))  # A large root must not take a whole core.
            runs.show(shown)
