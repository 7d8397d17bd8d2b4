"""Runs on one, two and three ranks, with gloo. A few jobs make them all, and the tests look at what they left."""

import contextlib
import math
from pathlib import Path

import pytest
import torch

from runner.rundir.provenance import read_attempts
from runner.state.checkpoints import Checkpoints
from tests.distributed.cases import BASE, MLP, SUBJECTS, TRAIN, run_cases, write_data
from tests.runs import assert_same_run, history, result, weights


def custom(model, task=None):
    chosen = ["task=custom", f"task._target_={SUBJECTS}.{task}"] if task else []
    return [*BASE, "model=custom", f"model._target_={SUBJECTS}.{model}", *chosen]


WEIGHTED = "loss={_target_:torch.nn.CrossEntropyLoss,weight:[0.1,1,5]}"
STREAM = [*TRAIN, "model.width=8", "data=custom", f"data.train._target_={SUBJECTS}.Stream", "+data.train.rows=30"]
STREAM += [f"data.val={{_target_:{SUBJECTS}.Stream,rows:11}}", "train.max_steps=21", "train.eval_every=7"]
SCHEDULED = [*MLP, "scheduler=multistep", "scheduler.lr.milestones=[1,2]"]
AGREEING = {
    "plain": SCHEDULED,
    "empty shares": [*MLP, "train.batch_size=1", "train.epochs=1", "optimizer.lr=0.01"],
    "class weights": [*MLP, WEIGHTED],
    "accumulation": [*MLP, WEIGHTED, "train.accumulate=3"],
    "clipping and EMA": [*MLP, WEIGHTED, "train.clip_norm=0.1", "train.ema=0.9"],
    # Whether a step overflows depends on how it is divided, so here none may. In RESUMING some do.
    "fp16": [*MLP, WEIGHTED.replace("0.1,1,5", "0.01,0.1,0.5"), "train.precision=fp16", "train.clip_norm=1"],
    "host batches": [*MLP, "run.placement=host", "seed=1"],
    "unused parameters": [*custom("Branching"), "train.accumulate=2"],
    "sparse gradients": [*custom("Sparse"), "optimizer.momentum=0"],
    "sparse layouts": [*custom("Layouts"), "train.epochs=1"],
    "a task's own weights": [*custom("Branching", "Counting"), "train.accumulate=2"],
    "two optimizers": [*custom("Pair", "TwoPhases"), "train.accumulate=2"],
    "stream": [*STREAM, "model.dropout=0"],
    "a sampler's own batches": [*MLP, f"sampler._target_={SUBJECTS}.uneven_batches", "train.accumulate=2"],
    # Eleven rows in batches of 6 leave a third rank without a batch. Unlike a ratio, a count shows rows seen twice.
    "named sets and metric objects": [
        *MLP,
        "data.val_path={a:val.npz,b:train.npz}",
        "train.limit_val_batches=3",
        "+task.metrics.counts={_target_:torchmetrics.StatScores,task:multiclass,num_classes:3,average:micro}",
        "run.eval_batch_size=6",
    ],
    "a monitored callback": [
        *MLP,
        f"callbacks=[{{_target_:{SUBJECTS}.log_on_rank_zero,event:after_validation}}]",
        "train.monitor=bleu",
        "train.patience=1",
    ],
    "overfitting": [*MLP, "debug=overfit", "train.debug.steps=9"],
}
RESUMING = {
    "dropout and BatchNorm": [*SCHEDULED, "model.dropout=0.3", "model.batch_norm=true", "optimizer=adamw"],
    "several buckets": [*MLP, "model.dropout=0.3", "model.width=600", "model.depth=3", WEIGHTED, "train.ema=0.9"],
    "fp16": [*MLP, "model.dropout=0.3", "train.precision=fp16", "train.accumulate=2", WEIGHTED],
    "a user's buffer": [*custom("Centring"), "train.accumulate=2"],
    "a sparse buffer": [*custom("Graph"), "train.accumulate=2"],
    "a task's state": [*custom("Pair", "Baseline"), "train.monitor=val/luck", "train.monitor_mode=max"],
    "two optimizers": custom("Pair", "TwoPhases"),
    "stream": [*STREAM, "model.dropout=0.3"],
}
PAUSE = "run.pause_at=17"  # In the third epoch.
MOVES = [(1, 2), (2, 1), (2, 3)]
LONG = [*MLP, "train.max_steps=100000", "train.eval_every=100000"]
COUNTED = [*MLP, "train.max_steps=70", "train.eval_every=70", "run.log_every=100", "@Collectives"]
ON_TWO = {
    "counted": COUNTED,
    "counted, weighted and accumulated": [*COUNTED, WEIGHTED, "train.accumulate=3"],
    "counted with BatchNorm": [*COUNTED, "model.batch_norm=true"],
    "rerun": [*SCHEDULED, "run.root=on2"],
    "sigterm": [*LONG, "run.root=sigterm", "@Fault sigterm 1"],
    "pause": [*LONG, "run.root=pause", "@Fault pause 1"],
    "shorter": [*MLP, "model.dropout=0.3", "train.epochs=2", "run.root=shared"],
    "longer": [*MLP, "model.dropout=0.3", "run.root=shared"],
    "longer, alone": [*MLP, "model.dropout=0.3", "run.root=alone"],
    "early stop": [*MLP, "optimizer.lr=0", "train.patience=1"],
    "slow rank 0": [*MLP, "run.root=slow", "@Dawdle"],
}
FAILING = {
    "step": ([*LONG, "@Fault error 1"], "RunError: Rank 1 failed: ValueError: out of cheese"),
    "mistake in a step": (
        [*MLP, "run.log_every=100", "run.checkpoint.every_seconds=null", "@Fault mistake 1"],
        "UsageError: task.cheese: there is none.",
    ),
    "step of rank 0": ([*LONG, "@Fault error 0"], "ValueError: out of cheese"),
    "save": ([*LONG, "run.checkpoint.every_steps=6", "@Fault full_disk 0"], "RunError: No space left on device."),
    "set-up": (custom("FailsToBuild"), "no such layer"),
    "config": ([*MLP, "train.monitor=val/acuracy"], "UsageError: train.monitor:"),
    "sparse parameter": ([*custom("Graph"), "+model.learned=true"], "UsageError: Graph.links is a sparse parameter"),
    "CSR buffer": ([*custom("Graph"), "+model.saves_csr=true"], "UsageError: Graph.by_rows cannot be saved"),
    "unequal orders": ([*MLP, f"sampler._target_={SUBJECTS}.unseeded_order"], "the ranks drew different orders"),
    "divergence": ([*LONG, "optimizer.lr=1e30"], "Diverged: The run diverged at step"),
}


