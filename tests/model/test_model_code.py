"""Which code a stored model runs, and what it says when that is not the code that trained it."""

import importlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.imports import locate
from runner.model.stored import export
from runner.spec.registry import REGISTERED
from tests.resuming import at_step, train
from tests.runs import ENV, directory, shell

pytestmark = pytest.mark.usefixtures("project")

QUICK = ["train.batch_size=128", "train.epochs=2", "optimizer.lr=0.02"]
CUSTOM = [*QUICK, "model=custom", "model._target_=net.Net"]
NET = """
import importlib
from torch import nn

class Net(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(in_features, 16), nn.ReLU(), nn.Linear(16, out_features))

    def forward(self, x):
        return self.layers(x)
"""
LATE = NET.replace("return self.layers(x)", "return importlib.import_module('late').scale(self.layers(x), self)")
SCALE = "import net\ndef scale(x, module):\n    assert isinstance(module, net.Net)\n    return x * 2\n"
ROWS = np.arange(128.0).reshape(2, 8, 8) % 16


def write(**modules):
    """Save these modules, and forget the project's, as a new process would have. None deletes one."""
    for name, text in modules.items():
        Path(f"{name}.py").unlink() if text is None else Path(f"{name}.py").write_text(text)
    for name in ("net", "late", "watch"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


@pytest.fixture
def run():
    write(net=NET)
    np.save("rows.npy", ROWS)
    return directory(train(*CUSTOM))


def test_relu_turned_into_sigmoid_is_warned_of_and_the_stored_code_gives_the_old_score(cli, run):
    before = cli("evaluate", run)
    cli("predict", run, "rows.npy", "--out", "before.csv")
    write(net=NET.replace("ReLU", "Sigmoid"))
    commands = [["evaluate", run], ["predict", run, "rows.npy", "--out", "after.csv"], ["export", run, "--out", "m"]]
    for command in commands:
        used = cli(*command)
        assert (used.status, "net.py has changed" in used.err, "--stored-code" in used.err) == (0, True, True)
    assert cli("evaluate", run).out != before.out
    for command in commands:  # By now this process has imported the edited module.
        used = cli(*command, "--stored-code")
        assert (used.status, "Warning" in used.err) == (0, False)
    assert cli("evaluate", run, "--stored-code").out == before.out
    assert Path("after.csv").read_text() == Path("before.csv").read_text()
    assert "Sigmoid" in repr(runner.load(run).model.module)


def test_a_comment_and_a_callback_are_no_change_to_the_model(cli):
    write(net=NET, watch="def step(run): pass")
    run = directory(train(*CUSTOM, "callbacks=[{_target_:watch.step}]"))
    write(net=f"# A comment.\n{NET}", watch="def step(run): return None")
    assert cli("evaluate", run).err == ""


def test_an_export_warns_of_changed_code_and_has_none_stored(cli, run):
    cli("export", run, "--out", "model")
    assert cli("evaluate", "model", "--trust-code").err == ""
    write(net=NET.replace("ReLU", "Sigmoid"))
    assert "net.py has changed" in cli("evaluate", "model", "--trust-code").err
    for refused in cli("evaluate", "model", "--stored-code"), cli("export", "model", "--out", "b", "--stored-code"):
        assert (refused.status, "is an export, which has no stored code" in refused.err) == (2, True)


@pytest.mark.parametrize(
    "edited", [None, NET.replace("16", "8"), NET.replace("class Net", "class Other")], ids=["gone", "narrow", "renamed"]
)
def test_code_that_cannot_hold_the_weights_is_an_error_that_offers_the_stored_code(cli, run, edited):
    before = cli("evaluate", run).out
    write(net=edited)
    refused = cli("evaluate", run)
    assert (refused.status, refused.err.partition("Error:")[2].count("add --stored-code")) == (2, 1)
    assert cli("evaluate", run, "--stored-code").out == before
    assert f"net.py {'has changed' if edited else 'is gone'}" in cli("export", run, "--out", "model").err


def test_a_module_that_forward_imports_comes_from_the_stored_code_too(cli):
    write(net=LATE, late=SCALE)
    run = directory(train(*CUSTOM))
    model, batch = runner.load(run), torch.ones(1, 1, 8, 8)
    expected, output = model.predict(ROWS), model.model.module(batch)
    write(late=SCALE.replace("2", "-2"))
    assert "late.py has changed" in cli("evaluate", run).err
    present = sys.modules["net"], sys.modules["late"]
    assert torch.equal(runner.load(run, stored_code=True).model.module(batch), output)
    stored = runner.load(run, stored_code=True)
    assert stored.predict(ROWS) == stored.predict(ROWS) == expected != runner.load(run).predict(ROWS)
    assert (sys.modules["net"], sys.modules["late"]) == present
    write(late=None)
    refused = cli("evaluate", run)
    assert (refused.status, "add --stored-code" in refused.err) == (2, True)
    stored = runner.load(run, stored_code=True)
    shutil.rmtree(run)
    assert stored.predict(ROWS) == expected


def test_a_stored_layer_does_not_replace_the_projects_registered_one(monkeypatch):
    monkeypatch.setitem(REGISTERED, "Act", None)  # This has the name removed afterwards.
    layer = "import runner, torch\n@runner.register_layer\nclass Act(torch.nn.ReLU): pass\n"
    write(net=layer)
    run = directory(train(*QUICK, "+model.imports=[net]", "model.activation=Act", "model.width=8"))
    write(net=layer.replace("ReLU", "Tanh"))

    def has_relu(**flags):
        return any(isinstance(part, torch.nn.ReLU) for part in runner.load(run, **flags).model.module.modules())

    assert [has_relu(), has_relu(stored_code=True), has_relu()] == [False, True, False]


def test_a_damaged_copy_is_not_run(cli, run):
    (run / "code/net.py").write_text("raise SystemExit(7)")
    refused = cli("evaluate", run, "--stored-code")
    assert (refused.status, "no intact copy of net.py" in refused.err) == (2, True)


def test_a_run_of_release_1_is_judged_by_its_bytes_and_has_no_copy(cli, run):
    recorded = json.loads((run / "fingerprints.json").read_text())
    (run / "fingerprints.json").write_text(json.dumps({key: recorded[key] for key in ("data", "code")}))
    shutil.rmtree(run / "code")
    assert cli("evaluate", run).err == ""
    write(net=NET.replace("ReLU", "Sigmoid"))
    assert "net.py has changed. Restore the code" in cli("evaluate", run).err
    assert cli("evaluate", run, "--stored-code").status == 2


@pytest.mark.parametrize("folder", [".", "code"])
def test_no_file_in_a_run_is_executed_when_that_is_the_working_directory(cli, run, project, monkeypatch, folder):
    run, marker = run.resolve(), project / "executed"
    (run / folder / "net.py").write_text(f"open({str(marker)!r}, 'w')\n{NET}")
    write(net=NET.replace("ReLU", "Sigmoid"))
    monkeypatch.chdir(run / folder)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    assert "net.py has changed" in cli("evaluate", run).err
    sys.modules.pop("net")
    sys.path[:] = [entry for entry in sys.path if entry != str(project)]
    assert cli("evaluate", run).status == 2
    with pytest.raises(runner.UsageError, match="no module 'net'"):
        runner.load(run)
    assert (marker.exists(), sys.path[0]) == (False, "")


def test_a_class_in_a_script_is_used_from_the_command_line_without_running_the_script(project):
    overrides = [*QUICK, "model=custom", "model._target_=__main__.Net"]
    Path("script.py").write_text(f"{NET}\nimport runner\nprint(runner.run({overrides})['metrics']['test/accuracy'])")
    accuracy = float(subprocess.check_output([sys.executable, "script.py"], env=ENV))
    (run,) = project.glob("outputs/*")
    (run / "torch.py").write_text("raise SystemExit(7)")
    used = shell("evaluate", ".", "--stored-code", "--json", cwd=run)
    assert (json.loads(used.stdout)["accuracy"], used.stderr) == (accuracy, "")
    with pytest.raises(runner.UsageError, match="add --stored-code"):
        runner.load(run)


def test_a_module_whose_import_is_allowed_to_fail_gets_a_warning_when_it_is_gone(cli):
    write(net=f"try:\n    import watch\nexcept ImportError:\n    pass\n{NET}", watch="")
    run = train(*CUSTOM)["dir"]
    write(watch=None)
    assert "watch.py is gone" in cli("evaluate", run).err


def test_predict_warns_when_the_task_is_gone_since_it_may_have_had_a_predict_step(cli):
    write(watch="def task(model, batch):\n    return model(batch).square().mean()")
    run = train(*QUICK, "task=custom", "task._target_=watch.task")["dir"]
    np.save("new.npy", ROWS)
    write(watch=None)
    predicted = cli("predict", run, "new.npy", "--out", "p.csv")
    assert (predicted.status, "watch.py is gone" in predicted.err) == (0, True)


def test_stored_code_says_where_to_put_a_file_that_a_module_reads_from_its_folder(cli):
    Path("arch.json").write_text("{}")
    write(net=f"import pathlib\npathlib.Path(__file__).with_name('arch.json').read_text()\n{NET}")
    run = train(*CUSTOM)["dir"]
    refused = cli("evaluate", run, "--stored-code")
    assert (refused.status, f"{run}/code/arch.json, but a run stores only Python files" in refused.err) == (2, True)
    shutil.copy("arch.json", f"{run}/code")
    assert cli("evaluate", run, "--stored-code").out == cli("evaluate", run).out != ""


@pytest.mark.parametrize("more", [["evaluate"], ["predict", "new.npy", "--out", "p.csv"], ["export", "--out", "m"]])
def test_a_pattern_that_matches_two_runs_is_named_as_the_mistake(cli, more):
    runs = [train("train.max_steps=1", f"seed={seed}")["dir"] for seed in (0, 1)]
    refused = cli(more[0], *runs, *more[1:])
    assert (refused.status, f"both {runs[0]} and {runs[1]} are runs" in refused.err) == (2, True)


def test_a_run_that_has_not_finished_says_so_when_it_is_used(cli):
    run = train(*QUICK, "run.pause_at=12")["dir"]
    note = f"{run} has not finished, so these are its best weights so far."
    assert note in cli("evaluate", run).err
    assert note in cli("export", run, "--out=early.safetensors").err
    assert "has not finished" not in cli("evaluate", run, "--step=12").err
    train(*QUICK)
    assert "has not finished" not in cli("evaluate", run).err


def test_a_run_that_diverged_says_so_when_it_is_used(cli):
    def spoil(run):
        next(run.model.parameters()).detach().fill_(float("nan"))

    with pytest.raises(runner.RunError, match="diverged"):
        train(*QUICK, "run.checkpoint.every_steps=10", callbacks=[at_step(12, spoil)])
    (run,) = Path("outputs").iterdir()
    assert f"{run} diverged at step" in cli("evaluate", run).err


def test_a_module_that_is_new_in_a_stored_package_is_explained(project):
    (project / "lab").mkdir()
    (project / "lab/__init__.py").touch()
    (project / "lab/net.py").write_text(NET)
    predictor = runner.load(train(*CUSTOM, "model._target_=lab.net.Net")["dir"], stored_code=True)
    (project / "lab/new.py").write_text("rows = []")
    with pytest.raises(runner.UsageError, match="a package has only what the run stored"), predictor.code.running():
        locate("lab.new.rows", "data.test._target_")


KEYED = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, in_features, out_features, gains, limit):
        super().__init__(in_features, out_features)
        self.gain, self.limit = gains.get(0, 1.0), limit

    def forward(self, x):
        return (super().forward(x.flatten(1)) * self.gain).clamp(max=self.limit)
