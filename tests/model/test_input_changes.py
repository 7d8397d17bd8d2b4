"""A stored model warns when a file that it reads again is not what it was trained with."""

import shutil
from pathlib import Path

import pytest

import runner
from tests.editing import OWN_ROWS, ROWS, forget_imports, write, write_rows
from tests.resuming import train

pytestmark = pytest.mark.usefixtures("project")

CODE = """
import json, pathlib, torch

def read(path):
    return json.loads(pathlib.Path(path).read_text())

def words(path, vocab_path, images_path, cache_path):
    return [(torch.eye(2)[read(vocab_path)[word]], int(word == "b")) for word in read(path)]

def net(scale_path):
    return torch.nn.Linear(2, 2)

def task(model, batch, margin_path):
    return torch.nn.functional.cross_entropy(model(batch["input"]), batch["target"])
"""
JOB = [
    *["model=custom", "model._target_=mine.net", "+model.scale_path=scale.json", "train.max_steps=2"],
    *["data=custom", "data.train._target_=mine.words", "+data.train.path=train.json"],
    *["+data.train.vocab_path=vocab.json", "+data.train.images_path=images", "+data.train.cache_path=cache"],
    *["task=custom", "task._target_=mine.task", "+task._partial_=true", "+task.margin_path=margin.json"],
]


@pytest.fixture(params=["run", "export"])
def model(request, cli):
    write({"mine.py": CODE, "train.json": str(["a", "b"] * 20).replace("'", '"'), "new.json": '["a", "b"]'})
    write({"vocab.json": '{"a": 0, "b": 1}', "scale.json": "1", "margin.json": "1", "images/a": "", "cache": ""})
    run = train(*JOB)["dir"]
    assert cli("export", run, "--out", "m.safetensors").status == 0
    return run if request.param == "run" else "m.safetensors"


def test_each_file_that_is_read_again_gets_a_warning(cli, model):
    commands = [
        ["evaluate", model, "new.json", "--trust-code"],
        ["evaluate", model, "data.test.path=new.json", "--trust-code"],
        ["predict", model, "new.json", "--out", "p.csv", "--trust-code"],
    ]
    assert [cli(*command).err for command in commands] == ["", "", ""]
    write({"vocab.json": '{"a": 1, "b": 0}', "scale.json": "2", "margin.json": "2", "images/a": "2"})
    for command in commands:
        outcome = cli(*command)
        assert ("margin.json (task.margin_path) has changed" in outcome.err) == (command[0] == "evaluate")
        assert ("images/a has changed" in outcome.err) == Path(model).is_dir()
        assert outcome.status == 0
        for name in "vocab.json", "scale.json (model.scale_path)":
            assert outcome.err.count(f"{name} has changed") == 1


def test_a_file_that_is_named_anew_or_not_read_gets_none(cli, model, caplog):
    write({"train.json": '["b", "a"]', "images/b": "", "cache": "more"})
    for new in "new.json", "train.json", "data.test.path=train.json":
        assert cli("evaluate", model, new, "--trust-code").err == ""
    write(dict.fromkeys(["vocab.json", "other.json"], '{"a": 1, "b": 0}'))
    assert (
        cli("evaluate", model, "data.test.vocab_path=other.json", "data.test.path=new.json", "--trust-code").err == ""
    )
    Path("scale.json").unlink()
    runner.load(model, trust_code=True)
    assert "has changed" not in caplog.text


def test_a_changed_file_that_is_typed_again_beside_the_rows_gets_one(cli, model):
    other = "import mine\ndef rows(text_path, vocab_path): return mine.words(text_path, vocab_path, 0, 0)"
    other += "\ndef many(paths, vocab_path): return rows(paths[0], vocab_path)"
    Path("link").symlink_to(".")
    write({"vocab.json": '{"a": 1, "b": 0}', "other.py": other})
    for arguments in [
        ["path=new.json", "vocab_path=vocab.json"],
        ["path=train.json", f"vocab_path='{Path.cwd() / 'vocab.json'}'"],
        ["_target_=other.rows", "text_path=train.json", "vocab_path=./vocab.json"],
        ["_target_=other.many", "paths=[new.json]", "vocab_path=link/vocab.json"],
    ]:
        outcome = cli("evaluate", model, *(f"data.test.{argument}" for argument in arguments), "--trust-code")
        assert (outcome.status, "vocab.json has changed" in outcome.err) == (0, True)


