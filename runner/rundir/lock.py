"""The lock that allows only one process to write to a run directory.

This is a POSIX record lock: the kernel releases it when its process dies, forked loader workers do not inherit it, and
NFS and Lustre honour it unless they are mounted not to. But a process loses such a lock when it closes any descriptor
of the file. So a process never reopens a lock file that it holds, and tracks those in `_held`.
"""

import contextlib
import errno
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from runner.errors import RunError, UsageError, explain_write_errors
from runner.rundir.json_files import AnyPath

log = logging.getLogger(__name__)

LOCK_FILE = ".lock"
_BUSY = (errno.EACCES, errno.EAGAIN)
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_MOUNTS = Path("/proc/self/mountinfo")
_ONE_NODE_ONLY = re.compile(r"\b(localflock|nolock|local_lock=(all|posix)|nobrl|fuse\.(gcsfuse|s3fs|sshfs|rclone))\b")

_held: dict[tuple[int, int], str] = {}
"""This process's locks: the holder's description, by device and inode."""
_mutex = threading.RLock()


def _reset_after_fork() -> None:
    global _mutex
    _mutex = threading.RLock()
    _held.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


class RunLocked(UsageError):
    """Another process, or another part of this one, is writing to the run."""


class RunLock:
    """Creates a run's directory and holds it for the length of a `with` block."""

    def __init__(self, directory_path: AnyPath) -> None:
        self.path = Path(directory_path) / LOCK_FILE
        self.fresh = False
        """Whether the directory held nothing but hidden files when the lock was taken."""
        self._descriptor: int | None = None

    def __enter__(self) -> Self:
        with _mutex, explain_write_errors(self.path.parent):
            while not self._acquire():
                pass
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def release(self) -> None:
        with _mutex:
            if self._descriptor is not None:
                descriptor, self._descriptor = self._descriptor, None
                _held.pop(self._inode, None)
                with contextlib.suppress(OSError):
                    os.close(descriptor)

    def check_in_place(self) -> None:
        """Raise if the locked directory is no longer at its path, where any further write would start a new one."""
        if _inode_at(self.path) != self._inode and _inode_at(self.path.parent) != self._directory_inode:
            raise RunError(
                f"{self.path.parent} was moved, renamed or deleted while the run was training, so it has stopped. "
                "If it was moved, it is whole up to its last checkpoint. To continue it, put it under the same root "
                "with the id at the end of its name, and run the same command."
            )

    def _acquire(self) -> bool:
        """Take the lock. Return False, for a retry, if the last holder moved or removed the directory meanwhile."""
        if holder := _held.get(_inode_at(self.path)):
            raise self._locked_error(f"this very {holder}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if self.path.is_symlink():
                raise
            return False
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            self._lock(descriptor)
            self._inode, self._directory_inode = _inode_at(descriptor), _inode_at(self.path.parent)
            if self._inode != _inode_at(self.path):
                return False
            holder = describe_holder()
            self._warn_if_holder_is_unseen(descriptor)
            os.ftruncate(descriptor, 0)
            os.write(descriptor, holder.encode())
            os.fsync(descriptor)  # Otherwise another NFS client could not read who holds the lock.
            self.fresh = all(name.startswith(".") for name in os.listdir(self.path.parent))
            cleanup.pop_all()
        self._descriptor, _held[self._inode] = descriptor, holder
        return True

    def _lock(self, descriptor: int) -> None:
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in _BUSY:
                holder = os.read(descriptor, 500).decode(errors="replace")
                raise self._locked_error(holder or "a process that is just starting") from None
            if error.errno not in _UNSUPPORTED:
                raise
            log.warning(
                "The file system cannot lock %s (%s). Take care not to start this run twice at once.",
                self.path.parent,
                error.strerror,
            )

    def _warn_if_holder_is_unseen(self, descriptor: int) -> None:
        last_holder = os.pread(descriptor, 500, 0).decode(errors="replace")
        is_elsewhere = last_holder and f" on {os.uname().nodename}, " not in last_holder
        if is_elsewhere and (option := _one_node_option(descriptor)):
            log.warning(
                "%s was last opened by %s. On this mount (%s) a lock holds on one node only, so make sure that that "
                "process has ended.",
                self.path.parent,
                last_holder,
                option,
            )

    def _locked_error(self, holder: str) -> RunLocked:
        return RunLocked(f"{self.path.parent} is in use by {holder}. Wait for it to end, or stop it.")


@contextlib.contextmanager
def waiting_for_lock(directory_path: AnyPath) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(RunLocked):
                stack.enter_context(RunLock(directory_path))
                break
            time.sleep(0.02)
        yield


def is_locked(directory_path: AnyPath) -> bool:
    """Whether a live process holds the run. This only asks the kernel: it takes no lock and writes nothing."""
    path = os.path.join(directory_path, LOCK_FILE)
    with _mutex:
        try:
            if _inode_at(path) in _held:
                return True
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            return False
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError as error:
            return error.errno in _BUSY
        finally:
            os.close(descriptor)
    return False


def _one_node_option(descriptor: int) -> str | None:
    """The mount option or type, if any, by which other nodes do not see a lock on this file."""
    device = os.fstat(descriptor).st_dev
    with contextlib.suppress(OSError):  # Only Linux has the table.
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            fields = line.split()
            if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                found = _ONE_NODE_ONLY.search(f"{fields[-3]} {fields[-1]}")
                return found[0] if found else None
    return None


def _inode_at(file: AnyPath | int) -> tuple[int, int]:
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return -1, -1
    return status.st_dev, status.st_ino


def describe_holder() -> str:
    """This process, in the words that another one prints when it finds the run in use."""
    return f"process {os.getpid()} on {os.uname().nodename}, since {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"