"""


@pytest.mark.parametrize("damaged", [False, True], ids=["intact", "without model.json"])
def test_a_stored_model_gets_the_arguments_that_json_cannot_hold(damaged):
    write(net=KEYED)
    result = train(*CUSTOM, "+model.gains={0:3.0}", "+model.limit=inf")
    if damaged:
        (directory(result) / "model.json").unlink()
    export(result["dir"], "model")
    export("model", "copy")
    assert Path("copy").read_bytes() == Path("model").read_bytes()
    for source in result["dir"], "model":
        (net,) = (part for part in runner.load(source, trust_code=True).model.module.modules() if hasattr(part, "gain"))
        assert (net.gain, net.limit) == (3.0, float("inf"))


def test_an_edit_of_a_runs_config_does_not_reach_its_model():
    write(net=KEYED)
    run = directory(train(*CUSTOM, "+model.gains={}", "+model.limit=2"))
    expected = runner.load(run).predict(ROWS)
    text = (run / "config.yaml").read_text()
    assert "limit: 2" in text
    (run / "config.yaml").write_text(text.replace("limit: 2", "limit: 0"))
    assert runner.load(run).predict(ROWS) == expected


@pytest.mark.parametrize("module", ["watch", "parts.local"])
def test_stored_code_warns_of_an_optional_import_that_training_did_not_find(cli, module):
    Path("parts").mkdir()
    Path("parts/base.py").touch()
    write(net=NET + f"import parts.base\ntry: from {module} import SCALE\nexcept ImportError: SCALE = 1\n")
    run, file = directory(train(*CUSTOM)), module.replace(".", "/")
    assert "Warning" not in cli("evaluate", run, "--stored-code").err
    write(**{file: "SCALE = -1"}, net=None)
    assert f"can import {file}.py from the project" in cli("evaluate", run, "--stored-code").err


def test_stored_code_is_silent_about_a_new_file_that_it_does_not_import(cli):
    write(net=NET + "def plot(): import watch\n")
    run = directory(train(*CUSTOM))
    write(watch="")
    assert "Warning" not in cli("evaluate", run, "--stored-code").err


@pytest.mark.parametrize("statement", ["import late", "late = importlib.import_module('late')"])
@pytest.mark.parametrize(("text", "warnings"), [("SCALE = -1.0", 1), ("SCALE = 1  # a comment", 0)])
def test_an_edit_between_loading_and_the_first_prediction_is_warned_of_once(caplog, statement, text, warnings):
    write(
        net=NET.replace("return self.layers(x)", f"{statement}; return self.layers(x) * late.SCALE"), late="SCALE = 1"
    )
    run = directory(train(*CUSTOM))
    write()
    model = runner.load(run)
    write(late=text)
    assert model.predict(ROWS) == model.predict(ROWS)
    assert caplog.text.count("late.py was edited after the model was loaded") == warnings


def loaded_before_an_edit(count):
    write(net=NET.replace("return self.layers(x)", "import late; return self.layers(x) * late.SCALE"), late="SCALE = 1")
    run = directory(train(*CUSTOM))
    write()
    models = [runner.load(run) for _ in range(count)]
    write(late="SCALE = -1.0")
    return models


def test_each_loaded_model_warns_of_an_edit_that_another_has_imported(caplog):
    for model in loaded_before_an_edit(2):
        model.predict(ROWS)
    assert caplog.text.count("late.py was edited after the model was loaded") == 2


def test_an_edit_that_a_failed_prediction_has_imported_is_warned_of(caplog):
    (model,) = loaded_before_an_edit(1)
    model.model.module.register_forward_hook(lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        model.predict(ROWS)
    assert caplog.text.count("late.py was edited after the model was loaded") == 1


def test_a_loaded_model_can_be_pickled_although_its_module_was_imported_before(run):
    importlib.import_module("net")
    model = runner.load(run)
    assert pickle.loads(pickle.dumps(model)).predict(ROWS) == model.predict(ROWS)


def test_an_edit_after_the_callers_own_import_does_not_reach_the_model_and_is_not_warned_of(caplog):
    write(net=NET.replace("return self.layers(x)", "import late; return self.layers(x) * late.SCALE"), late="SCALE = 1")
    run = directory(train(*CUSTOM))
    expected = runner.load(run).predict(ROWS)
    write()
    model = runner.load(run)
    importlib.import_module("late")
    Path("late.py").write_text("SCALE = -1.0")
    assert (model.predict(ROWS), "was edited" in caplog.text) == (expected, False)


def test_a_module_that_holds_a_model_with_stored_code_has_one_id_in_every_process():
    write(net="import late, watch" + NET, late="", watch="")
    script = f"""
