"""A shorthand override gives the same run as its long form."""

import json
from pathlib import Path

import pytest
import yaml

import runner
from runner.cli.composing import Composer
from runner.rundir.identity import run_id
from tests.runs import REPO

WEIGHTS = "[1,1,1,1,1,1,1,1,1,9]"


def experiment(text, header="# @package _global_\n"):
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_text(header + text)
    return "experiment=mine"


def id_of(overrides):
    return run_id(Composer().job(overrides.split()).raw)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("+model._target_=my.Net", "model=custom model._target_=my.Net"),
        ("model.width=128 model._target_=my.Net", "model=custom model._target_=my.Net +model.width=128"),
        ("+model._target_=my.Net +model.width=3", "model=custom model._target_=my.Net +model.width=3"),
        ("+task._target_=my.step", "task=custom task._target_=my.step"),
        ("optimizer._target_=my.Lion", "optimizer=custom optimizer._target_=my.Lion optimizer.lr=0.002"),
        ("optimizer._target_=my.Lion optimizer.lr=1", "optimizer=custom optimizer._target_=my.Lion optimizer.lr=1"),
        ("optimizer._target_=torch.optim.AdamW", ""),
        ("loss=NLLLoss +loss.ignore_index=3", "loss={loss_fn:NLLLoss,ignore_index:3}"),
        ("+experiment=digits_cnn", "experiment=digits_cnn"),
        ("experiment=null", ""),
        ("experiment=digits_cnn experiment=null", ""),
        ("experiment=null experiment=digits_cnn", "experiment=digits_cnn"),
        ("scheduler=null", "~scheduler"),
        ("scheduler=multistep scheduler=null", "~scheduler"),
        ("experiment=null +experiment=digits_cnn", "experiment=digits_cnn"),
        ("scheduler=null +scheduler={wd:null}", "~scheduler +scheduler={wd:null}"),
        ("scheduler=null scheduler=multistep", "scheduler=multistep"),
    ],
)
def test_a_shorthand_is_the_same_run_as_its_long_spelling(project, short, long):
    assert id_of(short) == id_of(long)


def test_a_custom_target_in_an_experiment_gets_none_of_the_default_options_keys(project):
    mine = experiment("model: {_target_: my.Net, width: 128}\noptimizer: {_target_: torch.optim.SGD}\nloss: NLLLoss")
    config = Composer().job([mine, "model.width=4", "+loss.ignore_index=3"]).raw
    assert config["model"] == {"_target_": "my.Net", "width": 4}
    assert config["optimizer"] == {"_target_": "torch.optim.SGD", "lr": 0.002, "groups": []}
    assert config["loss"] == {"loss_fn": "NLLLoss", "ignore_index": 3}


def test_a_shadowed_default_keeps_its_keys(project):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/adamw.yaml").write_text("_target_: torch.optim.Adam\nlr: 0.1\namsgrad: true\n")
    assert Composer().job([]).raw["optimizer"]["amsgrad"] is True


def test_sweeps_and_cfg_take_shorthands_too(cli):
    overrides = ["optimizer._target_=torch.optim.SGD", "train.max_steps=1"]
    assert "betas" not in yaml.safe_load(cli("--cfg", "job", *overrides).out)["optimizer"]
    assert cli("-m", *overrides, "optimizer.lr=0.1,0.2").status == 0
    assert "already finished" in cli(*overrides, "optimizer.lr=0.2").err


def test_arguments_alone_go_to_the_default_loss(cli):
    short = runner.run([f"+loss.weight={WEIGHTS}", "train.max_steps=2"])
    long = runner.run([f"loss={{loss_fn:CrossEntropyLoss,weight:{WEIGHTS}}}", "train.max_steps=2"])
    assert short["metrics"] == long["metrics"] != runner.run(["train.max_steps=2"])["metrics"]
    assert cli("export", short["dir"], "--out", "model").status == 0
    assert json.loads(cli("evaluate", "model", "--json").out)["loss"] == pytest.approx(long["metrics"]["test/loss"])


def test_a_first_linear_layer_reads_an_image_flat_unless_it_names_it(cli):
    assert "[batch, 5]" in cli("inspect", "model.layers=[{layer:Linear,in_features:64,out_features:5},Linear]").out
    by_rows = "model.layers=[{layer:Linear,inputs:image,out_features:5},Flatten,Linear]"
    assert "[batch, 1, 8, 5]" in cli("inspect", by_rows).out


def test_a_key_that_other_layers_have_left_unused_gets_a_warning(cli):
    done = cli("inspect", "model.layers=[Linear]", "model.width=9")
    assert done.status == 0
    assert "Warning: model.width: no layer uses this key" in done.err
    assert "Warning" not in cli("inspect", "model.layers=[Linear]").err


