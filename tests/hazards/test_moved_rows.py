"""What a run has inherited from its source stays known, whatever becomes of the source."""

import shutil

import pytest

from tests.editing import JOB, write_net, write_table

TOO_GOOD, MOVED = "may be too good", "which trained on another d.csv"


@pytest.fixture
def start(cli, project):
    def start(name, *overrides):
        done = cli(*JOB, f"name={name}", *overrides)
        assert done.status == 0, done.err
        return done.out.rpartition("Directory: ")[2].strip(), done.err

    write_net()
    write_table()
    return start


@pytest.mark.parametrize("fate", ["stays", "is trained again", "is deleted"])
def test_each_score_of_a_run_whose_source_had_other_rows_comes_with_one_warning(cli, start, fate):
    source, _ = start("source")
    write_table(1)
    child, said = start("child", f"init.source={source}", "run.pause_at=2")
    assert said.count(TOO_GOOD) == 1
    if fate == "is trained again":
        start("source", "run.resume=restart")
    elif fate == "is deleted":
        shutil.rmtree(source)
    for _ in "resume", "finished":
        assert start("child", f"init.source={source}")[1].count(TOO_GOOD) == 1
    assert MOVED in cli("evaluate", child).err


def test_a_source_that_is_later_trained_on_other_rows_casts_no_doubt(cli, start):
    source, _ = start("source")
    child, _ = start("child", f"init.source={source}")
    write_table(1)
    start("source", "run.resume=restart")
    write_table()
    assert cli("evaluate", child).err == ""
    assert TOO_GOOD not in start("child", f"init.source={source}")[1]
