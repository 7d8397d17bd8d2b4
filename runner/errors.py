"""The ways in which a command ends early, and the wording that their messages share."""

import contextlib
import difflib
import errno
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

RENAME_REFUSED = (
    *(errno.EMFILE, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL),  # gcsfuse and the like.
    *(errno.EACCES, errno.EPERM, errno.EBUSY),  # WSL's drives and SMB, while a file in it is open.
)
"""How a mount says that it cannot rename a directory."""

_MAX_CHOICES = 12


class UsageError(ValueError):
    """A mistake in the config or the data: exit status 2. The message says where, what, and what to do next."""


class LaunchError(UsageError):
    """A mistake in the variables that give a process its rank. Each process reports its own."""


class RunError(RuntimeError):
    """A failure whose cause is known, such as a full disk or divergence: exit status 1, without a traceback."""


class Diverged(RunError):
    """The loss or the weights are no longer finite. A rerun would only do the same again."""

    def __init__(self, step: int, cause: str) -> None:
        super().__init__(step, cause)
        self.step, self.cause = step, cause

    def __str__(self) -> str:
        return f"The run diverged at step {self.step}: {self.cause}. Try a lower optimizer.lr, or train.clip_norm=1."


class DistributedError(RunError):
    """One rank failed on its own, so the job cannot go on. `report` is true on the one rank that prints it."""

    def __init__(self, message: str, report: bool = True) -> None:
        super().__init__(message)
        self.report = report


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and whatever there was to save is saved: exit status 128 + `signum`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.signum).name}."


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to a wrong one, or "" if none is near."""
    folded = {str(candidate).casefold(): str(candidate) for candidate in known}
    close = difflib.get_close_matches(str(name).casefold(), folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else ""


def suggest(name: object, known: Iterable[object]) -> str:
    """`did_you_mean`, or else a sentence that lists the known names."""
    names = list(map(str, known))
    if hint := did_you_mean(name, names):
        return hint
    if not names:
        return "There are none to choose from."
    return f"Choose from {list_first_few(names, _MAX_CHOICES)}."


def list_first_few(items: Sequence[Any], limit: int = 5, show: Callable[[Any], str] = str) -> str:
    """As in "a, b and 3 more"."""
    return ", ".join(map(show, items[:limit])) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def first_line(error: BaseException) -> str:
    """The first line of an exception's message without its full stop, to quote within one of our messages."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def advice_for_write_error(error: OSError) -> str:
    if (
        error.errno in RENAME_REFUSED
        and error.filename2
        and os.access(os.path.dirname(error.filename2) or ".", os.W_OK)
    ):
        if os.path.isdir(error.filename):
            return (
                "This mount may be unable to rename a directory (as gcsfuse is), or one that holds an open file (as "
                "WSL's Windows drives are). Close what is open in it, or use another disk"
            )
        return "This mount may be unable to rename a file, or one that is open. Close it, or use another disk"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space on that disk"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return "Make the directory writable"
    return "Raise the limit on the size of a file" if error.errno == errno.EFBIG else "Check that path and its disk"


@contextlib.contextmanager
def explain_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn an OSError in the block into a RunError that names `path` and says what to do."""
    try:
        yield
    except OSError as error:
        reason, advice = error.strerror or error, advice_for_write_error(error)
        raise RunError(f"Cannot write {os.fspath(path)}: {reason}. {advice}, then run the command again.") from error
