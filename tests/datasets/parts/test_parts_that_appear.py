"""A part that appears after the fingerprint is taken, and before the folder is read, must never count in silence."""

from pathlib import Path

import pytest

import runner
from runner.datasets.parts import reading
from runner.errors import RunError

ROWS = "x,y\n" + "".join(f"{row / 7},{'ab'[row % 2]}\n" for row in range(40))
JOB = ["data=table", "data.path=d", "data.target=y", "train.epochs=1"]
LATE = Path("d/late.csv")


@pytest.fixture
def add_part_at_next_read(project, monkeypatch):
    Path("d").mkdir()
    Path("d/first.csv").write_text(ROWS)
    find_parts = reading.find_parts

    def add_and_find(path):
        LATE.write_text(ROWS)
        monkeypatch.setattr(reading, "find_parts", find_parts)
        return find_parts(path)

    return lambda: monkeypatch.setattr(reading, "find_parts", add_and_find)


def test_training_stops_and_the_next_run_in_the_process_reads_what_is_there(add_part_at_next_read):
    add_part_at_next_read()
    with pytest.raises(RunError, match="d changed while the run was starting"):
        runner.run(JOB)
    LATE.unlink()
    assert sum(runner.run(JOB)["rows"].values()) == 40
    LATE.write_text(ROWS)
    assert sum(runner.run([*JOB, "seed=1"])["rows"].values()) == 80


def test_the_test_split_is_not_scored(add_part_at_next_read, cli):
    run = runner.run(JOB)["dir"]
    add_part_at_next_read()
    assert "d has changed since training" in cli("evaluate", run).err
