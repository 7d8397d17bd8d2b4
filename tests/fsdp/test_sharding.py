"""Sharded runs on two and three ranks, with gloo. One job of each size makes them all."""

import contextlib
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import runner
from runner.cli.main import main
from runner.rundir.identity import run_id
from runner.rundir.provenance import read_attempts
from runner.state.checkpoints import Checkpoints
from tests.distributed import test_ranks
from tests.distributed.cases import BASE, TRAIN, composed, run_cases, write_data
from tests.distributed.test_ranks import WEIGHTED, assert_close_runs, run_of
from tests.runs import assert_same_run, directory, history, result, weights

SUBJECTS, FSDP = "tests.fsdp.subjects", "run.parallel=fsdp"
SHORT = [*BASE, "train.epochs=2"]
MLP = [*SHORT, "model.width=8", "model.dropout=0"]
ONE_EPOCH = [*MLP, "train.epochs=1"]
RECOMPUTING = "run.activation_checkpointing=true"


def custom(model, task=None):
    chosen = ["task=custom", f"task._target_={SUBJECTS}.{task}"] if task else []
    return [*SHORT, "model=custom", f"model._target_={SUBJECTS}.{model}", *chosen]


def calling(function, event="after_step"):
    return f"callbacks=[{{_target_:{SUBJECTS}.{function},event:{event}}}]"


PLAIN = [*MLP, "optimizer=adamw", "scheduler=cosine", "train.ema=0.9", "train.clip_norm=0.1"]
GPT = [*TRAIN, "data=text", "data.path=text.txt", "data.context=4", "model=gpt", "model.width=4", "model.depth=1"]
GPT += ["model.heads=2", "train.max_steps=4", "data.split.test=0", "run.eval_batch_size=16", RECOMPUTING]
RECURRENT = "[{layer:Unsqueeze,dim:1},{layer:LSTM,hidden_size:3,batch_first:true,initializer:{weight:orthogonal}},"
RECURRENT += "{layer:Index,index:0},{layer:Flatten},{layer:Linear,initializer:{weight:xavier_normal}}]"
AVERAGED = [*custom("Stack", "Tempered"), f"callbacks=[{{_target_:{SUBJECTS}.Averaging}}]"]
AGREEING = {
    "plain": PLAIN,
    # On three ranks the last batch leaves one without rows, and the others have different numbers of micro-batches.
    "class weights and accumulation": [*ONE_EPOCH, WEIGHTED, "train.accumulate=3", "init.freeze=[hidden.0]"],
    "tied weights, a task's parameter and a callback": AVERAGED,
}
AGREEING_ON_TWO = {
    "gpt": GPT,
    "initializers and an LSTM": [*SHORT, "train.epochs=1", "model=layers", f"model.layers={RECURRENT}"],
    "bf16": [*ONE_EPOCH, "train.precision=bf16"],
    "unused parameters": [*test_ranks.custom("Branching", "Counting"), "train.epochs=1", "optimizer.weight_decay=0.1"],
    **{name: [*test_ranks.AGREEING[name], "train.epochs=1"] for name in ("fp16", "two optimizers", "stream")},
    "another optimizer": [
        *ONE_EPOCH,
        "optimizer=custom",
        "optimizer._target_=torch.optim.RMSprop",
        "optimizer.lr=0.01",
    ],
    "transformers": [*custom("LanguageModel"), "train.max_steps=4", RECOMPUTING],
    "peft": [*custom("LanguageModel"), "train.max_steps=4", "+model.lora=true"],
}
TOLERANCES = {"bf16": 2e-2, "fp16": 2e-3}
RESUMING = {
    "dropout and BatchNorm": [*PLAIN, "model.dropout=0.3", "model.batch_norm=true", "run.checkpoint.keep_best=1"],
    "fp16": [*MLP, "optimizer=adamw", "train.precision=fp16", "train.accumulate=2", WEIGHTED.replace("5", "500")],
    "a callback's shards": AVERAGED,
    "a user's buffers": [*custom("noisy_stack"), RECOMPUTING],
}
PAUSE = "run.pause_at=9"
SAVING = [*MLP, "run.checkpoint.every_steps=6", "run.checkpoint.every_seconds=null", "run.log_every=100"]
FAILING = {
    "a diverged shard": ([*SAVING, calling("spoil_a_shard")], "diverged at step 12: optimizer.main.state.layers"),
    "a rank that fails in a save": ([*SAVING, calling("fail_in_a_save")], "Rank 1 failed: ValueError: out of cheese"),
}
REFUSED = {
    "a scalar": ([*custom("Flawed"), "+model.flaw=scalar"], "model.scale is a scalar"),
    "a hook": ([*custom("Flawed"), "+model.flaw=hook"], "model.scale has a hook"),
    "a write": ([*custom("Flawed"), "+model.flaw=writes"], "the forward pass changes model.scale"),
    "a weight outside its block": ([*custom("Flawed"), "+model.flaw=reaches"], "name other blocks in run.blocks"),
    "a penalty": (custom("Stack", "Penalised"), "outside its block"),
    "a second derivative": (custom("Stack", "GradientPenalised"), "as for a gradient penalty, goes through blocks.1"),
    "new data": ([*custom("Stack"), calling("replace_data", "start")], "assigns to the .data of a sharded tensor"),
    "another order": ([*custom("Flawed"), "+model.flaw=order"], "they are at blocks.0 and at blocks.1"),
    "another choice": ([*custom("Flawed"), "+model.flaw=choice"], "their losses depend on other blocks"),
    "sparse gradients": (test_ranks.AGREEING["sparse gradients"], "model.table has sparse gradients"),
    "an optimizer": (
        [*MLP, "optimizer=custom", f"optimizer._target_={SUBJECTS}.LocalNorm", "optimizer.lr=0.1"],
        "LocalNorm takes other steps on sharded parameters",
    ),
    "frozen once": ([*MLP, "run.checkpoint.frozen=once"], "Use run.checkpoint.frozen=always"),
    "local disks": ([*MLP, f"callbacks=[{{_target_:{SUBJECTS}.OwnDisks}}]"], "a directory that all nodes share"),
    "a call on one rank": ([*custom("Stack"), calling("call_on_rank_zero", "start")], "but not on all ranks"),
}
if torch.__version__ < "2.12":
    REFUSED["integers"] = (custom("IntegerParameter"), "model.codes is a parameter of integers")
