import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.rundir.file_hashes import fingerprint_data
from scripts.make_fixture import FIXTURES
from tests.editing import OWN_NET, OWN_TABLE, write_net
from tests.resuming import SMALL, train
from tests.runs import directory, weights

pytestmark = pytest.mark.usefixtures("project")

TABLE = [*SMALL, "data=table", "data.path=d.csv", "data.target=y"]
MOVED = "rows may have moved into the test split"


def write_table(rows):
    """The labels are random, and a longer table begins with a shorter one."""
    values = np.random.default_rng(0).random((rows, 2))
    Path("d.csv").write_text("x,y\n" + "".join(f"{x:.4f},{'ab'[int(y > 0.5)]}\n" for x, y in values))


def verdict(used):
    return used.status, MOVED in used.err


def test_a_run_and_its_export_refuse_the_test_split_of_a_table_with_more_rows(cli):
    write_table(1000)
    run = directory(train(*TABLE))
    cli("export", run, "--out", "model")
    cli("export", "model", "--out", "copy")
    before = cli("evaluate", run)
    assert (before.err, vars(cli("evaluate", "copy"))) == ("", vars(before))
    write_table(1010)
    assert cli(*TABLE, "run.resume=force").status == 0
    cli("export", run, "--out", "forced")
    for source in run, "model", "copy", "forced":
        assert verdict(cli("evaluate", source)) == (2, True)
        assert verdict(cli("evaluate", source, "d.csv")) == (0, False)
    write_table(1000)
    assert vars(cli("evaluate", "forced")) == vars(before)
    assert Path("copy").read_bytes() == Path("model").read_bytes()


def test_more_rows_are_noticed_although_release_1_rewrote_the_fingerprint_when_forced(cli):
    write_table(1000)
    run = directory(train(*TABLE))
    write_table(1010)
    (run / "fingerprints.json").write_text(json.dumps({"data": fingerprint_data(["d.csv"]), "code": {}}))
    assert verdict(cli("evaluate", run)) == (0, True)


def test_a_run_that_was_forced_on_with_more_rows_warns_and_so_does_its_export(cli):
    write_table(1000)
    run = directory(train(*TABLE, "run.pause_at=7"))
    write_table(1010)
    train(*TABLE, "run.resume=force")
    cli("export", run, "--out", "model")
    for used in cli("evaluate", run), cli("evaluate", "model"):
        assert (*verdict(used), "at step 7 although d.csv has changed" in used.err) == (0, True, True)
    recorded = json.loads((run / "fingerprints.json").read_text())
    (run / "fingerprints.json").write_text(json.dumps({"data": recorded["data"], "code": {}}))  # As release 1 left it.
    assert verdict(cli("evaluate", run)) == (0, True)


def test_a_run_that_started_from_one_with_fewer_rows_warns(cli):
    write_table(1000)
    parent = directory(train(*TABLE))
    assert cli("evaluate", directory(train(*TABLE, f"init.source={parent}"))).err == ""
    write_table(1010)
    child = directory(train(*TABLE, "train.epochs=4", f"init.source={parent}", "init.parts=all"))
    assert verdict(cli("evaluate", child)) == (0, True)


def test_a_replaced_image_of_a_table_is_noticed(cli):
    image = pytest.importorskip("PIL.Image")
    for row in range(20):
        image.new("L", (8, 8), row * 10).save(f"{row}.png")
    Path("d.csv").write_text("photo,y\n" + "".join(f"{row}.png,{'ab'[row % 2]}\n" for row in range(20)))
    run = directory(train(*TABLE))
    cli("export", run, "--out", "model")
    assert cli("evaluate", run).err == cli("evaluate", "model").err == ""
    shutil.copy("1.png", "2.png")
    assert verdict(cli("evaluate", run)) == verdict(cli("evaluate", "model")) == (2, True)


def test_the_refusal_names_the_file_that_has_come_into_a_folder(cli):
    write_table(100)
    os.renames("d.csv", "parts/a.csv")
    run = directory(train(*TABLE, "data.path=parts"))
    shutil.copy("parts/a.csv", "parts/b.csv")
    assert "parts has changed since training (b.csv is new)" in cli("evaluate", run).err


def test_an_export_of_release_1_is_scored_with_a_warning(cli, project):
    shutil.copytree(FIXTURES / "format-1", project, dirs_exist_ok=True)
    assert verdict(cli("evaluate", "export.safetensors")) == (0, True)
    assert cli("evaluate", "export.safetensors", "rows.csv").err == ""
    (paused,) = project.glob("runs/*")
    assert cli("evaluate", paused).err == f"{paused} has not finished, so these are its best weights so far.\n"


def test_a_predictors_weights_can_be_replaced():
    early, late = (train(*SMALL, f"train.epochs={epochs}") for epochs in (1, 3))
    predictor, rows = runner.load(late["dir"]), np.ones((1, 8, 8))
    before = predictor.predict(rows)
    predictor.load_weights(weights(early, "best"))
    assert predictor.predict(rows) == runner.load(early["dir"]).predict(rows) != before


def test_a_wrong_device_is_named_by_its_flag(cli):
    refused = cli("evaluate", directory(train(*SMALL)), "--device", "gpu")
    assert (refused.status, "--device: there is no device 'gpu'" in refused.err) == (2, True)


@pytest.mark.cuda
@pytest.mark.parametrize("command", [["evaluate"], ["predict", "rows.npy", "--out", "out.csv"]], ids=lambda it: it[0])
def test_the_device_flag_chooses_where_the_model_runs(cli, command):
    run, seen = directory(train(*SMALL, "run.device=cpu")), set()
    np.save("rows.npy", np.ones((3, 8, 8)))

    def note_device(module, inputs):
        if (
            isinstance(module, torch.nn.Linear) and len(inputs[0]) > 8
        ):  # Building the model tries a few rows on the CPU.
            seen.add(inputs[0].device.type)

    with torch.nn.modules.module.register_module_forward_pre_hook(note_device):
        for flags, expected in ([], "cuda"), (["--device", "cpu"], "cpu"), (["--device", "cuda:0"], "cuda"):
            seen.clear()
            assert (cli(command[0], run, *command[1:], *flags).status, seen) == (0, {expected})