@pytest.mark.parametrize(
    ("text", "header", "words"),
    [
        ("train: {epochs: 1}", "", "# @package _global_"),
        ("data: {path: a.csv, target: y}", "# @package _global_\n", "override /data: table"),
        ("data: {_target_: my.Rows}", "# @package _global_\n", "data.train._target_"),
    ],
)
def test_the_error_for_an_incomplete_experiment_file_says_what_to_add(cli, text, header, words):
    done = cli(experiment(text, header))
    assert done.status == 2
    assert words in done.err


def test_a_file_that_the_users_dataset_reads_is_fingerprinted(cli):
    Path("mine.py").write_text(
        "import torch\n\ndef rows(path, index_path):\n"
        "    return [(torch.ones(2) * int(digit), int(digit)) for digit in open(path).read()]\n"
    )
    Path("rows.txt").write_text("01" * 20)
    overrides = ["data=custom", "+data.train={_target_:mine.rows,path:rows.txt,index_path:none}", "train.max_steps=1"]
    assert cli("evaluate", runner.run(overrides)["dir"]).status == 0
    Path("rows.txt").write_text("10" * 20)
    done = cli(*overrides)
    assert done.status == 2
    assert "rows.txt has changed" in done.err


def test_null_turns_off_the_experiment_that_the_primary_config_chooses(project):
    plain, chosen = id_of(""), id_of(experiment("seed: 5"))
    primary = REPO / "conf/config.yaml"
    Path("conf/config.yaml").write_text(primary.read_text().replace("experiment: null", "experiment: mine"))
    assert (id_of(""), id_of("experiment=null")) == (chosen, plain)


def test_the_rate_of_your_own_optimizer_may_refer_to_a_swept_key(project):
    sweep = ["optimizer._target_=torch.optim.RMSprop", "optimizer.lr=${lr}", "+lr=0.1,0.2", "train.max_steps=1"]
    configs = [yaml.safe_load(Path(row["dir"], "config.yaml").read_text()) for row in runner.multirun(sweep)]
    assert [config["optimizer"]["lr"] for config in configs] == [0.1, 0.2]


def test_a_plus_adds_a_key_of_the_default_model_to_one_that_a_file_has_put_in_its_place(project):
    (project / "conf/experiment").mkdir(parents=True)
    (project / "conf/experiment/mine.yaml").write_text("# @package _global_\nmodel: {_target_: mine.Net}")
    model = Composer().compose(["experiment=mine", "+model.dropout=0.3"]).model
    assert (model._target_, model.dropout, "width" in model) == ("mine.Net", 0.3, False)
    for overrides in ["+model.dropout=0.3"], ["experiment=mine", "+optimizer.lr=1"]:
        with pytest.raises(runner.UsageError, match="already at"):
            Composer().compose(overrides)


@pytest.mark.parametrize(
    ("overrides", "warns"),
    [
        ("optimizer.lr=0.05 scheduler.lr.initial_value=0.01", True),
        (
            "optimizer.lr=0.05 scheduler=cosine scheduler.lr.initial_value=0.01 scheduler.lr.warmup=${train.epochs}",
            True,
        ),
        ("optimizer.lr=0.05 scheduler.lr.initial_value=0.05", False),
        ("optimizer.lr=0.05 scheduler=cosine", False),
        ("optimizer.lr=0.05 scheduler=torch", False),
        ("scheduler.lr.initial_value=0.01", False),
    ],
)
def test_a_learning_rate_that_the_schedule_ignores_gets_a_warning(cli, overrides, warns):
    shown = cli("inspect", *overrides.split())
    assert (shown.status, "optimizer.lr: scheduler.lr sets it from values of its own" in shown.err) == (0, warns)


def test_overrides_that_a_stored_config_no_longer_follows_get_a_warning(cli):
    assert cli("train.max_steps=1", "+size=8", "model.width=${size}").status == 0
    stored = ["inspect", "--config-path", str(next(Path("outputs").glob("*-*")).resolve()), "--config-name", "config"]
    assert "Warning" not in cli(*stored, "seed=1").err
    assert "such as scheduler.lr.initial_value." in cli(*stored, "optimizer.lr=0.05").err
    assert "size: a run's config.yaml has no references left" in cli(*stored, "size=16").err
    assert cli(*stored, "optimizer=sgd").err.endswith("Set the keys under optimizer.\n")
    assert cli(*stored, "logger=histograms").err.endswith("Add the group with +logger=...\n")


def test_an_own_key_with_the_name_of_an_interpolated_one_is_not_taken_to_be_referred_to(cli):
    assert "lr: no key refers to it" in cli("inspect", "+lr=0.1").err
    assert "no key refers" not in cli("inspect", "+lr=0.1", "optimizer.lr=${lr}").err
    assert "no key refers" not in cli("inspect", "+lr=0.1", "optimizer.lr=${..lr}").err
    assert "no key refers" not in cli("inspect", "+lr=0.1", "+which=lr", 'optimizer.lr="${${which}}"').err