FROZEN = [*MLP, "init.freeze=[hidden]"]
OLD = Path(__file__).parents[1] / "fixtures" / "format-1"
RELEASE_1 = json.loads((OLD / "expected" / "facts.json").read_text())["overrides"]


def at(root, case, *more):
    return [*case, f"run.root={root}", *more]


def on_one():
    cases = {name: at("on1", case) for name, case in (AGREEING | AGREEING_ON_TWO).items()}
    cases |= {"to 2": at("1to2", PLAIN, PAUSE), "frozen": at("on1", FROZEN)}
    return cases | {"frozen, paused": at("frozen", FROZEN, PAUSE, "run.checkpoint.frozen=once")}


def on_two(plain):
    # The failures come first, so that all the rest also shows that the ranks are fit to go on after one.
    cases = {name: at(name.replace(" ", "_"), case, FSDP) for name, (case, _) in (FAILING | REFUSED).items()}
    cases |= {name: at("on2", case, FSDP) for name, case in (AGREEING | AGREEING_ON_TWO).items()}
    for name, case in RESUMING.items():
        cases[f"{name}, unbroken"] = at("on2", case, FSDP)
        cases[f"{name}, paused"] = at("resumed", case, FSDP, PAUSE)
        cases[f"{name}, resumed"] = at("resumed", case, FSDP)
    branch = [*PLAIN, "init.parts=all", "init.step=4"]
    mirror = [f"run.mirror={Path('bucket').resolve().as_uri()}"] if find_spec("obstore") else []
    linear = (*custom("linear"), "+model.bias_is_buffer=false", "name=linear", "train.max_steps=1")
    as_buffer = ["model.bias_is_buffer=true", f"init.source=on2/linear-{run_id(composed(linear))}", "optimizer.lr=0"]
    cases |= {"parameter": at("on2", linear, FSDP), "buffer": at("branches", linear, FSDP, *as_buffer)}
    return cases | {
        "from 1": at("1to2", PLAIN, FSDP),
        "frozen": at("frozen", FROZEN, FSDP),
        "release 1": at("runs", RELEASE_1, FSDP),
        "to others": at("paused", PLAIN, FSDP, PAUSE, "run.checkpoint.every_steps=5", *mirror),
        "from the mirror": at("new_disk", PLAIN, FSDP, *mirror),
        "to DDP": at("2toddp", PLAIN, FSDP, PAUSE),
        "under DDP": at("2toddp", PLAIN, "run.pause_at=11"),
        "from DDP": at("2toddp", PLAIN, FSDP),
        "replay of shards": at("branches", branch, FSDP, f"init.source=on2/{plain}"),
        "replay of one process": at("branches", branch, FSDP, f"init.source=on1/{plain}", "run.share=false"),
        "warm start": at("branches", MLP, FSDP, f"init.source=on2/{plain}", "optimizer.lr=0", "train.max_steps=1"),
        "shorter": at("shared", ONE_EPOCH, FSDP),
        "longer": at("shared", MLP, FSDP),
        "longer, alone": at("alone", MLP, FSDP),
        "sizes": at(
            "on2", MLP, FSDP, "train.max_steps=1", "model.width=64", f"callbacks=[{{_target_:{SUBJECTS}.Sizes}}]"
        ),
    }


