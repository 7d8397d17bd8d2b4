from pathlib import Path

import pytest

from tests.resuming import train

ROWS = """
import pathlib, torch

def rows():
    first = int(pathlib.Path("unnamed.txt").read_text())
    return torch.utils.data.TensorDataset(torch.arange(120.0).view(60, 2), (torch.arange(60) + first) % 2)
"""


@pytest.mark.parametrize("first", ["0", "1"])
def test_a_resume_warns_if_the_dataset_gives_other_rows(project, caplog, first):
    Path("rows.py").write_text(ROWS)
    Path("unnamed.txt").write_text("0")
    job = ["data=custom", "data.train._target_=rows.rows", "train.max_steps=4"]
    train(*job, "run.pause_at=2")
    Path("unnamed.txt").write_text(first)
    train(*job)
    assert ("does not give the rows that it gave before" in caplog.text) == (first == "1")