def root(name, ranks):
    return f"{name.replace(' ', '_')}{ranks}"


def cases_for(ranks):
    cases = {}
    if ranks > 1:
        # These come first, so that all the rest also shows that the ranks are fit to go on after a failure.
        cases |= {name: [*case, f"run.root={root(name, ranks)}"] for name, (case, _) in FAILING.items()}
        cases["divergence again"] = cases["divergence"]
        for name, case in RESUMING.items():
            cases[f"{name}, unbroken"] = [*case, f"run.root=unbroken{ranks}", "@Sums"]
            cases[f"{name}, paused"] = [*case, f"run.root=resumed{ranks}", PAUSE]
            cases[f"{name}, resumed"] = [*case, f"run.root=resumed{ranks}"]
    cases |= {name: [*case, f"run.root=on{ranks}"] for name, case in AGREEING.items()}
    cases |= {f"to {after}": [*SCHEDULED, f"run.root={at}to{after}", PAUSE] for at, after in MOVES if at == ranks}
    cases |= {f"from {at}": [*SCHEDULED, f"run.root={at}to{after}"] for at, after in MOVES if at < after == ranks}
    return cases | (ON_TWO if ranks == 2 else {})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_data(folder)
    with contextlib.chdir(folder):
        outcomes = {ranks: run_cases(ranks, cases_for(ranks), folder) for ranks in (1, 2, 3)}
        outcomes[1] |= run_cases(1, {"from 2": [*SCHEDULED, "run.root=2to1"]}, folder)
    return folder, outcomes


@pytest.fixture
def on(made, monkeypatch):
    """`on[ranks][case]` is a list of what each rank made of the case."""
    monkeypatch.chdir(made[0])
    return made[1]


def run_of(outcomes):
    assert [outcome.error for outcome in outcomes] == [None] * len(outcomes)
    assert all(outcome.result == outcomes[0].result for outcome in outcomes)
    return outcomes[0].result


def assert_close_runs(one, other, tolerance=2e-5):
    assert Path(one["dir"]).name == Path(other["dir"]).name
    for which in ("last", "best"):
        torch.testing.assert_close(weights(one, which), weights(other, which), rtol=tolerance, atol=tolerance)
    for line, expected in zip(history(one), history(other), strict=True):
        assert line == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert one["metrics"] == pytest.approx(other["metrics"], rel=tolerance, abs=tolerance)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", AGREEING)
def test_several_ranks_agree_with_one_to_rounding(on, case, ranks):
    assert_close_runs(run_of(on[ranks][case]), run_of(on[1][case]), 2e-3 if case == "fp16" else 2e-5)


