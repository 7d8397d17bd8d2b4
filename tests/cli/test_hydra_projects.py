"""Hydra as people write it in their own projects."""

import copy
import json
import logging
import os
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import runner
from runner.cli.composing import BUILT_IN, Composer
from runner.imports import instantiate
from runner.rundir.identity import run_id
from tests.runs import assert_same_run, shell

SHORT = ["train.max_steps=2", "model.width=8"]

CODE = """
import logging
from torch import nn

log = logging.getLogger(__name__)
seen = {}

def note(run, label="none", **values):
    seen.setdefault("order", []).append(label)
    seen.update(values, run=run)

def talk(run):
    log.debug("a detail")
    log.info("step %d is done", run.step)
    logging.getLogger("other").debug("another detail")

def fumble(run):
    log.info("loss", 3)

def shout(run):
    log.addHandler(handler := logging.StreamHandler())
    log.info("once")
    log.removeHandler(handler)

class Net(nn.Linear):
    def __init__(self, folder=None, opts=None):
        super().__init__(64, 10)
        self.opts = opts
        seen["folder"] = folder

    def forward(self, images):
        return super().forward(images.flatten(1)) * (self.opts.depth if self.opts else 1)

    def get_extra_state(self):
        return self.opts

    def set_extra_state(self, state):
        self.opts = state
"""


@pytest.fixture
def mine(project):
    Path("mine.py").write_text(CODE)
    import mine

    return mine


