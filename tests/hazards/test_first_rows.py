from pathlib import Path

import pytest

import runner
from tests.resuming import train

ROWS = """
import pathlib, torch

def rows():
    first = int(pathlib.Path("unnamed.txt").read_text())
    return torch.utils.data.TensorDataset(torch.arange(120.0).view(60, 2), (torch.arange(60) + first) % 2)
"""


JOB = ["data=custom", "data.train._target_=rows.rows", "train.max_steps=4"]
WARNING = "resumed at step 2, your dataset gave other rows"


@pytest.fixture(autouse=True)
def _paused(project):
    Path("rows.py").write_text(ROWS)
    Path("unnamed.txt").write_text("0")
    train(*JOB, "run.pause_at=2")
    Path("unnamed.txt").write_text("1")


def test_a_resume_on_other_rows_warns_and_so_does_its_result(caplog):
    for _ in range(2):
        caplog.clear()
        train(*JOB)
        assert WARNING in caplog.text
    assert runner.list_runs()[0]["doubts"] == ["the dataset gave other rows after a resume"]


def test_an_attempt_on_other_rows_that_saved_nothing_does_not_count(caplog):
    with pytest.raises(ZeroDivisionError):
        runner.run(JOB, callbacks=[lambda run: 1 / 0])
    caplog.clear()
    Path("unnamed.txt").write_text("0")
    train(*JOB)
    assert WARNING not in caplog.text
    assert "doubts" not in runner.list_runs()[0]