def test_any_step_of_a_run_can_be_scored_and_an_export_has_no_steps(cli):
    job = ["model.width=8", "train.ema=0.9", "train.monitor=null"]
    run, short = train(*job, "train.max_steps=20"), train(*job, "train.max_steps=7")
    os.remove(f"{run['dir']}/weights/best.safetensors")  # A run that diverged early has none.
    scored = cli("evaluate", run["dir"], "--step", 7, "--json")
    assert (scored.out, "7 steps" in scored.err) == (cli("evaluate", short["dir"], "--json").out, True)
    assert cli("export", short["dir"], "--out", "m.safetensors").status == 0
    for source, step in (run["dir"], 21), (run["dir"], -1), ("m.safetensors", 1):
        refused = cli("evaluate", source, "--step", step)
        assert (refused.status, "step" in refused.err) == (2, True)


def test_a_run_that_starts_from_an_export_is_warned_of_appended_rows(cli):
    write_table(1000)
    cli("export", train(*TABLE)["dir"], "--out", "model")
    assert "may have moved" not in cli(*TABLE, "init.source=model").err
    write_table(1010)
    assert "d.csv has changed, so rows that model trained on" in cli(*TABLE, "init.source=model", "seed=1").err


@pytest.mark.parametrize(
    ("split", "has_moved"),
    [
        (["data.split.seed=1"], True),
        (["data.split.val=0.3"], True),
        (["data.split.folds=3", "data.split.fold=1"], False),
        ([], False),
    ],
)
def test_a_source_with_other_test_rows_is_warned_of_in_all_that_descends_from_it(cli, split, has_moved):
    source = train(*SMALL)["dir"]
    cli("export", source, "--out", "model")
    child = train(*SMALL, *split, f"init.source={source}")["dir"]
    cli("export", child, "--out", "child")
    grandchild = train(*SMALL, *split, f"init.source={child}")["dir"]
    for model in child, "child", grandchild, train(*SMALL, *split, "init.source=model")["dir"]:
        assert verdict(cli("evaluate", model)) == (0, has_moved)


def test_predict_and_export_take_a_step_too_and_a_checkpoints_directory_leads_there(cli):
    job = [*SMALL, "train.monitor=null"]
    run, short = directory(train(*job, "run.checkpoint.keep_every=7")), train(*job, "train.max_steps=7")["dir"]
    np.save("new.npy", np.random.default_rng(0).random((3, 8, 8)))
    refused = cli("export", run / "checkpoints/step-000000007", "--out", "model")
    assert (refused.status, f"name {run} and add --step 7." in refused.err) == (2, True)
    assert cli("export", run, "--step", 7, "--out", "model").status == 0
    for number, source in enumerate([[short], ["model"], [run, "--step", 7], [run]]):
        assert cli("predict", *source, "new.npy", "--out", f"{number}.csv").status == 0
    expected, exported, at_step, best = (Path(f"{number}.csv").read_text() for number in range(4))
    assert expected == exported == at_step != best


def test_a_run_that_diverged_before_it_saved_is_sent_to_an_earlier_step(cli):
    assert cli(*SMALL, "optimizer=sgd", "optimizer.lr=1e30").status == 1
    [run] = Path("outputs").iterdir()
    refused = cli("evaluate", run)
    assert (refused.status, "before it had saved. Name an earlier one: --step N" in refused.err) == (2, True)
    assert cli("evaluate", run, "--step", 0).status == 0


@pytest.mark.parametrize("changed", ["d.csv", "test.csv"])
def test_a_test_file_of_its_own_is_refused_for_a_true_reason(cli, changed):
    write_table(30)
    Path("d.csv").rename("test.csv")
    write_table(100)
    run = directory(train(*TABLE, "data.test_path=test.csv"))
    Path(changed).write_text(Path(changed).read_text() + "0.5,a\n")
    refused = cli("evaluate", run)
    assert (verdict(refused), f"{changed} has changed since training" in refused.err) == ((2, False), True)


def test_another_loss_under_other_code_is_not_blamed_on_the_batch_size(cli):
    write_table(100)
    write_net()
    run = directory(train(*OWN_TABLE, *OWN_NET, "train.epochs=2"))
    write_net("Softplus")
    warnings = cli("evaluate", run).err
    assert [text in warnings for text in ("net.py has changed", "own test gave", "Unless")] == [True, True, False]


def test_a_file_that_is_the_training_data_under_any_name_is_said_to_be_so(cli):
    write_table(100)
    run = directory(train(*TABLE))
    cli("export", run, "--out", "model")
    shutil.copy("d.csv", "copy.csv")
    for source, file in (run, "d.csv"), (run, "copy.csv"), ("model", "./d.csv"):
        assert f"{file} is the data that {source} trained on" in cli("evaluate", source, file).err
    write_table(50)
    assert cli("evaluate", run, "d.csv").err == ""


def test_a_step_from_before_the_data_was_replaced_is_not_said_to_have_trained_on_the_new_data(cli):
    write_table(100)
    train(*TABLE, "run.pause_at=2", "run.checkpoint.keep=all")
    write_table(110)
    cli("export", directory(train(*TABLE, "run.resume=force")), "--step", "2", "--out", "model")
    assert "d.csv is the data that the run of model trained on after step 2" in cli("evaluate", "model", "d.csv").err
