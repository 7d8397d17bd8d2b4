"""Commands that are given a URL, and the trust that a run from a store needs."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import runner
from runner.board.runs import LabelledRuns, select_runs
from runner.mirror.reading import BEST_WEIGHTS, copy_of, local_path
from runner.rundir.directory import RunDirectory
from runner.rundir.trust import mark_as_downloaded
from runner.sweep.selection import Selection
from tests.editing import JOB, write_net, write_table
from tests.mirror.machines import on, only_run, train
from tests.runs import assert_same_run, weights

NET = """
import pathlib, torch

pathlib.Path("imported").touch()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 10)

    def forward(self, x):
        return self.linear(x.flatten(1))
"""
CUSTOM = ["model=custom", "model._target_=net.Net", "train.max_steps=6", "run.log_every=1"]


def forget_import():
    sys.modules.pop("net", None)
    Path("imported").unlink(missing_ok=True)


def test_a_run_that_has_not_finished_says_so_by_its_url_too(s3, cli):
    train("a", s3.url, "run.pause_at=3")
    url = only_run(s3.url).url
    for command in ["evaluate", url], ["export", url, "--out", "model.safetensors"]:
        assert f"{url} has not finished, so these are its best weights so far." in cli(*command).err


def test_evaluate_predict_export_and_diff_take_a_url(s3, cli):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{n},{'ab'[n % 2]}\n" for n in range(40)))
    local = train("a", s3.url, "data=table", "data.path=rows.csv", "data.target=y")["dir"]
    url = f"{s3.url}/{Path(local).name}"
    s3.requests.clear()
    for source, name in (local, "local"), (url, "remote"), (f"{s3.url}/rows-mlp-*", "pattern"):
        Path(f"{name}.txt").write_text(cli("evaluate", source).out)
        assert cli("predict", source, "rows.csv", "--out", f"{name}.csv").status == 0
        assert cli("export", source, "--out", f"{name}.safetensors").status == 0
    for suffix in "txt", "csv", "safetensors":
        assert len({Path(f"{name}.{suffix}").read_bytes() for name in ("local", "remote", "pattern")}) == 1
    fetched = [request.key for request in s3.requests if "safetensors" in request.key]
    assert len(fetched) == 1
    assert cli("evaluate", url, "--step", 5).out == cli("evaluate", local, "--step", 5).out != ""
    assert "Nothing differs" in cli("diff", local, url).out
    s3.put(f"{s3.prefix}/model.safetensors", Path("local.safetensors").read_bytes())
    assert cli("evaluate", f"{s3.url}/model.safetensors").out == Path("local.txt").read_text()

    for arguments, advice in [
        (["export", url, "--out", f"{s3.url}/model.safetensors"], "upload it"),
        (["predict", url, "rows.csv", "--out", f"{s3.url}/out.csv"], "upload it"),
        (["predict", url, f"{s3.url}/rows.csv", "--out", "out.csv"], "Download it"),
        (["evaluate", url[:-1] + "x"], f"Did you mean '{Path(local).name}'"),
        (["evaluate", s3.url], "runner list"),
        (["convert", f"{s3.url}/job.json"], "Download it"),
    ]:
        refused = cli(*arguments)
        assert (refused.status, advice in refused.err) == (2, True), arguments
    assert not Path("s3:").exists()


def test_a_cached_copy_follows_a_run_on_a_shared_disk(s3, cli, project):
    url = f"file://{project}/shared disk #1"
    for step in 2, 12:
        local = train("a", url, f"run.pause_at={step}")["dir"]
        assert cli("evaluate", only_run(url).url).out == cli("evaluate", local).out != ""
    assert cli("export", f"{url}/digits-*", "--out", "model.safetensors").status == 0
    assert cli("evaluate", f"file://{project}/model.safetensors").out == cli("evaluate", local).out
    assert train("b", None, f"init.source='{only_run(url).url}/weights/last.safetensors'", "run.pause_at=1")
    assert "neither a mirrored run nor a file" in cli("evaluate", url).err


def test_a_reader_that_loses_the_race_with_pruning_reads_the_newer_commit(s3):
    train("a", s3.url, "run.pause_at=2")
    run = only_run(s3.url)
    stale = run.read()
    finished = train("a", s3.url)
    assert weights(copy_of(run, stale, BEST_WEIGHTS), "best").keys() == weights(finished).keys()
    assert json.loads((copy_of(run, stale, BEST_WEIGHTS) / "result.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(
    ("inside", "more"),
    [
        ("", []),
        ("", ["init.step=3", "init.parts=all"]),
        ("/checkpoints/step-000000012", []),
        ("/weights/last.safetensors", []),
    ],
)
def test_a_url_as_init_source_gives_what_its_directory_does(s3, inside, more):
    parent = train("a", s3.url)["dir"]
    by_path, by_url = (
        train("b", None, f"init.source={source}{inside}", *more) for source in (parent, only_run(s3.url).url)
    )
    assert {name: value.tolist() for name, value in weights(by_url).items()} == {
        name: value.tolist() for name, value in weights(by_path).items()
    }


def test_a_source_that_has_gone_on_since_is_noticed_and_one_that_is_gone_is_not_needed(s3, cli):
    train("a", s3.url, "run.pause_at=4")
    child = on("b", None, f"init.source={only_run(s3.url).url}")
    assert cli(*child, "run.pause_at=2").status == 0
    assert "not what it was" not in cli(*child, "run.pause_at=3").err
    train("a", s3.url)
    assert "was at step 4 and is now at step 12" in cli(*child, "run.pause_at=4").err
    for key in s3.objects():
        s3.delete(key)
    assert cli(*child).status == 0


def test_a_weights_file_in_a_source_that_has_gone_on_since_is_noticed(s3, cli):
    train("a", s3.url, "run.pause_at=4")
    child = on("b", None, f"init.source={only_run(s3.url).url}/weights/last.safetensors")
    assert cli(*child).status == 0
    assert "not what it was" not in cli(*child).err
    train("a", s3.url)
    assert "last.safetensors (init.source) has changed" in cli(*child).err


def test_a_step_before_a_branch_comes_from_the_sources_checkpoint_of_that_step(s3, cli):
    train("a", s3.url, "run.checkpoint.keep_every=4")
    child = train("b", None, f"init.source={only_run(s3.url).url}", "init.step=8", "init.parts=all")
    scored = cli("evaluate", child["dir"], "--step=4")
    assert (scored.status, "replay" in scored.err.lower()) == (0, False)


def test_code_that_a_run_in_a_store_names_runs_only_when_trusted(s3, cli):
    Path("net.py").write_text(NET)
    runner.run([*CUSTOM, "run.root=a", f"run.mirror={s3.url}"])
    url = only_run(s3.url).url
    for command, consent in [
        (["evaluate", url], "--trust-code"),
        (["evaluate", url, "--stored-code"], "--trust-code"),
        (["evaluate", url, "--step", 3], "--trust-code"),
        (["inspect", *CUSTOM, f"init.source={url}", "init.step=2"], "run.trust_code=true"),
        ([*CUSTOM, f"init.source={url}", "init.step=2"], "run.trust_code=true"),
    ]:
        forget_import()
        refused = cli(*command)
        assert (refused.status, "'net.Net'" in refused.err, Path("imported").exists()) == (2, True, False), command
        assert cli(*command, consent).status == 0
    forget_import()
    with pytest.raises(runner.UsageError, match="trust_code=True"):
        runner.load(url)
    assert cli("export", url, "--out", "model.safetensors").status == 0
    assert not Path("imported").exists()
    assert runner.load(url, trust_code=True)


def test_a_fetched_run_may_use_the_code_of_its_own_command_and_no_other(s3, cli):
    Path("net.py").write_text(NET)
    Path("other.py").write_text(NET.replace("imported", "other-imported"))
    first = runner.run([*CUSTOM, "run.root=a", f"run.mirror={s3.url}"])
    fetched = runner.run([*CUSTOM, "run.root=b", f"run.mirror={s3.url}"])
    assert_same_run(first, fetched)
    assert cli("evaluate", fetched["dir"]).status == 0
    assert "--trust-code" in cli("evaluate", fetched["dir"], "--stored-code").err
    for name in "model.json", "config.yaml", ".config.json":  # As if the store had held these.
        path = Path(fetched["dir"], name)
        path.write_text(path.read_text().replace("net.Net", "other.Net"))
    assert "'other.Net'" in cli("evaluate", fetched["dir"]).err
    assert not Path("other-imported").exists()


@pytest.mark.parametrize("place", ["the run", "the cache", "the project"])
def test_a_runs_records_can_neither_have_other_files_imported_nor_copied_out_of_it(s3, place):
    Path("net.py").write_text(
        f"{NET}\n    def train(self, mode=True):\n        import colorsys\n        return super().train(mode)"
    )
    run = Path(runner.run([*CUSTOM, "run.pause_at=2"])["dir"])
    s3.put(f"{s3.prefix}/colorsys.py", source := b"open('planted', 'w').close()")
    planted = {"the run": run / "colorsys.py", "the project": Path("clean_up.py")}.get(place)
    planted = planted or local_path(f"{s3.url}/colorsys.py", BEST_WEIGHTS, "init.source")
    planted.write_bytes(source)
    record = json.loads((run / "fingerprints.json").read_text())
    record["late_files"] = {"colorsys.py": str(planted), "../../net.py": "net.py"}
    record["syntax"] |= dict.fromkeys(record["late_files"], "")
    (run / "fingerprints.json").write_text(json.dumps(record))
    colorsys = sys.modules.pop("colorsys", None)
    try:
        runner.run([*CUSTOM, "run.resume=force"])
    finally:
        sys.modules |= {"colorsys": colorsys} if colorsys else {}
    assert (Path("planted").exists(), (run.parent / "net.py").exists()) == (False, False)


def test_list_and_board_show_a_stores_runs_by_their_urls(s3, cli):
    train("a", f"{s3.url}/nested", "seed=2", "run.pause_at=4")
    runner.multirun(on("b", s3.url, "seed=0,1"))
    local, s3.requests = runner.list_runs("b"), []
    listed = json.loads(cli("list", s3.url, "--json", "--last-sweep").out)
    assert listed == [row | {"dir": f"{s3.url}/{Path(row['dir']).name}"} for row in local]
    assert not any("tensors" in request.key or "tfevents" in request.key for request in s3.requests)
    assert f"predict {listed[0]['dir']} FILE" in cli("list", s3.url).out
    assert len(runner.list_runs(listed[0]["dir"])) == 1

    board = LabelledRuns()
    for last_step in 6, 12:
        train("a", f"{s3.url}/nested", "seed=2", f"run.pause_at={last_step}")
        board.show(select_runs(s3.url, Selection(), None))
        assert sorted(board.Runs()) == ["seed=0", "seed=1", "seed=2"]
        assert [point.step for point in board.Tensors("seed=2", "train/loss")][-1] == last_step


def test_a_run_that_lies_inside_one_from_a_store_is_no_more_trusted(s3, cli):
    Path("net.py").write_text(NET)
    inner = runner.run([*CUSTOM, "run.root=inner"])["dir"]
    mark_as_downloaded(Path(inner), "anywhere", ["net.Net"])
    outer = train("a", s3.url, callbacks=[SimpleNamespace(on_start=lambda run: shutil.copytree(inner, run.dir / "in"))])
    forget_import()
    for place in only_run(s3.url).url, train("b", s3.url)["dir"]:
        assert "--trust-code" in cli("evaluate", f"{place}/in").err
    assert not Path("imported").exists()
    assert cli("evaluate", f"{outer['dir']}/in").status == 0


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": {"_target_": "net.Net"}},
        {"callbacks": [{"_target_": "net.Net"}]},
        {"scheduler": {"lr": {"_target_": "net.Net"}}},
        {"sampler": {"_target_": "net.Net"}},
        {"run": {"loggers": {"mine": {"_target_": "net.Net"}}}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_replay_imports_nothing_from_any_part_of_a_stored_config(s3, cli, change):
    Path("net.py").write_text(NET)
    forget_import()
    run = RunDirectory(train("a", None, "train.max_steps=4")["dir"])
    config = run.read_config() | change
    run.write_config(config | {"run": config["run"] | {"trust_code": True}})
    mark_as_downloaded(run.path, s3.url)
    assert cli("evaluate", run, "--step", 3).status == (0 if "run" in change else 2)  # A replay has no loggers.
    assert not Path("imported").exists()


def test_a_branch_of_a_mirrored_run_is_the_same_after_that_has_gone_on_with_an_edit(s3, caplog):
    write_net()
    write_table()
    source = [*JOB, "run.root=a", f"run.mirror='{s3.url}'"]
    runner.run([*source, "run.pause_at=4"])
    write_net("Tanh")
    branch = [*JOB, f"init.source={only_run(s3.url).url}", "init.step=4", "run.resume=fork"]
    tried = runner.run(branch)
    assert runner.run(source)["changes"]
    caplog.clear()
    assert (runner.run(branch), "WARNING" in caplog.text) == (tried, False)
