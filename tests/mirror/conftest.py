import os
import uuid

import pytest

from tests.mirror.s3 import FaultyS3


@pytest.fixture(scope="session")
def _server():
    pytest.importorskip("obstore")
    pytest.importorskip("moto")
    with FaultyS3() as server:
        yield server


@pytest.fixture
def s3(_server, project, monkeypatch):
    """An empty prefix in a bucket on loopback. Its `url` is for `run.mirror`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (_server.environment | {"XDG_CACHE_HOME": str(project / ".cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("runner.mirror.store._RETRIES", {"max_retries": 0})  # The product's own retries are on trial.
    _server.prefix, _server.fault, _server.requests = uuid.uuid4().hex[:8], None, []
    yield _server
    _server.fault = None
