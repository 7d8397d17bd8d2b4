from pathlib import Path

import pytest

from runner.errors import UsageError
from runner.state.checkpoints import Checkpoints
from tests.resuming import SMALL, Killed, kill_at, train
from tests.runs import directory, history

pytestmark = pytest.mark.usefixtures("project")

QUIET = [*SMALL, "run.checkpoint.every_seconds=null"]
NOISY = [*QUIET, "optimizer.lr=0.5", "train.eval_every=2", "run.checkpoint.keep=1"]
"""Its validation scores go up and down."""


def saved(run):
    return list(Checkpoints(directory(run) / "checkpoints").committed())


def best_and_last(run, count, metric="val/loss", sign=1):
    ranked = sorted((sign * line[metric], line["step"]) for line in history(run) if metric in line)
    return sorted({*(step for _, step in ranked[:count]), run["step"]})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("keep_every=7", [7, 14, 21, 28, 30]),
        ("keep_every=8 every_steps=5", [8, 16, 24, 25, 30]),
        ("keep=all every_steps=9", [9, 18, 27, 30]),
        ("every_steps=9", [27, 30]),
    ],
)
def test_these_checkpoints_are_saved_and_kept(options, expected):
    assert saved(train(*QUIET, *(f"run.checkpoint.{option}" for option in options.split()))) == expected


@pytest.mark.parametrize(("metric", "sign"), [("val/loss", 1), ("val/accuracy", -1)])
def test_keep_best_keeps_the_best_validations(metric, sign):
    run = train(*NOISY, "run.checkpoint.keep_best=3", f"train.monitor={metric}")
    assert saved(run) == best_and_last(run, 3, metric, sign) != [26, 28, 30]
    assert run["best_step"] in saved(run)


@pytest.mark.parametrize("where", ["_commit", "_prune"])
def test_keep_best_is_right_after_a_crash_before_or_after_every_commit(monkeypatch, where):
    real, seen = getattr(Checkpoints, where), set()

    def crash_once(self, *arguments):
        if (place := (*self.committed(), *arguments[:1])) not in seen:
            seen.add(place)
            raise Killed
        return real(self, *arguments)

    monkeypatch.setattr(Checkpoints, where, crash_once)
    run = None
    while run is None:
        try:
            run = train(*NOISY, "run.checkpoint.keep_best=3")
        except Killed:
            continue
    assert (saved(run), len(seen) > 4) == (best_and_last(run, 3), True)


@pytest.mark.parametrize("option", ["keep_every=4", "keep_best=3", "keep=all"])
def test_a_resume_without_the_option_deletes_nothing_that_it_kept(option):
    kill_at(19, *NOISY, "run.checkpoint.every_steps=2", f"run.checkpoint.{option}")
    (run,) = Path("outputs").iterdir()
    told = saved(run) if option == "keep=all" else saved(run)[:-1]
    train(*NOISY, "run.checkpoint.every_steps=1", "run.pause_at=25")
    train(*NOISY)
    assert len(told) > 1
    assert {*told, 30} <= set(saved(run)) <= {*told, 18, 30}


@pytest.mark.parametrize("is_branch", [False, True])
def test_keep_best_adopts_a_best_checkpoint_from_before_it_was_set(is_branch):
    source = train(*NOISY, "run.root=whole")
    step = source["best_step"]
    branch = [f"init.source={source['dir']}", f"init.step={step}", "init.parts=all"] * is_branch
    if not is_branch:
        train(*NOISY, f"run.pause_at={step}")
    assert saved(train(*NOISY, *branch, "run.checkpoint.keep_best=1")) == [step, 30] != [30, 30]


@pytest.mark.parametrize(
    ("option", "expected"), [("keep=all", [10, 15, 20, 25, 30]), ("keep_every=10", [10, 20, 25, 30])]
)
def test_an_option_applies_to_an_attempt_that_starts_at_the_last_step(option, expected):
    run = train(*QUIET, "run.checkpoint.every_steps=5", "run.checkpoint.keep=5")
    (directory(run) / "result.json").unlink()
    assert saved(train(*QUIET, f"run.checkpoint.{option}")) == expected


def test_a_damaged_record_keeps_all_that_is_there(caplog):
    run = train(*QUIET, "run.checkpoint.keep_every=4", "run.pause_at=13")
    (directory(run) / "retention.json").write_bytes(b"\0" * 9)
    assert saved(train(*QUIET)) == [4, 8, 12, 13, 30]
    assert "retention.json is damaged" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("run.checkpoint.keep_best=2 train.monitor=null", "keep_best: there is no score"),
        ("run.checkpoint.keep=al", "Did you mean 'all'"),
        ("run.checkpoint.keep_every=0", "keep_every: must be at least 1"),
    ],
)
def test_a_mistake_names_its_key(overrides, message):
    with pytest.raises(UsageError, match=message):
        train(*QUIET, *overrides.split())
