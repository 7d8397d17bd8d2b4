"""Telling a URL from a local path, so that `s3://bucket/run` never becomes a folder named `s3:`."""

import os
import re

from runner.errors import UsageError

# One slash is enough, since `Path` turns `s3://bucket` into `s3:/bucket`. A single letter is a drive, not a scheme.
_URL = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+:/")
_SECRETS = re.compile(r"(?<=/)[^/:@]*:.*(?=@)|(?<=\?).+")

DOWNLOAD_IT = "Download it first, or mount its bucket, and give that path."
UPLOAD_IT = "Write it to a local path, and upload it from there."


def is_url(value: object) -> bool:
    """Whether `value` is a URL, as text or as what `Path` makes of one."""
    return isinstance(value, str | os.PathLike) and bool(_URL.match(os.fsdecode(value)))


def refuse_url(value: object, where: str, advice: str) -> None:
    """Raise if `value` is a URL. `where` names the key or argument, and `advice` is a sentence on what to use."""
    if is_url(value):
        shown = _SECRETS.sub("***", str(value))  # A password or a signature must not reach a log.
        raise UsageError(f"{where}: {shown} is a URL, but this takes a local path. {advice}")
