"""`debug=fast` and `debug=overfit`."""

import json
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.cli.composing import Composer
from tests.resuming import SMALL
from tests.runs import assert_same_run, history, weights

SUBJECTS = "tests.distributed.subjects"
STREAM = ["data=custom", f"data.train._target_={SUBJECTS}.Stream", "+data.train.rows=30", "train.max_steps=900"]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_fast_takes_the_real_runs_first_steps_whatever_its_budget(project):
    write("conf/experiment/long.yaml", "# @package _global_\ntrain: {max_steps: 100000, batch_size: 5}")
    job = ["experiment=long", "scheduler=cosine"]
    result = runner.run([*job, "debug=fast"])
    assert (result["status"], result["reason"], result["step"]) == ("finished", "debug", 3)
    assert Path(result["dir"]).name.startswith("debug-long-")
    torch.testing.assert_close(weights(result), weights(runner.run([*job, "run.pause_at=3"])), rtol=0, atol=0)
    assert all(result["metrics"][f"{split}/accuracy"] * 10 % 1 == 0 for split in ("val", "test"))


@pytest.mark.parametrize("data", [[], ["data.augment.crop=1", "train.accumulate=2"], ["sampler=balanced"], STREAM])
def test_overfit_learns_one_batch_by_heart_and_resumes_exactly(project, data):
    job = ["debug=overfit", "train.debug.steps=60", "optimizer.lr=0.02", "model.width=32", "model.dropout=0", *data]
    job += [f"data.val={{_target_:{SUBJECTS}.Stream,rows:11}}", "train.batch_size=8"] if data is STREAM else []
    runner.run([*job, "run.pause_at=47"])
    assert_same_run(result := runner.run(job), runner.run([*job, "run.root=unbroken"]))
    assert result["metrics"]["val/accuracy"] == 1
    assert history(result)[-1]["train/loss"] < 0.01
    assert not any(name.startswith("test/") for name in result["metrics"])


def test_debug_runs_stay_out_of_leaderboards(cli):
    real = runner.run(SMALL)
    runner.run([*SMALL, "debug=overfit", "train.debug.steps=5", "name=mine"])
    assert [row["id"] for row in json.loads(cli("list", "--json").out)] == [real["id"]]
    assert "only debug runs" in cli("-m", *SMALL, "debug=fast", "seed=0,1").out
    assert [trial["step"] for trial in runner.multirun([*SMALL, "debug=fast", "seed=0,1"])] == [3, 3]


def test_a_debug_run_starts_again_after_an_edit(project):
    job = ["debug=fast", "callbacks=[{_target_:mine.note}]"]
    for value in (1, 2):
        write("mine.py", f"def note(run):\n    run.log({{'mine': {value}}})")
        assert history(runner.run(job))[-1]["mine"] == value
        del sys.modules["mine"]  # The next command is another process.


def test_a_users_own_debug_options_and_flag_still_work(project, cli):
    write("conf/debug/mine.yaml", "# @package _global_\ntrain: {epochs: 2}")
    write("conf/debug/overfit.yaml", "# @package _global_\ntrain: {epochs: 3}")
    write("conf/experiment/long.yaml", "# @package _global_\ntrain: {epochs: 9}")
    for choice, epochs in ("+debug=mine", 2), ("debug=mine", 2), ("+debug=overfit", 3):
        train = Composer().job(["experiment=long", choice]).config.train
        assert (train.epochs, train.debug) == (epochs, None)
    assert "write +debug=true" in cli("debug=true").err
    assert "Did you mean 'fast'" in cli("debug=fats").err
    for text, value in {"true": True, "verbose": "verbose", "0.1": 0.1, "null": None}.items():
        assert Composer().job([f"+debug={text}"]).raw["debug"] == value
    assert Composer().job(["debug=fast", "debug=null"]).raw == Composer().job([]).raw
    write("conf/project_defaults.yaml", "# @package _global_\ndebug: false")
    assert [Composer().job(given).raw["debug"] for given in ([], ["debug=True"], ["debug=null"])] == [False, True, None]
    assert "debug" not in Composer().job(["~debug"]).raw
    assert cli("-m", "debug=true,false", "train.max_steps=1").status == 0
    assert len(json.loads(cli("list", "--json").out)) == 2