def copy_paused(root):
    shutil.copytree("paused", root)
    return next(Path(root).glob("*/checkpoints/step-000000009"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharding")
    write_data(folder)
    shutil.copytree(OLD, folder, dirs_exist_ok=True)
    (folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 8)
    with contextlib.chdir(folder):
        outcomes = {1: run_cases(1, on_one(), folder)}
        outcomes[2] = run_cases(2, on_two(directory(run_of(outcomes[1]["plain"])).name), folder)
        copy_paused("2to3")
        shard = copy_paused("damaged") / "tensors-00001.safetensors"
        shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
        cases = {name: at("on3", case, FSDP) for name, case in AGREEING.items()}
        cases |= {"from 2": at("2to3", PLAIN, FSDP), "damaged": at("damaged", PLAIN, FSDP)}
        outcomes[3] = run_cases(3, cases, folder)
    return folder, outcomes


@pytest.fixture
def on(made, monkeypatch):
    """`on[ranks][case]` is a list of what each rank made of the case."""
    monkeypatch.chdir(made[0])
    return made[1]


@pytest.mark.parametrize(
    ("ranks", "case"), [*((2, name) for name in AGREEING | AGREEING_ON_TWO), *((3, name) for name in AGREEING)]
)
def test_sharded_ranks_agree_with_one_process_to_rounding(on, ranks, case):
    assert_close_runs(run_of(on[ranks][case]), run_of(on[1][case]), TOLERANCES.get(case, 5e-5))
    assert read_attempts(on[ranks][case][0].result["dir"])[0]["parallel"] == "fsdp"


def test_one_process_trains_as_it_does_without_the_key(on):
    assert_same_run(runner.run(at("alone1", PLAIN, FSDP)), run_of(on[1]["plain"]))


def test_a_rank_holds_half_of_the_parameters_and_of_the_best_weights(on):
    metrics = run_of(on[2]["sizes"])["metrics"]
    assert 0.5 <= metrics["held"] == metrics["held_best"] < 0.52


def test_the_blocks_of_a_hugging_face_model_are_found(on):
    assert "in 2 blocks" in on[2]["transformers"][0].said
    assert "in 2 blocks" in on[2]["peft"][0].said


@pytest.mark.parametrize("case", RESUMING)
def test_a_resume_at_the_same_world_size_is_exact(on, case):
    assert run_of(on[2][f"{case}, paused"])["step"] == 9
    unbroken = on[2][f"{case}, unbroken"]
    assert_same_run(run_of(on[2][f"{case}, resumed"]), run_of(unbroken))
    said = on[2][f"{case}, resumed"][0].said
    assert "at step 9" in said
    assert "may differ" not in said


def test_an_fp16_overflow_is_skipped_and_the_run_goes_on(on):
    run = run_of(on[2]["fp16, unbroken"])
    assert Checkpoints(Path(run["dir"], "checkpoints")).load()[1]["scaler"]["main"]["scale"] < 2**16


@pytest.mark.parametrize(
    ("ranks", "case", "change"),
    [(2, "from 1", "world size 1 -> 2"), (3, "from 2", "world size 2 -> 3"), (2, "from DDP", "ddp -> fsdp")],
)
def test_a_sharded_run_resumes_from_any_checkpoint_and_says_so(on, ranks, case, change):
    assert_close_runs(run_of(on[ranks][case]), run_of(on[1]["plain"]))
    assert change in on[ranks][case][0].said


def test_ddp_and_one_process_resume_from_shards(on):
    assert run_of(on[2]["under DDP"])["step"] == 11
    assert "run.parallel fsdp -> ddp" in on[2]["under DDP"][0].said
    copy_paused("2to1")
    resumed = runner.run(at("2to1", PLAIN))
    assert [attempt["step"] for attempt in read_attempts(resumed["dir"])] == [0, 9]
    assert_close_runs(resumed, run_of(on[1]["plain"]))


def test_a_run_that_stored_its_frozen_tensors_once_resumes_sharded(on):
    assert "at step 9" in on[2]["frozen"][0].said
    assert_close_runs(run_of(on[2]["frozen"]), run_of(on[1]["frozen"]))


def test_a_run_of_release_1_resumes_sharded(on):
    assert "at step 10 of 20" in on[2]["release 1"][0].said
    assert run_of(on[2]["release 1"])["status"] == "finished"


def test_a_new_disk_gets_the_shards_from_the_mirror_and_resumes_to_the_bit(on):
    pytest.importorskip("obstore")
    assert "at step 9" in on[2]["from the mirror"][0].said
    assert_same_run(run_of(on[2]["from the mirror"]), run_of(on[2]["plain"]))


def test_each_rank_has_a_file_in_one_manifest(on):
    checkpoint = directory(run_of(on[3]["plain"])) / "checkpoints" / "step-000000014"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    names = ["state.json", *(f"tensors-0000{rank}.safetensors" for rank in range(3))]
    assert (manifest["format"], [file["name"] for file in manifest["files"]]) == (3, names)
    assert sorted(file.name for file in checkpoint.iterdir()) == ["manifest.json", *names]


def test_a_damaged_shard_falls_back_to_the_checkpoint_before(on):
    said = on[3]["damaged"][0].said
    assert "tensors-00001.safetensors does not match its checksum" in said
    assert "at step 5 of" in said
    assert_close_runs(run_of(on[3]["damaged"]), run_of(on[1]["plain"]))


def test_a_missing_shard_falls_back_too(on):
    checkpoint = copy_paused("missing")
    (checkpoint / "tensors-00001.safetensors").unlink()
    assert Checkpoints(checkpoint.parent).load()[0] == 5


def test_the_views_are_the_plain_model_and_are_repaired_from_shards(on, capsys):
    shutil.copytree("on3", "views")
    run = Path("views") / directory(run_of(on[3]["plain"])).name
    state = Checkpoints(run / "checkpoints").load()[1]
    for which, saved in ("last", state["model"]), ("best", state["best"]["weights"]):
        torch.testing.assert_close(weights(run, which), dict(saved), rtol=0, atol=0)
    best = run / "weights" / "best.safetensors"
    before = best.read_bytes()
    best.write_bytes(before[:-9])
    runner.run(at("views", PLAIN, FSDP))
    assert best.read_bytes() == before
    assert main(["export", str(run), "--out", "model.safetensors"]) == 0
    torch.testing.assert_close(dict(runner.load("model.safetensors").model.module.state_dict()), weights(run, "best"))


def test_a_branch_replays_a_sharded_run_to_the_bit(on):
    branch, source = run_of(on[2]["replay of shards"]), run_of(on[2]["plain"])
    assert "takes a replay of 4 steps" in on[2]["replay of shards"][0].said
    torch.testing.assert_close(weights(branch), weights(source), rtol=0, atol=0)
    assert history(branch)[-1] == history(source)[-1]
    torch.testing.assert_close(weights(run_of(on[2]["replay of one process"])), weights(source), rtol=1e-4, atol=1e-5)


def test_a_warm_start_takes_the_best_weights_from_shards(on):
    best = weights(run_of(on[2]["plain"]), "best")
    torch.testing.assert_close(weights(run_of(on[2]["warm start"])), best, rtol=0, atol=0)


def test_a_sharded_parameter_of_the_source_may_now_be_a_buffer(on):
    torch.testing.assert_close(weights(run_of(on[2]["buffer"])), weights(run_of(on[2]["parameter"])), rtol=0, atol=0)


def test_a_longer_run_takes_the_steps_of_a_shorter_one(on):
    longer = run_of(on[2]["longer"])
    assert read_attempts(longer["dir"])[0]["shared_from"]["step"] == 7
    assert_same_run(longer, run_of(on[2]["longer, alone"]))


@pytest.mark.parametrize("case", FAILING)
def test_a_save_that_fails_on_one_rank_ends_all_and_commits_nothing(on, case):
    assert all(FAILING[case][1] in str(outcome.error) for outcome in on[2][case]), on[2][case]
    (run,) = Path(case.replace(" ", "_")).glob("*-*")
    assert result(run)["status"] == "failed"
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000006"]


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_sharded_is_refused_before_the_first_step(on, case):
    errors = [str(outcome.error) for outcome in on[2][case]]
    assert all(error.startswith("UsageError") and REFUSED[case][1] in error for error in errors), errors
    assert not list(Path(case.replace(" ", "_")).glob("*-*"))
