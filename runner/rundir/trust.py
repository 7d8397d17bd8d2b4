"""A run that came from a bucket is a stranger's: the code that it names is imported only with the user's consent."""

import contextlib
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path

from runner.errors import UsageError
from runner.rundir.json_files import AnyPath, read_json, write_json

DOWNLOADED = ".mirror-source.json"
_HARMLESS = re.compile(r"torch\.(nn|optim|optim\.lr_scheduler)\.[A-Z]\w*")
_trusting = ContextVar("trusting", default=False)


def mark_as_downloaded(folder: Path, url: str, trusted: Collection[str] = ()) -> None:
    """`trusted` is the code that the user's own config for this run names."""
    write_json(folder / DOWNLOADED, {"url": url, "trusted": sorted(trusted)})


@contextlib.contextmanager
def trusting_code(trust: bool) -> Iterator[None]:
    token = _trusting.set(trust)
    try:
        yield
    finally:
        _trusting.reset(token)


def require_trust(run: AnyPath, names: Iterable[str], *, stored_code: bool = False) -> None:
    """Call this before importing what a run names. With `stored_code`, the files themselves are the stranger's."""
    path = Path(os.path.realpath(run))
    markers = [folder / DOWNLOADED for folder in (path, *path.parents) if os.path.exists(folder / DOWNLOADED)]
    if _trusting.get() or not markers:
        return
    source = read_json(markers[-1]) or {}  # A run may hold another. All but the outermost marker came from the store.
    trusted = () if stored_code else source.get("trusted", ())
    unknown = [name for name in dict.fromkeys(names) if name not in trusted and not _HARMLESS.fullmatch(name)]
    if unknown:
        raise UsageError(
            f"{source.get('url', run)} names Python code, which this would run: {', '.join(map(repr, unknown))}. "
            "If you trust all who can write to that store, add --trust-code; in training, run.trust_code=true; "
            "or in Python, trust_code=True."
        )
