from pathlib import Path

import pytest

from runner.errors import UsageError
from runner.state.checkpoints import Checkpoints
from runner.urls import is_url, refuse_url


@pytest.mark.parametrize("url", ["s3://b/run", "GS://b", "file:///tmp/x", "git+https://h/r", "simplecache::s3://b/k"])
def test_a_url_is_known_as_text_and_as_a_path(url):
    assert is_url(url)
    assert is_url(Path(url))


@pytest.mark.parametrize("value", ["outputs", "/data/s3:/b", "./s3://b", "C:/data", "12:30/run", "a:b/c", "", None, 3])
def test_anything_else_is_no_url(value):
    assert not is_url(value)
    refuse_url(value, "run.root", "Use run.mirror.")


@pytest.mark.parametrize("kind", [str, Path])
def test_a_refusal_shows_no_password_or_signature(kind):
    with pytest.raises(UsageError, match=r"^data.path: https:/+\*\*\*@host/x.csv\?\*\*\* is a URL.* Download it\.$"):
        refuse_url(kind("https://me:se/cret@host/x.csv?sig=secret"), "data.path", "Download it.")


@pytest.mark.parametrize("kind", [str, Path])
def test_checkpoints_refuse_a_url_and_name_the_mirror(kind):
    with pytest.raises(UsageError, match=r"use run\.mirror"):
        Checkpoints(kind("s3://bucket/run"))
