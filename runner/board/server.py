"""TensorBoard's web server, on a thread. It has no process and no file of its own, so it can leave none behind."""

import contextlib
import itertools
import json
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from tensorboard.backend import application
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.program import TensorBoard, TensorBoardServerException

from runner.board.runs import LabelledRuns
from runner.errors import UsageError
from runner.loggers.jsonl import read_metrics
from runner.rundir.directory import RunDirectory

_LOSS = re.compile(r"(train|val)/(.+/)?loss")


@contextlib.contextmanager
def serving(runs: LabelledRuns, title: str, port: int | None) -> Iterator[str]:
    """Yield the address. Without a port, it takes the first free one from 6006 on."""
    board = TensorBoard()
    # TensorBoard wants a logdir, but reads no events from it when it is given the runs.
    board.configure(["", "--logdir", "unused"], host="127.0.0.1", port=port)
    provider = MultiplexerDataProvider(runs, title)
    app = application.TensorBoardWSGIApp(board.flags, board.plugin_loaders, provider, board.assets_zip_provider, runs)
    try:
        server = board.server_class(app, board.flags)
    except TensorBoardServerException as error:
        raise UsageError(f"--port: {error.msg}. Give another, or 0 for any that is free.") from error
    threading.Thread(target=server.serve_forever, name="TensorBoard", daemon=True).start()
    try:
        yield server.get_url()
    finally:
        server.shutdown()
        server.server_close()


def first_screen(runs: Iterable[Path]) -> str:
    """The end of the address that pins the training loss and the validation loss at the top of the page."""
    found: dict[str, None] = {}
    for run in itertools.islice(runs, 5):  # A task's phases, and named validation sets, have losses of their own.
        with contextlib.suppress(OSError):
            for line in itertools.islice(read_metrics(RunDirectory(run).metrics), 1000):
                found |= dict.fromkeys(filter(_LOSS.fullmatch, line))
    tags = []
    for split in ("train", "val"):
        own = [tag for tag in found if tag.startswith(split)]
        tags += own[:3] if own and f"{split}/loss" not in own else [f"{split}/loss"]
    cards = json.dumps([{"plugin": "scalars", "tag": tag} for tag in tags], separators=(",", ":"))
    return f"?pinnedCards={quote(cards)}&smoothing=0#timeseries"
