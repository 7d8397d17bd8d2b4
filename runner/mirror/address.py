"""The URLs of object stores. Checking one imports no library and makes no request."""

import os
from urllib.parse import urlsplit

from runner.errors import UsageError
from runner.urls import is_url

SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss", "adl", "file")
_FORMS = "Write s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///shared/folder."


def check_url(value: str | os.PathLike[str], where: str) -> str:
    """The URL without a closing slash. One that may hold a secret is refused without being repeated."""
    text = os.fspath(value)
    if not is_url(text):
        raise UsageError(f"{where}: {text!r} is not a URL. {_FORMS}")
    scheme, _, rest = text.partition(":/")
    if (scheme := scheme.lower()) not in SCHEMES:
        advice = " Give a server of your own as AWS_ENDPOINT_URL." if scheme.startswith("http") else ""
        raise UsageError(f"{where}: runner has no store for {scheme}://. {_FORMS}{advice}")
    if scheme == "file":
        if rest.startswith("/") and not rest.startswith("//"):
            raise UsageError(f"{where}: {text} needs an absolute path, after three slashes. {_FORMS}")
        return f"file://{os.path.normpath('/' + rest.lstrip('/'))}"
    rest = rest.strip("/")  # `Path` has turned `s3://bucket` into `s3:/bucket`.
    user, has_user, _ = rest.partition("@")
    # On Azure, container@account is the usual form. A secret key may hold a slash.
    if "?" in rest or (has_user and (":" in user or not (scheme.startswith("abfs") or "/" in user))):
        raise UsageError(
            f"{where}: the URL holds credentials or a query, which would be stored with the run. "
            "Give them in the store's usual variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    if not rest or {"", ".", ".."} & set(rest.split("/")):
        raise UsageError(f"{where}: {text} needs a bucket, and no empty part, `.` or `..` in its path. {_FORMS}")
    return f"{scheme}://{rest}"


def split_url(url: str) -> tuple[str, str]:
    """The bucket's URL, and the prefix within it. That is plain text, in which `%` and `#` stand for themselves."""
    scheme = urlsplit(url).scheme
    bucket, _, prefix = url.removeprefix(f"{scheme}://").partition("/")
    return f"{scheme}://{bucket}", prefix
