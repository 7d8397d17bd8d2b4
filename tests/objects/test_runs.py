"""`runner.run` with a module and datasets that are already built."""

import importlib
import linecache
import logging
import random
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from torch import nn

import runner
from runner.objects import registry
from runner.objects.passed import PassedModule
from scripts.elastic_test import torchrun
from tests.editing import write
from tests.runs import ENV, REPO, assert_same_run, weights

SMALL = ["train.epochs=2", "train.batch_size=16"]
CELL = """
import random
import numpy as np
import torch
from torch import nn
from torch.utils.data import random_split

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.dropout, self.b = nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 2)
        self._original_object_hash = hash("as in the generation config of a Hugging Face model")

    def forward(self, x):
        return self.b(self.dropout(torch.relu(self.a(x))))

class Points:
    def __init__(self, transform):
        self.x, self.transform = np.random.default_rng(0).normal(size=(64, 2)), transform
        self.cache, self.names = {}, {"left", "right", "up"}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        x = self.cache.setdefault(row, torch.tensor(self.x[row]))
        return self.transform(x), int(x[0] > 0)

def build():
    torch.manual_seed(0)
    train, val, test = random_split(Points(lambda x: x + 0.1 * random.random()), [48, 8, 8])
    return {"model": Net(), "train": train, "val": val, "test": test}
"""


