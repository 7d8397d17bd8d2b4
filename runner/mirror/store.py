"""An object store, through obstore: plain objects, and small ones that are replaced only if they have not changed."""

import contextlib
import functools
import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from runner import atomic, imports
from runner.errors import RunError, UsageError
from runner.mirror.address import split_url

log = logging.getLogger(__name__)

T = TypeVar("T")

GIVE_UP_SECONDS = 60.0
"""How long a command that cannot go on without the store waits for it to answer again."""
_ENVIRONMENT = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT")
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=15)}
_REFUSAL = re.compile(r"\b40[13] (Unauthorized|Forbidden)|NoSuchBucket|ContainerNotFound|Permission denied|Read-only")


class StoreError(RunError):
    """A request failed. If it was a write, it may have been carried out all the same."""


class Conflict(Exception):
    """The object is no longer the version that was to be replaced."""


class Versioned(NamedTuple):
    content: bytes
    version: Any
    written: float
    """By the store's clock."""


class Store:
    """All that lies under one URL. Keys are relative to it."""

    def __init__(self, url: str) -> None:
        self.url, (bucket, prefix) = url, split_url(url)
        self._prefix = f"{prefix}/" if prefix else ""
        self._obstore = imports.require("obstore", "mirror", f"The store {url}")
        self._clock_offset: float | None = None
        self._has_answered = self._is_failing = False
        with self._explaining():
            # A request fails after 15 s of silence. But a store is silent until a write has arrived in full.
            self._client = self._connect(bucket, timeout="1h", read_timeout="15s")
            self._bulk_client = self._connect(bucket, timeout="10m")

    def insisting(self, where: str, call: Callable[["Store"], T]) -> T:
        """`retrying` for requests without which a command cannot go on. Its errors begin with `where`."""
        try:
            return self.retrying(call)
        except StoreError as error:
            if _REFUSAL.search(str(error)):
                raise UsageError(f"{where}: {error} Check the URL, the keys and the region.") from None
            raise RunError(f"{where}: {error} Check the network, the endpoint and the keys.") from None

    def retrying(self, call: Callable[["Store"], T]) -> T:
        """Give a store that has answered before a while to come back. `call` must bear being repeated."""
        began = time.monotonic()
        while True:
            try:
                value = call(self)
            except StoreError as error:
                waited = time.monotonic() - began
                if _REFUSAL.search(str(error)) or not self._has_answered or waited > GIVE_UP_SECONDS:
                    raise
                if not self._is_failing:
                    self._is_failing = True
                    log.warning("%s Trying again.", error)
                time.sleep(min(5.0, 0.1 + waited / 2))
            else:
                self._is_failing = False
                return value

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), self._explaining():
            return bytes(self._client.get(self._prefix + key).bytes())
        return None

    def stream(self, key: str) -> Iterator[bytes]:
        """Raises FileNotFoundError if there is no such object."""
        with self._explaining():
            yield from self._client.get(self._prefix + key).stream()

    def describe(self, key: str) -> dict[str, Any] | None:
        """The object's `size`, `e_tag` and `last_modified`, or None if there is none."""
        with contextlib.suppress(FileNotFoundError), self._explaining():
            return dict(self._client.head(self._prefix + key))
        return None

    def put(self, key: str, content: bytes) -> None:
        with self._explaining(missing_ok=False):
            self._client_for(content).put(self._prefix + key, content, use_multipart=False)

    def delete(self, keys: Sequence[str]) -> None:
        try:
            with self._explaining():
                self._client.delete([self._prefix + key for key in keys])
        except FileNotFoundError:  # Only some stores object to that, and they stop at the first one.
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all objects below `folder`, by key."""
        with self._explaining(missing_ok=False):
            found = self._client.list(self._prefix + folder).collect()
        return {meta["path"].removeprefix(self._prefix): meta["size"] for meta in found}

    def folders(self, folder: str = "") -> list[str]:
        """The names of those directly inside `folder`."""
        with self._explaining(missing_ok=False):
            found = self._client.list_with_delimiter((self._prefix + folder).rstrip("/") or None)["common_prefixes"]
        self._has_answered = True
        return sorted(path.rpartition("/")[2] for path in found)

    def read(self, key: str) -> Versioned | None:
        """An object that `swap` has written."""
        with contextlib.suppress(FileNotFoundError), self._explaining():
            response = self._client.get(self._prefix + key)
            meta, self._has_answered = response.meta, True
            return Versioned(bytes(response.bytes()), _version(meta), meta["last_modified"].timestamp())
        return None

    def swap(self, key: str, content: bytes, version: Any) -> Any:
        """Replace that version, or create the object if it is None. Returns the new version, or raises `Conflict`.

        No content may be written twice, since an ETag is a hash of it, and would bring an old version back.
        A request that is repeated may conflict with itself, so after a conflict the object must be read again.
        """
        with contextlib.suppress(StoreError):  # obstore does not repeat such a request if its connection is dropped.
            return self._put_if(key, content, version)
        return self._put_if(key, content, version)

    def check_writable(self) -> None:
        """Raise unless the store takes writes, and refuses those whose condition fails. This is done once."""
        if self._clock_offset is not None:
            return
        key = f".probe-{uuid.uuid4().hex}"
        try:
            first = self._probe(key, None)
            self._probe(key, first)
            for stale in (None, first):
                with contextlib.suppress(Conflict):
                    self.swap(key, uuid.uuid4().bytes, stale)
                    raise self._not_conditional()
            if (probe := self.read(key)) is None:
                raise self._not_conditional()
            self._clock_offset = probe.written - time.time()
        finally:
            with contextlib.suppress(StoreError):
                self.discard(key)

    def discard(self, key: str) -> None:
        """Delete an object that `swap` has written."""
        self.delete([key])

    def now(self) -> float:
        """The store's time, as nearly as it is known. So machines need not agree on the time."""
        return time.time() + (self._clock_offset or 0)

    def _client_for(self, content: bytes) -> Any:
        return self._bulk_client if len(content) > 2**18 else self._client

    def _put_if(self, key: str, content: bytes, version: Any) -> Any:
        try:
            with self._explaining():
                return _version(self._client_for(content).put(self._prefix + key, content, mode=version or "create"))
        except FileNotFoundError:
            raise Conflict from None

    def _probe(self, key: str, version: Any) -> Any:
        try:
            return self.swap(key, content := uuid.uuid4().bytes, version)
        except Conflict:
            if (found := self.read(key)) is None or found.content != content:
                raise self._not_conditional() from None
            return found.version
        except StoreError as error:
            raise self._not_conditional() if "501 Not Implemented" in str(error) else error from None

    def _not_conditional(self) -> UsageError:
        return UsageError(
            f"run.mirror: the store of {self.url} does not honour conditional writes (If-Match and If-None-Match), "
            "so two machines could write one run. Upgrade it, or use another store."
        )

    def _connect(self, bucket: str, **timeouts: str) -> Any:
        names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "AZURE_STORAGE_ENDPOINT")
        plain = {"allow_http": True} if any(os.environ.get(name, "").startswith("http://") for name in names) else {}
        return self._obstore.store.from_url(bucket, client_options=timeouts | plain, retry_config=_RETRIES)

    @contextlib.contextmanager
    def _explaining(self, missing_ok: bool = True) -> Iterator[None]:
        """The library's own error is not chained, since a store's answer may repeat the credentials."""
        errors = self._obstore.exceptions
        try:
            yield
        except (errors.AlreadyExistsError, errors.PreconditionError):
            raise Conflict from None
        except (errors.BaseError, OSError, ValueError) as error:
            if missing_ok and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                raise FileNotFoundError from None
            raise StoreError(f"Cannot use {self.url}: {_cause(error)}.") from None


