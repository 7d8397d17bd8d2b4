import json
import shutil
from pathlib import Path

import pytest
import torch

from runner.errors import UsageError
from runner.state.checkpoints import Checkpoints
from tests.disk import contents
from tests.resuming import SMALL, kill_at, train
from tests.runs import assert_same_run, directory, history, weights

pytestmark = pytest.mark.usefixtures("project")

STILL = ["optimizer.lr=0", "train.epochs=1"]
"""A run that leaves its weights as it found them."""


def same(one, other):
    return {key for key in one if key in other and torch.equal(one[key], other[key])}


def state_of(run):
    return Checkpoints(directory(run) / "checkpoints").load(repair=False)[1]


def table(name, labels, shift=0, colours="rgb"):
    rows = [
        (row * row % 37 / 7 + shift, colours[row % 7 % len(colours)], labels[row % len(labels)]) for row in range(90)
    ]
    Path(name).write_text("size,colour,y\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    return [*SMALL, "data=table", f"data.path={name}", "data.target=y"]


def test_a_run_an_export_or_a_weights_file_gives_the_first_weights(cli):
    source = train(*SMALL, "train.ema=0.9")
    best, last, run = weights(source, "best"), weights(source), directory(source)
    assert not same(best, last)
    assert cli("export", run, "--out", "model.safetensors").status == 0
    torch.save(last, "last.pt")
    paths = {run: best, "model.safetensors": best, run / "weights/last.safetensors": last, "last.pt": last}
    for path, expected in paths.items():
        child = train(*SMALL, *STILL, f"init.source={path}")
        assert (same(weights(child), expected), child["step"]) == (set(expected), 10)
    shutil.rmtree(run / "checkpoints")
    assert same(weights(train(*SMALL, *STILL, f"init.source={run}", "init.weights=last")), last) == set(last)


def test_only_the_named_parts_are_loaded(caplog):
    source = train(*SMALL)

    def after_one_step(parts):
        child = train(
            *SMALL, "train.max_steps=1", "optimizer.lr=0", f"init.source={source['dir']}", f"init.parts={parts}"
        )
        updates = state_of(child)["optimizer"]["main"]["state"]["layers.head.bias"]["step"]
        return bool(same(weights(child), weights(source))), updates

    assert after_one_step("[model]") == (True, 1)
    assert after_one_step("[optimizer]") == (False, 31)
    assert after_one_step("[model,optimizer]") == (True, 31)
    with caplog.at_level("INFO", "runner"):
        assert after_one_step("[]") == (False, 1)
    assert "init.parts is empty, so none of the state" in caplog.text


def test_a_new_head_is_refused_when_strict_and_else_listed(cli):
    source = train(*table("a.csv", "ab"))
    child = [*table("b.csv", "xyz"), *STILL, f"init.source={source['dir']}"]
    refused, skipped = cli(*child), cli(*child, "init.strict=false")
    assert (refused.status, "init.strict=false" in refused.err, skipped.status) == (2, True, 0)
    assert all("layers.head.weight: [2, 8] in the source, [3, 8] here" in ended.err for ended in (refused, skipped))
    body = {key for key in weights(source) if "head" not in key}
    assert same(weights(skipped.out.split()[-1]), weights(source, "best")) == body
    assert len(list(Path("outputs").iterdir())) == 2


def test_as_many_other_labels_need_no_new_head(cli):
    source = train(*table("a.csv", "ab"))
    done = cli(*SMALL, *table("b.csv", "xy"), f"init.source={source['dir']}")
    assert done.status == 0
    assert "its head must learn them anew" in done.err


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("change", ["new head", "thawed", "other class"])
def test_continuing_leaves_out_optimizer_state_that_no_longer_fits(caplog, optimizer, change):
    common = [f"optimizer={optimizer}", "train.ema=0.9"]
    source = train(*table("a.csv", "ab"), *common, "init.freeze=[hidden]" if change == "thawed" else "seed=0")
    child = [*table("b.csv", "xyz"), "init.strict=false"] if change == "new head" else table("a.csv", "ab")
    child += ["optimizer=adam"] if change == "other class" else []
    ended = train(*common, *child, "train.epochs=5", f"init.source={source['dir']}", "init.parts=all")
    assert (ended["step"], "state of optimizer" in caplog.text) == (5, True)


@pytest.mark.parametrize(
    ("patterns", "frozen"),
    [
        ("hidden", "hidden"),
        ("layers.hidden", "hidden"),
        ("head.*", "head"),
        ("hidden.0.norm", "norm"),
        ("*.bias", "bias"),
    ],
)
def test_freezing_takes_a_layers_name_as_the_config_has_it(patterns, frozen):
    config = [*SMALL, "model.batch_norm=true", "train.epochs=1"]
    source = train(*config)
    child = [*config, f"init.source={source['dir']}", f"init.freeze=[{patterns}]", "train.eval_every=2"]
    train(*child, "run.pause_at=3")
    assert same(weights(train(*child)), weights(source)) == {key for key in weights(source) if frozen in key}


def test_vocabularies_and_scalers_are_inherited(cli):
    def columns(run):
        return json.loads((directory(run) / "model.json").read_text())["schema"]["columns"]

    source, other = train(*table("a.csv", "ab")), table("b.csv", "ab", shift=50, colours="gb")
    cli("export", source["dir"], "--out", "model.safetensors")
    assert columns(train(*other)) != columns(source)
    for path in (source["dir"], "model.safetensors", f"{source['dir']}/weights/best.safetensors"):
        assert columns(train(*other, f"init.source={path}")) == columns(source)


@pytest.mark.parametrize("scheduler", ["constant", "plateau"])
def test_the_new_configs_hyperparameters_win(scheduler):
    config = [*table("a.csv", "ab"), f"scheduler={scheduler}"]
    source = train(*config, "loss={loss_fn:CrossEntropyLoss,weight:[1,2]}")
    new = ["loss={loss_fn:CrossEntropyLoss,weight:[3,1]}", "optimizer.lr=0.5", "optimizer.weight_decay=0.25"]
    seen = []

    def look(runner):
        seen.append((float(runner.optimizers["main"].param_groups[0]["lr"]), runner.step))

    child = train(*config, *new, "train.epochs=4", f"init.source={source['dir']}", "init.parts=all", callbacks=[look])
    assert (seen, history(child)[0]["schedule/lr"]) == ([(0.5, 4)], 0.5)
    assert state_of(child)["optimizer"]["main"]["groups"][0]["weight_decay"] == 0.25
    assert [tensor.tolist() for tensor in state_of(child)["loss"].values()] == [[3, 1]]
    assert child["best_step"] == 4


@pytest.mark.parametrize(("parts", "first"), [("[model]", 1), ("all", 31)])
def test_the_source_is_never_changed_and_not_needed_once_the_new_run_has_started(parts, first):
    source = directory(train(*SMALL, "run.checkpoint.every_steps=30"))
    (source / "checkpoints/step-000000099").mkdir()  # Damage, which its own resume would set aside.
    child, before = [*SMALL, "train.epochs=4", f"init.source={source}", f"init.parts={parts}"], contents(source)
    expected = train(*child, "run.root=unbroken")
    kill_at(first, *child)
    assert contents(source) == before
    shutil.rmtree(source)
    assert_same_run(train(*child), expected)
    assert train(*child)["status"] == "finished"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("init.source=nowhere", "does not exist"),
        ("init.source=outputs", "no checkpoint and no weights"),
        ("init.source={}/config.yaml", "not a safetensors file"),
        ("init.source={}/weights/last.safetensors init.parts=all", "can give only"),
        ("init.source={} init.parts=[ema]", "has no 'ema'"),
        ("init.source={} init.parts=all", "raise train.epochs"),
        ("init.source={} init.freeze=[hiden]", "init.freeze: no parameter matches 'hiden'"),
    ],
)
def test_a_mistake_says_what_to_do_and_leaves_no_directory(overrides, message):
    source = train(*SMALL)
    with pytest.raises(UsageError, match=message):
        train(*SMALL, *overrides.format(source["dir"]).split())
    assert list(Path("outputs").iterdir()) == [directory(source)]


def test_a_projects_own_weights_folder_does_not_make_it_a_run():
    source = train(*SMALL)
    shutil.copytree(directory(source) / "weights", "weights")
    Path("config.yaml").write_text("data: imagenet")
    Path("model.json").write_text('{"schema": "v2"}')
    child = train(*SMALL, *STILL, "init.source=weights/best.safetensors")
    assert same(weights(child), weights(source, "best")) == weights(child).keys()
