"""Every release opens the mirrors that earlier ones wrote."""

import re
import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner.mirror.head import FORMAT
from runner.mirror.reading import BEST_WEIGHTS, local_path
from runner.rundir.provenance import read_attempts
from scripts.make_fixture import FIXTURES, OVERRIDES
from scripts.make_mirror_fixture import SEARCH
from tests.runs import result, weights


@pytest.fixture(params=range(1, FORMAT + 1))
def url(request, project, monkeypatch):
    pytest.importorskip("obstore")
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / ".cache"))
    shutil.copytree(FIXTURES / f"mirror-{request.param}", "mirror")
    shutil.copy(FIXTURES / "format-1" / "rows.csv", ".")
    return f"file://{project}/mirror"


def test_a_run_in_a_mirror_of_any_released_format_resumes(url):
    resumed = runner.run([*OVERRIDES, f"run.mirror='{url}'"])
    assert [attempt["step"] for attempt in read_attempts(resumed["dir"])] == [0, 10]
    torch.testing.assert_close(
        weights(resumed, "last"), weights(FIXTURES / "format-1" / "expected", "last"), rtol=1e-3, atol=1e-4
    )
    assert result(local_path(f"{url}/{Path(resumed['dir']).name}.old-1", BEST_WEIGHTS, "RUN"))["step"] == 4


def test_a_search_in_a_mirror_of_any_released_format_is_found(url):
    pytest.importorskip("optuna")
    (listed,) = (row for row in runner.list_runs(url) if row["status"] == "finished")
    (trial,) = runner.multirun([*SEARCH, f"run.mirror='{url}'"])
    assert (trial["id"], read_attempts(trial["dir"])[-1]["host"]) == (listed["id"], "host")
    assert len(list(Path("mirror/.sweeps").glob("search-*"))) == 1


def test_a_mirrors_fixture_holds_no_absolute_path(url):
    files = [file.read_bytes() for file in Path("mirror").rglob("*") if file.is_file()]
    assert not any(re.search(rb"""[\s"'=]/[a-z]{3,}/""", data) for data in files)
