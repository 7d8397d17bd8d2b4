import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from tests.resuming import SMALL, train
from tests.runs import assert_same_run, directory, history, result, weights

pytestmark = pytest.mark.usefixtures("project")

TABLE = [*SMALL, "data=table", "data.path=a.csv", "data.target=y"]
CODED = [*SMALL, "callbacks=[{_target_:mine.Counter}]"]
COUNTER = """
class Counter:
    def __call__(self, runner): pass
    def state_dict(self): return 1
    def load_state_dict(self, state): pass
"""


def write_table(rows):
    Path("a.csv").write_text("x,y\n" + "".join(f"{row * row % 37 / 7},{row % 2}\n" for row in range(rows)))


def write_code(text):
    Path("mine.py").write_text(text)
    sys.modules.pop("mine", None)


def assert_offers_both(ended, status, what):
    assert ended.status == status
    assert all(text in ended.err for text in (what, "run.resume=force", "run.resume=restart"))


@pytest.mark.parametrize("pause", [1, "null"], ids=["paused", "finished"])
def test_changed_data_is_refused_until_it_is_forced(cli, pause):
    write_table(40)
    run = train(*TABLE, f"run.pause_at={pause}")
    before = result(run)
    write_table(41)
    assert_offers_both(cli(*TABLE), 2, "a.csv has changed")
    assert result(run) == before
    assert cli(*TABLE, "run.resume=force").status == cli(*TABLE).status == 0
    assert result(run)["status"] == "finished"


def test_changed_code_warns_in_an_unfinished_run_and_is_refused_in_a_finished_one(cli):
    write_code(COUNTER)
    train(*CODED, "run.pause_at=5")
    write_code(COUNTER + "FIXED = True\n")
    assert_offers_both(cli(*CODED), 0, "mine.py has changed")
    write_code(COUNTER)
    assert_offers_both(cli(*CODED), 2, "mine.py has changed")


def test_state_that_the_new_code_lacks_is_dropped_only_when_forced(cli):
    write_code(COUNTER)
    train(*CODED, "run.pause_at=5")
    write_code(COUNTER.partition("    def state_dict")[0])
    assert_offers_both(cli(*CODED), 2, "unexpected: callbacks")
    forced = cli(*CODED, "run.resume=force")
    assert (forced.status, "callbacks" in forced.err) == (0, True)


def test_restart_moves_the_run_aside_each_time_that_a_person_asks():
    first = train(*SMALL)
    for _ in range(2):
        again = train(*SMALL, "run.resume=restart")
    assert sorted(os.listdir("outputs")) == [directory(first).name + suffix for suffix in ("", ".old-1", ".old-2")]
    assert_same_run(again, f"{first['dir']}.old-1")


@pytest.mark.parametrize(
    ("job", "count"), [("SLURM_JOB_ID", "SLURM_RESTART_COUNT"), ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")]
)
def test_restart_is_not_repeated_when_a_launcher_restarts_the_job(monkeypatch, job, count):
    expected, steps = train(*SMALL), []
    monkeypatch.setenv(job, "71")
    for restarts, pause in enumerate([5, 12, 30]):
        monkeypatch.setenv(count, str(restarts))
        ended = train(*SMALL, "run.resume=restart", f"run.pause_at={pause}", callbacks=[steps.append])
    assert (len(steps), len(os.listdir("outputs"))) == (30, 2)
    assert_same_run(ended, f"{expected['dir']}.old-1")


def test_a_new_run_beside_a_nearly_identical_one_says_what_differs(cli):
    train(*SMALL)
    err = cli(*SMALL, "model.dropout=0.25").err
    assert ("This is a new run" in err, "-> 0.25" in err, "init.parts" in err) == (True, True, False)


def test_a_run_that_has_only_lost_its_result_is_not_called_new(cli):
    train(*SMALL)
    Path(train(*SMALL, "model.dropout=0.25")["dir"], "result.json").unlink()
    err = cli(*SMALL, "model.dropout=0.25").err
    assert ("Resuming" in err, "This is a new run" in err) == (True, False)


@pytest.mark.parametrize(
    "options",
    [
        "model.batch_norm=true train.ema=0.9 scheduler=multistep scheduler.lr.milestones=[1,3]",
        "train.precision=fp16 optimizer=sgd scheduler=plateau scheduler.lr.patience=2 scheduler.lr.threshold=0.9",
        "data=custom data.train._target_=scripts.crash_subject.Noisy run.workers=0 train.batch_size=14 "
        "callbacks=[{_target_:scripts.crash_subject.Drift}]",
    ],
)
def test_the_printed_command_continues_a_run_with_the_bits_of_an_unbroken_longer_one(cli, options):
    config = [*SMALL, *options.split()]
    short, longer = train(*config, "train.epochs=2"), train(*config, "train.epochs=4", "run.root=unbroken")
    err = cli(*config, "train.epochs=4", "run.pause_at=1").err
    assert "This is a new run" in err
    (command,) = [shlex.split(line) for line in err.splitlines() if "python -m runner" in line]
    ended = cli(*command[3:])
    assert (ended.status, "left out" in ended.err) == (0, False)
    continued = ended.out.split()[-1]
    for which in ("last", "best"):
        torch.testing.assert_close(weights(continued, which), weights(longer, which), rtol=0, atol=0)
    assert history(short) + history(continued) == history(longer)
    assert result(continued)["metrics"] == longer["metrics"]