def write(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_text(text)


def id_of(*overrides):
    return run_id(Composer().job(overrides).raw)


def test_a_top_level_key_of_the_users_is_shared_and_counts_in_the_id(project):
    job = Composer().job(["+hidden=8", "model.width=${hidden}", "+trainer={a:1}", "+data_dir=x"])
    assert job.raw["model"]["width"] == job.raw["hidden"] == 8
    assert len({id_of(), id_of("+remark=1"), id_of("+remark=2")}) == 3


@pytest.mark.parametrize(
    ("key", "meant"),
    [("sed", "seed"), ("trian", "train"), ("schedular", "scheduler"), ("callback", "callbacks"), ("Model", "model")],
)
def test_a_near_miss_of_one_of_our_keys_is_refused(cli, key, meant):
    write("experiment/typo.yaml", f"# @package _global_\n{key}: 1\nscheduler: null\n")
    for override in (f"+{key}=1", "experiment=typo"):
        refused = cli(override)
        assert refused.status == 2
        assert f"{key}: there is no such key. Did you mean {meant!r}?" in refused.err


def test_a_near_miss_to_which_a_key_refers_is_meant_and_its_stored_config_runs_again(cli):
    first = cli(*SHORT, "+mode=3", "seed=${mode}", "+out=${hydra:runtime.output_dir}")
    (run,) = Path("outputs").iterdir()
    again = cli("--config-path", run.resolve(), "--config-name", "config")
    assert first.status == again.status == 0
    assert "already finished" in again.err


def test_an_unused_key_with_the_name_of_a_nested_one_gets_a_warning(cli):
    assert "Warning: epochs: no key refers to it" in cli("inspect", "+epochs=3").err
    assert "No key refers to trainer, so" in cli("inspect", "+trainer.max_epochs=3").err
    assert not cli("inspect", "+epochs=3", "train.epochs=${epochs}").err


def test_tags_and_notes_label_a_run_without_changing_its_id(cli):
    def listed():
        (row,) = json.loads(cli("list", "--json").out)
        return row.get("tags"), row.get("notes")

    assert cli(*SHORT, "tags=[base,2]", "notes='=first try'", "run.pause_at=1").status == 0
    assert cli(*SHORT).status == 0
    assert listed() == (["base", "2"], "=first try")
    assert "already finished" in cli(*SHORT, "tags=paper").err
    assert listed() == (["paper"], "=first try")
    assert all(word in cli("list").out for word in ("tags", "paper", "first try"))
    assert cli("list", "--csv").out.strip().endswith("paper,'=first try")


def test_callbacks_as_a_mapping_have_the_id_of_that_list_and_run_in_its_order(mine):
    a, b = ("{_target_: mine.note, event: end, label: " + label + "}" for label in "ab")
    write("experiment/map.yaml", f"# @package _global_\ncallbacks: {{z: {a}, unused: null, w: {b}}}\n")
    assert id_of("experiment=map") == id_of(f"callbacks=[{a},{b}]") != id_of(f"callbacks=[{b},{a}]")
    assert id_of("experiment=map", "callbacks.z=null") == id_of(f"callbacks=[{b}]")
    assert id_of("experiment=map", "callbacks=[]") == id_of("callbacks={}") == id_of()
    assert id_of("+callbacks.x._target_=mine.note") == id_of("callbacks=[{_target_: mine.note}]")
    runner.run([*SHORT, "experiment=map", "callbacks.w.label=c"])
    assert mine.seen["order"] == ["a", "c"]


def test_a_mapping_of_callbacks_names_the_entry_that_is_wrong(cli):
    assert "callbacks.stop: expected a mapping with a _target_" in cli("+callbacks.stop.patience=3").err


def test_callbacks_can_be_a_config_group_even_an_empty_one(project):
    as_list, default = "callbacks=[{_target_: mine.note, label: a}]", id_of()
    expected, changed = id_of(as_list), id_of(as_list.replace("label: a", "label: b"))
    Path("conf/callbacks").mkdir(parents=True)
    assert (id_of(), id_of("callbacks=[]"), id_of(as_list)) == (default, default, expected)
    assert id_of(as_list, "callbacks.0.label=b") == changed
    write("callbacks/note.yaml", "note: {_target_: mine.note, label: a}\n")
    write("callbacks/default.yaml", "defaults: [note, _self_]\nnote: {label: b}\n")
    write("callbacks/listed.yaml", "- {_target_: mine.note, label: a}\n")
    write("experiment/one.yaml", "# @package _global_\ndefaults:\n  - override /callbacks: note\n")
    write("experiment/two.yaml", "# @package _global_\ndefaults:\n  - /callbacks: note\n")
    for override in ("callbacks=note", "+callbacks=note", "callbacks=[note]", "+callbacks=listed"):
        assert id_of(override) == expected
    assert id_of("experiment=one") == id_of("experiment=two") == expected
    assert id_of("callbacks=default") == id_of("callbacks=note", "callbacks.note.label=b") == changed
    assert id_of("experiment=one", "callbacks=null") == default


def test_a_nested_mapping_is_a_dict_whose_keys_are_attributes(tmp_path):
    plain = {"depth": 2, "inner": {"x": [1]}}
    opts = instantiate({"_target_": "builtins.dict", "opts": plain}, "model")["opts"]
    assert isinstance(opts, dict)
    assert not hasattr(opts, "width")
    for same in (opts, copy.deepcopy(opts), pickle.loads(pickle.dumps(opts)), OmegaConf.create(opts)):
        assert (same.depth, same.inner.x) == (2, [1])
    assert json.loads(json.dumps(opts)) == yaml.safe_load(yaml.safe_dump(opts)) == plain
    torch.save({"opts": opts}, tmp_path / "opts.pt")
    assert torch.load(tmp_path / "opts.pt") == {"opts": plain}


def test_convert_and_recursive_work_as_in_hydra():
    inner = {"_target_": "fractions.Fraction", "numerator": 1, "_convert_": "all"}
    node = {"_target_": "builtins.dict", "inner": inner, "opts": {"a": {"b": 1}}}
    converted = instantiate(node | {"_convert_": "all", "_recursive_": True}, "model")
    assert converted == {"inner": 1, "opts": {"a": {"b": 1}}}
    assert type(converted["opts"]["a"]) is dict
    kept = instantiate(node | {"_recursive_": False}, "model")
    assert kept["inner"] == inner
    assert kept["inner"].numerator == 1
    with pytest.raises(runner.UsageError, match=r"model._convert_: expected none or partial"):
        instantiate(node | {"_convert_": "some"}, "model")


def test_every_group_takes_convert_and_a_state_can_hold_such_a_mapping(mine):
    overrides = [
        "train.max_steps=2",
        *("model._target_=mine.Net", "model._recursive_=false", "model.opts={depth:2}"),
        *("+optimizer._convert_=all", "loss={_target_:torch.nn.CrossEntropyLoss,_convert_:all}"),
        "callbacks=[{_target_:mine.note,_convert_:partial}]",
    ]
    runner.run([*overrides, "run.pause_at=1"])
    assert_same_run(runner.run(overrides), runner.run([*overrides, "run.root=unbroken"]))


def test_hydras_runtime_values_resolve_and_the_id_holds_no_absolute_path(mine, project, monkeypatch, cli):
    write(
        "experiment/paths.yaml",
        "# @package _global_\n"
        "paths: {out: '${hydra:runtime.output_dir}', work: '${hydra:runtime.cwd}'}\n"
        "model: {_target_: mine.Net, folder: '${paths.out}/cache'}\n"
        "train: {max_steps: 1}\n"
        "callbacks: [{_target_: mine.note, out: '${paths.out}', work: '${paths.work}',\n"
        "             option: '${hydra:runtime.choices.scheduler}'}]\n",
    )
    result = runner.run(["experiment=paths"])
    seen, run = dict(mine.seen), Path(result["dir"]).resolve()
    assert seen["out"] == str(seen["run"].dir) == seen["run"].config.paths.out == str(run)
    assert (seen["folder"], seen["option"]) == (str(run / "cache"), "constant")
    assert os.path.samefile(seen["work"], project)
    assert str(project) not in (run / "config.yaml").read_text()
    assert "already finished" in cli("--config-path", run, "--config-name", "config").err

    moved = Path("elsewhere").resolve()
    moved.mkdir()
    for name in ("conf", "outputs"):
        Path(name).rename(moved / name)
    monkeypatch.chdir(moved)
    assert id_of("experiment=paths") == result["id"]
    runner.load(result["dir"])
    assert mine.seen["folder"] == str(moved / result["dir"] / "cache")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+stamp=${now:%H}"], "may differ from one start to the next"),
        (["+label=${notes}"], "a callback can read them from run.config"),
        (["+job=${hydra:job.name}"], "may differ from one start to the next"),
        (["+out=${hydra:runtime.output_dir}", "run.root=${out}"], "run.root: it cannot depend on"),
        (["hydra.job.chdir=True"], "set run.root"),
    ],
)
def test_what_would_make_a_run_hard_to_find_again_is_refused(cli, overrides, message):
    refused = cli(*overrides)
    assert refused.status == 2
    assert message in refused.err


