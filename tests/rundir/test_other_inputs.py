"""Files that a task or a dataset is given, and that every attempt reads."""

import pytest

from tests.editing import JOB, OWN_NET, write, write_net, write_table
from tests.resuming import train
from tests.runs import result

CODE = """
from pathlib import Path
import torch

class Task:
    def __init__(self, teacher_path=None, plot_path=None):
        self.gain, self.plot_path = float(Path(teacher_path).read_text()) if teacher_path else 1, plot_path
    def __call__(self, model, batch):
        output = model(batch["numbers"])
        if self.plot_path:
            Path(self.plot_path).write_text(str(output.sum()))
        return (output - self.gain).square().mean()

def rows(paths):
    gain = sum(float(Path(path).read_text()) for path in paths)
    return [(torch.tensor([gain * row / 40]), row % 2) for row in range(40)]
"""
TASK = [*JOB, "task=custom", "task._target_=own.Task"]
JOBS = {
    "task": [*TASK, "+task.teacher_path=b.txt"],
    "dataset": [
        *OWN_NET,
        "data=custom",
        "data.train._target_=own.rows",
        "+data.train.paths=[a.txt,b.txt]",
        "train.epochs=6",
    ],
}
FORK = "run.resume=fork"


@pytest.fixture(autouse=True)
def _files(project):
    write_net()
    write_table()
    write({"own.py": CODE, "a.txt": "1", "b.txt": "1"})


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_changed_file_gets_a_warning_or_a_fork(job, caplog):
    first = train(*job)
    assert (train(*job), "WARNING" in caplog.text) == (first, False)
    write({"b.txt": "2"})
    assert (train(*job), "has changed" in caplog.text) == (first, True)
    assert train(*job, FORK)["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]
    write({"b.txt": "1"})
    assert train(*job, FORK) == first


def test_a_resume_across_a_changed_file_is_on_record_once():
    train(*JOBS["task"], "run.pause_at=2")
    write({"b.txt": "2"})
    train(*JOBS["task"], "run.pause_at=4")
    expected = {"step": 2, "kind": "file", "what": "b.txt (task.teacher_path) has changed"}
    assert result(train(*JOBS["task"]))["changes"] == [expected]


def test_a_file_that_the_task_writes_is_no_input(caplog):
    job = [*TASK, "+task.plot_path=a.txt", FORK]
    paused = train(*job, "run.pause_at=3")
    assert (train(*job)["dir"], train(*job)["dir"]) == (paused["dir"], paused["dir"])
    assert caplog.text.count("WARNING") == caplog.text.count("counts as an output") == 1
