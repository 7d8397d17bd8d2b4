import os

import pytest

from runner.trackers import process
from tests.trackers.mlflow_server import NO_TELEMETRY


@pytest.fixture(autouse=True)
def _no_real_tracker(monkeypatch, tmp_path):
    """No client sees the user's own servers, keys or settings. A busy machine gets time to send."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}_DIR": str(tmp_path / ".wandb") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in (NO_TELEMETRY | folders | {"NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(process, "EXIT_SECONDS", 200)
    monkeypatch.setattr(process, "CHECK_SECONDS", 200)
    monkeypatch.setattr(process, "_unresponsive", {})
