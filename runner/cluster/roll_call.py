"""How the tasks of a Slurm step or a submitit job find out whether they are the ranks of one run.

Task 0 listens on a free port, and posts its address in a file. The others call it there, or else at MASTER_ADDR and
MASTER_PORT, and say what they were asked to do. It alone gives the verdict, so all get the same one, and no task waits
beyond a deadline. torch is not imported.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import RunError

_POLL_SECONDS, _LINE_SECONDS, _MAX_LINE = 0.05, 5.0, 4096
_MASTER_PORT_SECONDS = 2.0
"""How often a task that finds no file calls MASTER_PORT. That is seldom, as another step may be using the port."""


@dataclass(frozen=True)
class SlurmTask:
    """This process among those that were started with it."""

    step: str
    """A name that they share, and that no other step or job has at the same time."""
    rank: int
    size: int
    local_rank: int
    node: int
    num_nodes: int


class Meeting(NamedTuple):
    host: str
    port: int
    local_size: int
    listener: socket.socket | None
    """Task 0 keeps its socket for torch's store, so that no other job can take the port in between."""


def roll_call(task: SlurmTask, purpose: str, folders: Sequence[Path], seconds: float) -> Meeting | None:
    """Where to meet, or None if the tasks differ in `purpose`. Raises `TimeoutError` if one does not come in time.

    The address is posted in each of `folders`, of which the tasks need to share only one. With MASTER_PORT, it is
    enough that the last has the same path for all, as on nodes with disks of their own.
    """
    files = [folder / f".roll-call-{task.step}" for folder in folders]
    return (_meet_as_other_task if task.rank else _meet_as_task_zero)(task, purpose, files, seconds)


def _meet_as_task_zero(task: SlurmTask, purpose: str, files: list[Path], seconds: float) -> Meeting | None:
    host, token = _own_address(task), secrets.token_hex(16)
    nodes, waiting, agreed = {0: task.node}, [], True
    deadline = time.monotonic() + seconds
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(task))
        port = listener.getsockname()[1]
        cleanup.enter_context(_posted(files, {"host": host, "port": port, "token": token, "seconds": seconds}))
        while len(nodes) < task.size and (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # A stray caller is ignored.
                connection = cleanup.enter_context(listener.accept()[0])
                caller = _receive(connection, _LINE_SECONDS)
                if caller["token"] not in (token, _token_without_file(files)):
                    connection.close()
                else:
                    nodes[caller["rank"]] = caller["node"]
                    waiting.append((connection, caller["node"]))
                    agreed = agreed and caller["purpose"] == purpose
            while waiting and not agreed:  # The call goes on, so that the remaining tasks learn this at once too.
                _send(waiting.pop()[0], "differ")
        if not agreed:
            return None
        is_complete, node_of_each = len(nodes) == task.size, list(nodes.values())
        for connection, node in waiting:
            _send(connection, node_of_each.count(node) if is_complete else "absent")
        if not is_complete:
            raise TimeoutError
        listener.settimeout(None)
        return Meeting(host, port, node_of_each.count(task.node), listener.dup())


def _meet_as_other_task(task: SlurmTask, purpose: str, files: list[Path], seconds: float) -> Meeting | None:
    for address in _addresses(task, files, seconds):
        # A killed task may have left the file, or the port may be another step's.
        with contextlib.suppress(OSError, OverflowError, ValueError, LookupError, TypeError):
            with socket.create_connection((address["host"], address["port"]), _LINE_SECONDS) as connection:
                _send(connection, {"token": address["token"], "purpose": purpose} | vars(task))
                verdict = _receive(connection, address["seconds"] + 2 * _LINE_SECONDS)
            if verdict == "absent":
                break
            return None if verdict == "differ" else Meeting(address["host"], address["port"], int(verdict), None)
    raise TimeoutError


def _addresses(task: SlurmTask, files: list[Path], seconds: float) -> Iterator[Any]:
    """Where task 0 may be listening, again and again until the time is up."""
    host = "127.0.0.1" if task.num_nodes == 1 else os.environ.get("MASTER_ADDR")
    port = os.environ.get("MASTER_PORT", "")
    began = called_at = time.monotonic()
    while time.monotonic() < began + seconds:
        for file in files:
            with contextlib.suppress(OSError, ValueError):  # It may be absent or half written.
                os.close(os.open(file.parent, os.O_RDONLY))  # This makes NFS forget that the file was absent.
                yield json.loads(file.read_bytes())
        if host and port.isdecimal() and time.monotonic() > called_at + _MASTER_PORT_SECONDS:
            yield {"host": host, "port": int(port), "token": _token_without_file(files), "seconds": seconds}
            called_at = time.monotonic()
        time.sleep(_POLL_SECONDS)


def _token_without_file(files: list[Path]) -> str:
    """It names the step and the folder. Tasks that work in different folders may have different code and data."""
    return os.path.abspath(files[-1])


def _own_address(task: SlurmTask) -> str:
    """MASTER_ADDR can choose a network. It counts only if it is this node's, since a step need not span its job."""
    if task.num_nodes == 1:
        return "127.0.0.1"
    for name in filter(None, map(os.environ.get, ("MASTER_ADDR", "SLURMD_NODENAME"))):
        with contextlib.suppress(OSError), socket.create_server((name, 0)):
            return name
    return socket.gethostname()


def _listen(task: SlurmTask) -> socket.socket:
    """On MASTER_PORT if that is set and free, as a firewall may require, and otherwise on any free port."""
    interface, backlog = "127.0.0.1" if task.num_nodes == 1 else "", socket.SOMAXCONN
    with contextlib.suppress(KeyError, ValueError, OverflowError, OSError):
        return socket.create_server((interface, int(os.environ["MASTER_PORT"])), backlog=backlog)
    try:
        return socket.create_server((interface, 0), backlog=backlog)
    except OSError as error:
        raise RunError(f"Task 0 cannot listen for the other tasks: {error}. Check this node's network.") from error


@contextlib.contextmanager
def _posted(files: list[Path], address: dict[str, Any]) -> Iterator[None]:
    try:
        for file in files:
            with contextlib.suppress(OSError):  # A folder may be read-only.
                file.parent.mkdir(parents=True, exist_ok=True)
                with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
                    json.dump(address, stream)
        yield
    finally:
        for file in files:
            with contextlib.suppress(OSError):
                file.unlink()


def _send(connection: socket.socket, value: Any) -> None:
    with contextlib.suppress(OSError):  # The death of a task is noticed by whoever next waits for it.
        connection.sendall(json.dumps(value).encode() + b"\n")


def _receive(connection: socket.socket, seconds: float) -> Any:
    connection.settimeout(seconds)
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_MAX_LINE))