def test_a_longer_run_takes_the_steps_of_a_shorter_one_on_as_many_ranks(on):
    longer = run_of(on[2]["longer"])
    assert read_attempts(longer["dir"])[0]["shared_from"]["step"] == 14
    assert_same_run(longer, run_of(on[2]["longer, alone"]))


@pytest.mark.parametrize("ranks", [2, 3])
def test_eleven_validation_rows_give_the_same_metric(on, ranks):
    run = run_of(on[ranks]["plain"])
    assert run["rows"]["val"] == 11
    accuracies = [line["val/accuracy"] for line in history(run) if "val/accuracy" in line]
    assert accuracies == [line["val/accuracy"] for line in history(run_of(on[1]["plain"])) if "val/accuracy" in line]
    assert all(math.isclose(11 * accuracy, round(11 * accuracy)) for accuracy in accuracies)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", RESUMING)
def test_a_resume_at_the_same_world_size_is_exact(on, case, ranks):
    assert run_of(on[ranks][f"{case}, paused"])["step"] == 17
    assert_same_run(run_of(on[ranks][f"{case}, resumed"]), run_of(on[ranks][f"{case}, unbroken"]))
    said = on[ranks][f"{case}, resumed"][0].said
    assert "at step 17" in said
    assert "may differ" not in said


@pytest.mark.parametrize("case", RESUMING)
def test_every_rank_sees_the_same_weights_and_metrics(on, case):
    first, *others = on[3][f"{case}, unbroken"]
    assert all((outcome.weights, outcome.metrics) == (first.weights, first.metrics) for outcome in others)


def test_an_fp16_overflow_is_skipped_and_the_run_goes_on(on):
    run = run_of(on[3]["fp16, unbroken"])
    assert run["status"] == "finished"
    assert Checkpoints(Path(run["dir"], "checkpoints")).load()[1]["scaler"]["main"]["scale"] < 2**16


@pytest.mark.parametrize(("before", "after"), MOVES)
def test_another_world_size_goes_on_from_the_same_row_and_says_so(on, before, after):
    outcomes = on[after][f"from {before}"]
    assert_close_runs(run_of(outcomes), run_of(on[1]["plain"]))
    assert f"the bits may differ: world size {before} -> {after}" in outcomes[0].said
    attempts = read_attempts(outcomes[0].result["dir"])
    assert [(attempt["step"], attempt["world_size"]) for attempt in attempts] == [(0, before), (17, after)]


@pytest.mark.parametrize("case", [name for name in ON_TWO if name.startswith("counted")])
def test_a_step_has_one_collective(on, case):
    run_of(on[2][case])
    for rank in on[2][case]:
        assert rank.within[1:] == [1] * 69  # In the first, DDP also agrees on its buckets.
        assert [step for step, count in enumerate(rank.between) if count] == [1, 3, 7, 15, 31, 63]


def test_a_finished_run_is_not_trained_again(on):
    assert run_of(on[2]["rerun"]) == run_of(on[2]["plain"])
    assert "already finished" in on[2]["rerun"][0].said
    assert len(read_attempts(on[2]["rerun"][0].result["dir"])) == 1


def test_sigterm_to_one_rank_makes_both_save_and_leave(on):
    assert [outcome.error for outcome in on[2]["sigterm"]] == ["Interrupted: Stopped by SIGTERM."] * 2
    (run,) = Path("sigterm").glob("*-*")
    ending = result(run)
    assert (ending["status"], ending["reason"]) == ("paused", "signal")
    assert 5 <= ending["step"] <= 16
    assert int(max(run.glob("checkpoints/step-*")).name.removeprefix("step-")) == ending["step"]


def test_one_rank_can_pause_all(on):
    run = run_of(on[2]["pause"])
    assert (run["status"], run["reason"]) == ("paused", "asked")


def test_all_ranks_stop_early_together(on):
    run = run_of(on[2]["early stop"])
    assert (run["reason"], run["step"]) == ("early_stop", 14)


def test_ranks_wait_for_a_slow_rank_0_however_long_it_takes(on):
    assert run_of(on[2]["slow rank 0"])["status"] == "finished"


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", FAILING)
def test_a_failure_is_raised_on_every_rank_and_recorded(on, case, ranks):
    message = FAILING[case][1]
    assert all(message in str(outcome.error) for outcome in on[ranks][case]), on[ranks][case]
    runs = list(Path(root(case, ranks)).glob("*-*"))
    if case in ("set-up", "config", "mistake in a step", "sparse parameter", "CSR buffer", "unequal orders"):
        assert not runs
    else:
        ending = result(runs[0])
        assert (ending["status"], ending["reason"]) == ("failed", "diverged" if case == "divergence" else "error")
        assert message.partition(": ")[2] in ending["error"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_diverged_run_is_not_tried_again(on, ranks):
    assert all("not tried again" in outcome.error for outcome in on[ranks]["divergence again"])