def test_hydras_own_directory_in_a_file_gets_one_note(cli):
    write("experiment/dir.yaml", "# @package _global_\nhydra: {run: {dir: logs/runs}, job: {chdir: true}}\n")
    for flags in ([], ["-m", "seed=1,2", "+hydra.job.env_set.SOME=1"]):
        done = cli(*flags, *SHORT, "experiment=dir")
        assert (done.status, done.err.count("hydra.run.dir has no effect")) == (0, 1)
    assert sorted(os.listdir()) == ["conf", "outputs"]
    assert len(list(Path("outputs").glob("dir-*"))) == 3
    accepted = cli(*SHORT, "hydra.job.chdir=False")
    assert accepted.status == 0
    assert "no effect" not in accepted.err


@pytest.mark.parametrize("head", ["---\n# @package _global_\n", ""])
def test_an_experiment_whose_package_line_is_not_first_is_told_so(cli, head):
    write("experiment/wide.yaml", f"{head}defaults:\n  - override /scheduler: cosine\n")
    refused = cli("experiment=wide")
    assert refused.status == 2
    assert "its file needs the first line `# @package _global_`" in refused.err


def test_a_sweep_over_a_group_can_set_a_key_that_its_default_option_lacks(cli):
    assert cli("-m", *SHORT, "scheduler=step,multistep", "scheduler.lr.gamma=0.1").status == 0
    configs = [yaml.safe_load(path.read_text()) for path in Path("outputs").glob("*/config.yaml")]
    assert [config["scheduler"]["lr"]["gamma"] for config in configs] == [0.1, 0.1]
    refused = cli("-m", *SHORT, "scheduler=step,multistep", "scheduler.lr.gama=0.1")
    assert refused.status == 2
    assert "scheduler.lr.gama: there is no such key" in refused.err


@pytest.mark.parametrize(
    ("verbose", "details"),
    [("false", []), ("true", ["a detail", "another detail"]), ("mine", ["a detail"]), ("[other]", ["another detail"])],
)
def test_the_users_logging_reaches_the_console_and_run_log(mine, cli, verbose, details):
    root = logging.getLogger()
    before = root.level, list(root.handlers)
    done = cli(*SHORT, "callbacks=[{_target_:mine.talk,event:end}]", f"hydra.verbose={verbose}")
    (log,) = Path("outputs").glob("*/run.log")
    for text in (done.err, log.read_text()):
        assert text.count("step 2 is done") == text.count("Training in") == 1
        assert [line for line in ("a detail", "another detail") if f"{line}\n" in text] == details
    assert (root.level, root.handlers) == before


def test_a_librarys_chatter_is_left_out_but_not_its_warnings(project):
    library = Path("site-packages")
    library.mkdir()
    calls = "logging.getLogger('lib').info('chatter'); logging.getLogger('lib').warning('trouble')"
    (library / "lib.py").write_text(f"import logging\ndef talk(run): {calls}\n")
    Path("mine.py").write_text("import sys\nsys.path.append('site-packages')\nfrom lib import talk\n")
    err = shell(*SHORT, "callbacks=[{_target_:mine.talk,event:end}]").stderr
    assert err.count("Warning: trouble") == 1
    assert "chatter" not in err


def test_a_wrong_log_call_stops_nothing_and_a_logger_with_its_own_console_prints_once(mine):
    done = shell(*SHORT, "callbacks=[{_target_:mine.fumble,event:end},{_target_:mine.shout,event:end}]")
    assert done.returncode == 0
    assert "Logging error" in done.stderr
    assert done.stderr.count("once\n") == next(Path("outputs").glob("*/run.log")).read_text().count("once\n") == 1


def test_deleting_callbacks_removes_the_key(project):
    for overrides in (["~callbacks"], ["callbacks=[{_target_:mine.note}]", "~callbacks"]):
        assert "callbacks" not in Composer().job(overrides).raw


def test_a_config_yaml_that_lacks_the_labels_takes_them(project):
    write("config.yaml", (BUILT_IN / "config.yaml").read_text().replace("tags: []\nnotes: null\n", ""))
    assert "tags" not in Composer().job([]).raw
    assert Composer().job(["tags=[a]", "notes=b"]).config.tags == ["a"]


def test_a_hydra_application_that_calls_runner_keeps_its_own_hydra_config(monkeypatch):
    own = OmegaConf.create({"hydra": {"runtime": {"output_dir": "theirs"}}})
    monkeypatch.setattr(HydraConfig.instance(), "cfg", own)
    runner.run(SHORT)
    runner.multirun([*SHORT, "seed=0,1"])
    assert HydraConfig.get().runtime.output_dir == "theirs"