@pytest.mark.parametrize("vocabulary", ['{"a": 0, "b": 1}', '{"a": 1, "b": 0}'])
def test_a_file_that_the_dataset_writes_again_gets_one_if_it_differs(cli, model, vocabulary):
    rebuild = f"    pathlib.Path(vocab_path).write_text({vocabulary!r})\n"
    differs = vocabulary != Path("vocab.json").read_text()
    write({"mine.py": CODE.replace("cache_path):\n", f"cache_path):\n{rebuild}")})
    forget_imports()
    for file in [], ["new.json"]:
        Path("vocab.json").unlink()
        assert ("vocab.json has changed" in cli("evaluate", model, *file, "--trust-code").err) == differs


def test_a_test_split_that_is_drawn_from_other_paths_gets_a_warning(cli):
    write({"rows.py": ROWS})
    write_rows()
    run = train(*OWN_ROWS)["dir"]
    assert cli("evaluate", run).err == ""
    write_rows(1)
    assert "moved into the test split, because a.npy (data.train.paths) has changed" in cli("evaluate", run).err


def test_a_folder_that_is_gone_is_named_although_the_dataset_fails_in_another_way(cli):
    listed = "for file in pathlib.Path(path).glob('*')"
    write({"mine.py": f"import pathlib, torch\ndef rows(path): return [(torch.ones(2), int(file.name) % 2) {listed}]"})
    write({f"items/{number}": "" for number in range(40)})
    run = train("data=custom", "data.train._target_=mine.rows", "+data.train.path=items", "train.max_steps=2")["dir"]
    shutil.rmtree("items")
    assert "items is gone" in cli("evaluate", run).err


def test_a_datasets_file_that_is_gone_is_named(cli, model):
    shutil.rmtree("images")  # The dataset does without it.
    for file in [], ["new.json"]:
        outcome = cli("evaluate", model, *file, "--trust-code")
        assert (outcome.status, outcome.err.count("images is gone")) == (0, 1)
    Path("train.json").unlink()
    outcome = cli("evaluate", model, "--trust-code")
    assert (outcome.status, "train.json is not here" in outcome.err) == (2, True)
    assert outcome.err.count("train.json") == 1


def test_a_cache_or_a_file_that_the_dataset_fetches_again_is_not_missed(cli, model):
    fetch = "    pathlib.Path(images_path).mkdir(exist_ok=True) or pathlib.Path(images_path, 'a').touch()\n"
    write({"mine.py": CODE.replace("cache_path):\n", f"cache_path):\n{fetch}")})
    forget_imports()
    for file in [], ["new.json"]:
        shutil.rmtree("images")
        Path("cache").unlink(missing_ok=True)
        outcome = cli("evaluate", model, *file, "--trust-code")
        assert (outcome.status, "is gone" in outcome.err) == (0, False)


def test_a_changed_file_in_a_nested_argument_gets_one_however_its_neighbours_are_set(cli):
    nested = "def rows(text_path, opts): return words(text_path, opts['vocab_path'], 0, 0)"
    write({"mine.py": f"{CODE}\n{nested}", "vocab.json": '{"a": 0, "b": 1}', "new.json": '["a", "b"]'})
    write({"train.json": str(["a", "b"] * 20).replace("'", '"')})
    data = ["data.train._target_=mine.rows", "+data.train.text_path=train.json"]
    run = train("data=custom", *data, "+data.train.opts={vocab_path:vocab.json,lower:true}", "train.max_steps=2")["dir"]
    for vocabulary, warns in ('{"a": 0, "b": 1}', False), ('{"a": 1, "b": 0}', True):
        write({"vocab.json": vocabulary})
        for opts in ".vocab_path=./vocab.json", ".lower=false", "={vocab_path:vocab.json,lower:true}":
            outcome = cli("evaluate", run, "data.test.text_path=new.json", f"data.test.opts{opts}")
            assert (outcome.status, "vocab.json has changed" in outcome.err) == (0, warns)