class FolderStore(Store):
    """`file://`. A file system has no If-Match, but only one writer can create a name. So each version has its own."""

    def __init__(self, url: str) -> None:
        if not os.path.isdir(parent := os.path.dirname(url.removeprefix("file://") or "/")):
            raise UsageError(f"{url}: there is no folder {parent}. Is its disk mounted?")
        super().__init__(url)

    def describe(self, key: str) -> dict[str, Any] | None:
        return super().describe(key) if os.path.isfile(self._path(key)) else None

    def read(self, key: str) -> Versioned | None:
        while versions := self._versions(key):
            if found := super().read(f"{key}/{versions[-1]}"):  # If not, a writer has just replaced it.
                return found._replace(version=versions[-1])
        return None

    def put(self, key: str, content: bytes) -> None:
        if not key.startswith("."):  # A run's objects come after its head, so the store's folder must be there.
            self._check_mounted()
        super().put(key, content)
        with self._explaining(missing_ok=False):
            atomic.sync(self._path(key))  # obstore does not, and the machine may be lost just after the commit.

    def swap(self, key: str, content: bytes, version: Any) -> Any:
        if version:
            self._check_mounted()
        if self._versions(key)[-1:] != ([version] if version else []):
            raise Conflict
        self._create(f"{key}/{(new := (version or 0) + 1)}", content)
        *older, newest = self._versions(key) or [0]
        self.delete([f"{key}/{number}" for number in older])
        if newest != new:  # The name was free only because a later writer had deleted it.
            raise Conflict
        return new

    def discard(self, key: str) -> None:
        self.delete(list(self.sizes(key)))
        with contextlib.suppress(OSError):
            self._path(key).rmdir()

    def _versions(self, key: str) -> list[int]:
        """obstore's listing skips a file that is deleted meanwhile, and so may find no version at all."""
        with self._explaining(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(int(name) for name in os.listdir(self._path(key)) if name.isdecimal())
        return []

    def _create(self, key: str, content: bytes) -> None:
        """The name appears only once the content is on the disk. Raises `Conflict` if it is taken."""
        path = self._path(key)
        draft = path.with_name(f".{uuid.uuid4().hex}.partial")
        with self._explaining(missing_ok=False):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(content)
                atomic.sync(draft)
                os.link(draft, path)
            except FileExistsError:
                raise Conflict from None
            finally:
                draft.unlink(missing_ok=True)
            atomic.sync(path.parent)

    def _check_mounted(self) -> None:
        if not os.path.isdir(self._path("")):
            raise StoreError(f"Cannot use {self.url}: the folder has gone. Is its disk mounted?")

    def _path(self, key: str) -> Path:
        return Path(f"/{self._prefix}{key}")

    def _connect(self, bucket: str, **timeouts: str) -> Any:
        return self._obstore.store.LocalStore()


def open_store(url: str) -> Store:
    """A process keeps its connections, and what it has found out about the store, for the next trial."""
    return _open_store(url, os.getpid(), tuple(sorted(_settings().items())))


@functools.lru_cache(maxsize=16)
def _open_store(url: str, *_cache_key: object) -> Store:
    return FolderStore(url) if url.startswith("file://") else Store(url)


def _settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT)}


def _version(meta: Any) -> dict[str, str]:
    """S3 and Azure know a version by its ETag, and GCS by a number."""
    return {key: meta[key] for key in ("e_tag", "version") if meta[key] is not None}


def _cause(error: Exception) -> str:
    """An error's first sentences, with the code of the store's answer in place of its body, and with no secret."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    cause = re.split(r"\n|<\?xml|<Error|: \{", text)[0].rstrip(" .:") + (f" ({code[1]})" if code else "")
    cause = re.sub(r"(?<=://)[^/\s]*@|\?\S+| in [\d.]+\w?s, after \d+ retries.*?(?= - )", "", cause)
    for name, value in _settings().items():
        if len(value) >= 6 and re.search("KEY|SECRET|TOKEN|SAS", name):
            cause = cause.replace(value, "***")
    return cause