@pytest.fixture
def cell(project, monkeypatch):
    """Runs a notebook's cell, and returns the notebook's `__main__`."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    monkeypatch.setattr(registry, "_architectures", {})

    def run(text=CELL):
        name = f"<cell {hash(text)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), vars(main))
        return main

    return run


def test_a_run_resumes_in_a_new_process_and_with_workers_to_the_bit(cell):
    unbroken = runner.run([*SMALL, "run.root=unbroken"], **cell().build())
    paused = runner.run([*SMALL, "run.pause_at=4"], **cell().build())
    write({"train.py": f"{CELL}\nimport runner\nrunner.run({[*SMALL, 'run.workers=1']}, **build())"})
    done = subprocess.run([sys.executable, "train.py"], env=ENV, capture_output=True, text=True, timeout=120)
    assert f"Resuming {paused['dir']} at step 4" in done.stderr
    assert "Warning" not in done.stderr
    assert_same_run(paused, unbroken)
    assert not [path for path in Path(paused["dir"]).rglob("*") if path.suffix in (".pkl", ".pt")]


def test_objects_train_as_targets_that_build_them_do(cell):
    main = cell(CELL + "".join(f"\ndef {key}(): return build()['{key}']" for key in ("train", "val", "test")))
    cell("def model():\n    with torch.random.fork_rng():\n        return build()['model']")
    targets = [f"++data.{key}._target_=__main__.{key}" for key in ("train", "val", "test")]
    named = runner.run([*SMALL, "data=custom", "model._target_=__main__.model", *targets])
    torch.testing.assert_close(weights(runner.run(SMALL, **main.build())), weights(named), rtol=0, atol=0)


def test_the_same_cell_finds_its_run_again_and_load_gives_the_trained_module(cell, caplog):
    objects = cell().build()
    first = objects["model"].a.weight.clone()
    result = runner.run(SMALL, **objects)
    assert torch.equal(objects["model"].a.weight, first)
    assert objects["train"].dataset.cache == {}
    cell()  # The classes are defined anew, with the same code.
    assert runner.run(SMALL, **objects) == result
    objects.pop("model").b = nn.Identity()
    trained = runner.load(result["dir"])
    torch.testing.assert_close(dict(trained.model.module.state_dict()), weights(result, "best"), rtol=0, atol=0)
    assert trained.predict(torch.ones(1, 2))[0]["prediction"] in ("0", "1")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_other_first_weights_or_another_split_are_a_new_run_that_asks_for_a_seed(cell, caplog):
    caplog.set_level(logging.INFO, "runner")
    main = cell()
    objects = main.build()
    first = runner.run(SMALL, **objects)
    assert "manual_seed" not in caplog.text
    torch.seed()
    assert runner.run(SMALL, **objects | {"model": main.Net()})["id"] != first["id"]
    assert "torch has no seed here" in caplog.text
    assert "same structure, but other first weights" in caplog.text
    random.Random(0).shuffle(objects["train"].indices)
    assert runner.run(SMALL, **objects)["id"] != first["id"]
    assert "other content. If you meant to find that run, call torch.manual_seed" in caplog.text


@pytest.mark.parametrize(("old", "new", "name"), [("relu", "tanh", "Net"), ("x[0] > 0", "x[1] > 0", "Points")])
def test_an_edit_to_a_class_in_a_cell_is_a_change_of_code(cell, caplog, old, new, name):
    objects = cell().build()
    first = runner.run(SMALL, **objects)
    main = cell(CELL.replace(old, new))
    with pytest.raises(runner.UsageError, match=rf"__main__\.{name} has changed"):
        runner.run(SMALL, **main.build())
    fork = runner.run([*SMALL, "run.resume=fork"], **main.build())
    assert fork["metrics"] != first["metrics"]
    # The objects from before the edit still have the old code, and must not be given the new code's score.
    assert runner.run([*SMALL, "run.resume=fork"], **objects)["metrics"] == first["metrics"]
    assert f"a {name} from before that was defined anew" in caplog.text
    for result, model in ((first, objects["model"]), (fork, main.Net())):
        assert type(runner.load(result["dir"]).model.module).forward.__code__ == model.forward.__code__


@pytest.mark.parametrize("stored_code", [False, True])
def test_load_warns_if_the_module_of_this_process_came_with_other_code(cell, caplog, stored_code):
    first = runner.run(SMALL, **cell().build())["dir"]
    runner.load(first, stored_code=stored_code)
    assert "The code is not what trained" not in caplog.text
    registry._architectures.clear()  # This is a new kernel.
    runner.run([*SMALL, "run.resume=fork"], **cell(CELL.replace("relu", "tanh")).build())
    for text in CELL.replace("relu", "tanh"), CELL:  # Undoing the edit does not change the module that was passed.
        main = cell(text)
        caplog.clear()
        runner.load(first, stored_code=stored_code)
        assert "__main__.Net has changed. The model is a copy of a module that this process has passed" in caplog.text
    runner.run(SMALL, **main.build())
    caplog.clear()
    assert type(runner.load(first, stored_code=stored_code).model.module) is main.Net
    assert "The code is not what trained" not in caplog.text


def test_an_object_whose_base_class_was_defined_anew_keeps_the_old_one(cell):
    code = CELL + "class Child(Net): pass"
    old = cell(code).Child()
    before = PassedModule(old).node
    cell(code)
    assert PassedModule(old).node == before
    cell(code.replace("relu", "tanh"))
    assert PassedModule(old).node["hash"] != before["hash"]


def test_an_edit_to_a_class_in_a_file_is_a_change_of_code(project):
    write({"net.py": CELL})
    result = runner.run(SMALL, **importlib.import_module("net").build())
    assert (Path(result["dir"]) / "code" / "net.py").read_text() == CELL
    write({"net.py": CELL.replace("torch.relu", "torch.sigmoid")})
    with pytest.raises(runner.UsageError, match=r"net\.py has changed"):
        runner.run(SMALL, **importlib.reload(sys.modules["net"]).build())


def test_commands_say_that_they_lack_the_objects(cell, cli):
    objects = cell().build()
    run = runner.run([*SMALL, "run.pause_at=4"], **objects)["dir"]
    registry._architectures.clear()
    for command in (["evaluate", run], ["--config-path", run, "--config-name", "config", "run.pause_at=null"]):
        done = cli(*command)
        assert done.status == 2
        assert "was passed to runner.run as an object" in done.err
        assert "--stored-code" not in done.err
    assert runner.run(SMALL, **objects)["dir"] == run
    assert "'train.batch_size=16'], train=..., val=..., test=..., model=...)" in cli("list").out
    assert cli("export", run, "--out", "model.safetensors").status == 0


def test_the_config_gives_what_is_not_passed(project):
    torch.manual_seed(0)
    digits = runner.run(["train.max_steps=2"], model=nn.Sequential(nn.Flatten(), nn.LazyLinear(10)))
    assert "test/accuracy" in digits["metrics"]
    assert runner.load(digits["dir"]).model.module[1].weight.shape == (10, 64)
    rows = [{"x": torch.randn(3), "label": row % 2} for row in range(40)]
    result = runner.run([*SMALL, "model.width=4", "data.split.val=0.25"], train=rows)
    assert result["rows"] == {"train": 24, "val": 10, "test": 6}
    assert len(runner.load(result["dir"]).predict(rows[:3])) == 3


def test_an_object_replaces_the_node_of_a_config_file(cell):
    nodes = "model: {_target_: gone.Net, width: 3}\ndata: {train: {_target_: gone.Rows, size: 3}, split: {test: 0.25}}"
    write({"conf/experiment/mine.yaml": f"# @package _global_\n{nodes}"})
    objects = cell().build()
    assert runner.run([*SMALL, "experiment=mine"], model=objects["model"], train=objects["train"])["rows"]["test"] == 12


def test_a_stream_resumes_and_is_not_advanced(project, monkeypatch):
    monkeypatch.syspath_prepend(REPO / "docs" / "examples")
    sums = importlib.import_module("stream").Sums
    monkeypatch.delitem(sys.modules, "stream")
    objects, job = {"train": sums(0), "val": sums(1, 8)}, ["train.max_steps=6", "model.width=4"]
    paused = runner.run([*job, "run.pause_at=3"], **objects)
    assert runner.run(job, **objects)["dir"] == paused["dir"]
    assert_same_run(paused, runner.run([*job, "run.root=unbroken"], **objects))
    assert objects["train"].given == 0


@pytest.mark.parametrize(
    ("override", "argument", "message"),
    [
        ("model=cnn", "model", "model=cnn: model= already gives model"),
        ("+model.width=3", "model", "already gives model"),
        ("data.train._target_=a.B", "train", "train= already gives data.train"),
        ("data=digits", "train", "needs data=custom, and this is data=digits"),
        ("seed=1", "val", "need training data too"),
    ],
)
def test_overrides_that_conflict_with_an_object_are_refused(cell, override, argument, message):
    with pytest.raises(runner.UsageError, match=message):
        runner.run([override], **{argument: cell().build()[argument]})
    assert not Path("outputs").exists()


def test_a_sweep_trains_a_copy_in_each_trial(cell):
    objects = cell().build()
    trials = runner.multirun([*SMALL, "optimizer.lr=0.01,0.1"], **objects)
    assert_same_run(trials[1], runner.run([*SMALL, "optimizer.lr=0.1", "run.root=alone"], **objects))
    assert runner.load(trials[0]["dir"]).predict(torch.ones(1, 2))
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    with pytest.raises(runner.UsageError, match="exist only in this process"):
        runner.multirun(["hydra/launcher=joblib", "seed=0,1"], **objects)


def test_ranks_train_the_objects_together_and_refuse_unequal_ones(cell):
    script = f"""
import os, runner
runner.run({SMALL}, **build() | dict(model=nn.Linear(2, 2)))
torch.manual_seed(int(os.environ["RANK"]))
try:
    runner.run({SMALL}, model=Net())
except runner.UsageError as error:
    print(error, flush=True)
"""
    write({"train.py": CELL + script})
    command = torchrun(2, "train.py")
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("model=: the ranks passed different objects") == 2, done.stderr
    alone = runner.run([*SMALL, "run.root=alone"], **cell().build() | {"model": nn.Linear(2, 2)})
    (together,) = runner.list_runs()
    assert together["id"] == alone["id"]
    assert together["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)


def test_val_may_map_names_to_datasets(cell):
    objects = cell().build()
    named = objects | {"val": {"near": objects["val"], "far": objects["test"]}}
    result = runner.run([*SMALL, "train.monitor=val/far/loss"], **named)
    assert result["metrics"]["val/far/loss"] == result["metrics"]["test/loss"] != result["metrics"]["val/near/loss"]
    with pytest.raises(runner.UsageError, match=r"val\['far'\]: expected a dataset, but got a str"):
        runner.run(SMALL, **objects | {"val": {"far": "far.csv"}})