import runner, torch
teacher = runner.load({str(directory(train(*CUSTOM)))!r}, stored_code=True)
torch.manual_seed(0)
student = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
student.teacher_for_later = teacher
print(runner.run(["train.max_steps=1"], model=student)["id"])
"""
    ids = {subprocess.check_output([sys.executable, "-c", script], env=ENV | {"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(ids) == 1


def test_an_export_finds_a_module_in_a_folder_that_the_code_adds_to_the_path(cli):
    Path("vendor").mkdir()
    Path("vendor/late.py").write_text("SCALE = 1")
    write(net="import sys; sys.path.insert(0, 'vendor'); import late" + NET)
    np.save("rows.npy", ROWS)
    assert cli("export", directory(train(*CUSTOM)), "--out", "m.safetensors").status == 0
    for text, warns in ("SCALE = 1", False), ("SCALE = 2.0", True):
        Path("vendor/late.py").write_text(text)
        sys.path[:] = [entry for entry in sys.path if entry != "vendor"]
        write()
        err = cli("predict", "m.safetensors", "rows.npy", "--out", f"{warns}.csv", "--trust-code").err
        assert ("Warning" in err, "late.py has changed" in err) == (warns, warns)


def test_a_run_records_the_code_of_a_model_that_it_loads(run):
    write(watch=f"import runner\ndef look(_): runner.load({str(run)!r})")
    student = train(*QUICK, "callbacks=[{_target_:watch.look,event:start}]")
    assert (directory(student) / "code" / "net.py").read_text() == NET
