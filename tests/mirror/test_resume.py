"""A run goes on from the store alone, and the store keeps no more than it must."""

import contextlib
import json
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import runner
from runner.mirror.head import checkpoint_steps, keys_of
from runner.mirror.snapshot import Snapshot
from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import read_attempts
from scripts.crash_test import crash_test, tensorboard_points
from scripts.make_fixture import FIXTURES
from tests.mirror.machines import head, on, only_run, train
from tests.runs import assert_same_run, wait_until


@pytest.mark.parametrize("kind", ["s3", "file"])
def test_a_run_goes_on_to_the_bit_on_machines_with_empty_disks(s3, project, kind):
    url = s3.url if kind == "s3" else f"file://{project}/shared disk #1 100%"
    for machine, step in ("a", 3), ("b", 8):
        assert train(machine, url, f"run.pause_at={step}", f"name={machine}")["step"] == step
        shutil.rmtree(machine)
    finished, unbroken = train("c", url), train("unbroken", None)
    assert_same_run(finished, unbroken)
    assert [attempt["step"] for attempt in read_attempts(finished["dir"])] == [0, 3, 8]
    assert tensorboard_points(Path(finished["dir"])) == tensorboard_points(Path(unbroken["dir"]))

    s3.requests.clear()
    fetched = train("d", url)
    assert_same_run(fetched, unbroken)
    assert len(read_attempts(fetched["dir"])) == 3
    assert {request.method for request in s3.requests} <= {"GET"}


def test_the_crash_test_finds_no_difference_when_each_kill_wipes_the_disk(s3, project, capsys):
    assert crash_test(kills=2, seed=0, scratch=project, mirror=s3.url)
    assert "2 kills in" in capsys.readouterr().out


def test_a_prefix_is_text(s3):
    url = f"{s3.url}/résumé #1 100%"
    train("a", url, "run.pause_at=3")
    assert read_attempts(train("b", url)["dir"])[-1]["step"] == 3
    assert all(key.startswith(f"{s3.prefix}/résumé #1 100%/") for key in s3.objects())


def test_the_store_keeps_the_checkpoints_that_the_run_keeps_and_no_other_object(s3):
    train("a", s3.url, "run.checkpoint.every_steps=1", "run.checkpoint.keep_every=5", "run.pause_at=7")
    s3.put(f"{s3.prefix}/{only_run(s3.url).folder}/files-0/1-abc-9-left-by-a-kill", b"x")
    train("b", s3.url, "run.checkpoint.every_steps=1")
    files = head(s3.url).files
    first, before_last, last = checkpoint_steps(files)
    assert (first, last) == (5, 12)
    assert 7 <= before_last <= 11
    assert {key.split("/", 2)[2] for key in s3.objects()} == keys_of(files) | {"head.json"}


def test_a_slow_link_skips_to_the_newest_commit_and_the_end_waits_for_it(s3):
    link = threading.Event()

    def hold_tensors(request):
        if "tensors" in request.key:
            link.wait(60)

    s3.fault = hold_tensors
    reaches_the_end = SimpleNamespace(on_end=lambda run: link.set())
    train("a", s3.url, "run.checkpoint.every_steps=1", callbacks=[reaches_the_end])
    assert len({request.key for request in s3.requests if "tensors-0" in request.key}) == 2
    assert checkpoint_steps(head(s3.url).files)[-1] == 12
    assert train("b", s3.url)["status"] == "finished"


def test_frozen_weights_go_up_once(s3):
    frozen = ["model.width=200", "init.freeze=['layers.hidden.*']", "run.checkpoint.frozen=once"]
    train("a", s3.url, *frozen, "run.checkpoint.every_steps=2", "run.pause_at=5")
    finished = train("b", s3.url, *frozen, "run.checkpoint.every_steps=2")
    sent = [request for request in s3.requests if request.method == "PUT" and "-frozen_" in request.key]
    assert len(sent) == len(list(Path(finished["dir"], "frozen").iterdir())) > 0
    assert_same_run(finished, train("unbroken", None, *frozen))


def test_a_log_is_sent_a_few_times_at_most_and_large_files_in_parts(s3, monkeypatch):
    monkeypatch.setattr("runner.mirror.upload.PART_BYTES", 2**20)

    class Chatty:
        def __call__(self, run):
            if run.step > 1:
                wait_until(lambda: checkpoint_steps(head(s3.url).files)[-1:] == [run.step - 1])
            with open(run.dir / "run.log", "a") as log:
                log.write(f"{run.step:09d}\n" * 10_000)

    run = train("a", s3.url, "train.max_steps=16", "run.checkpoint.every_steps=1", callbacks=[Chatty()])
    log = Path(run["dir"], "run.log").read_bytes()
    sent = [request.size for request in s3.requests if request.method == "PUT" and request.key.endswith("run.log")]
    assert len(log) < sum(sent) < 3.5 * len(log)  # Sending all of it each time would be 8.5 times.
    assert max(sent) <= 2**20
    assert Path(train("b", s3.url, "train.max_steps=16")["dir"], "run.log").read_bytes() == log


def test_files_that_a_callback_writes_travel_with_the_run_but_links_are_not_followed(s3, project):
    (project / "private").write_text("not the run's")

    def write(run):
        (run.dir / "samples").mkdir()
        (run.dir / "samples" / "a b#é%.txt").write_text("text")
        (run.dir / "samples" / "empty").touch()
        (run.dir / "link").symlink_to(project / "private")

    train("a", s3.url, callbacks=[SimpleNamespace(on_start=write)])
    fetched = Path(train("b", s3.url)["dir"])
    assert {path.name: path.read_text() for path in fetched.glob("samples/*")} == {"a b#é%.txt": "text", "empty": ""}
    assert not (fetched / "link").exists()


def test_a_fork_is_found_again_by_another_machine(s3, project):
    def trained(machine, label, *more):
        (project / "rows.csv").write_text("x,y\n" + "".join(f"{n},{label}{n % 2}\n" for n in range(40)))
        table = ["data=table", "data.path=rows.csv", "data.target=y", "train.max_steps=2"]
        return train(machine, s3.url, *table, *more)

    first, fork = trained("a", "old"), trained("b", "new", "run.resume=fork")
    assert fork["id"] != first["id"]
    assert [path.name for path in Path("b").iterdir()] == [Path(fork["dir"]).name]
    assert trained("c", "new")["id"] == fork["id"]
    assert trained("c", "old", "run.resume=fork")["id"] == first["id"]
    with pytest.raises(runner.UsageError, match=r"rows\.csv has changed"):
        trained("d", "third")
    assert trained("d", "third", "run.resume=force")["id"] == trained("d", "third")["id"] == first["id"]


def test_a_finished_run_keeps_an_edit_to_a_callbacks_file_and_repairs_its_own(project):
    Path("mine.py").write_text("def report(run):\n    (run.dir / 'report.md').write_text('made')")
    url, callback = f"file://{project}/store", "callbacks=[{_target_:mine.report,event:end}]"
    run = Path(train("a", url, callback)["dir"])
    metrics = (run / "metrics.jsonl").read_text()
    for name in "report.md", "metrics.jsonl":
        (run / name).write_text("edited")
    train("a", url, callback)
    assert [(run / name).read_text() for name in ("report.md", "metrics.jsonl")] == ["edited", metrics]
    (run / "report.md").unlink()
    train("a", url, callback)
    assert (run / "report.md").read_text() == "made"


def test_tags_given_to_a_finished_run_reach_the_mirror(s3):
    train("a", s3.url)
    before = head(s3.url).files
    train("b", s3.url, "tags=[paper]")
    assert {name for name, parts in head(s3.url).files.items() if before[name] != parts} == {
        "config.yaml",
        ".config.json",
    }
    train("a", s3.url)
    assert runner.list_runs("a")[0]["tags"] == ["paper"]


def test_a_run_that_diverged_is_not_tried_again_on_another_machine(s3, cli):
    for machine in "ab":
        ended = cli(*on(machine, s3.url, "optimizer=sgd", "optimizer.lr=1e30"))
        assert ended.status == 1
        assert "diverged" in ended.err
    assert "not tried again" in ended.err


def test_a_run_of_release_1_is_uploaded_and_goes_on_elsewhere(s3, project):
    shutil.copytree(FIXTURES / "format-1", project, dirs_exist_ok=True)
    shutil.copytree("runs", "alone")
    overrides = json.loads(Path("expected/facts.json").read_text())["overrides"]
    runner.run([*overrides, f"run.mirror={s3.url}", "run.pause_at=11"])
    elsewhere = runner.run([*overrides, f"run.mirror={s3.url}", "run.root=elsewhere"])
    assert_same_run(elsewhere, runner.run([*overrides, "run.root=alone"]))


def test_a_kept_checkpoint_that_is_deleted_from_the_disk_stays_in_the_store(s3):
    def make_room(run):
        if run.step == 7:
            wait_until(lambda: 6 in checkpoint_steps(head(s3.url).files))
            shutil.rmtree(run.dir / "checkpoints" / "step-000000003")

    train("a", s3.url, "run.checkpoint.every_steps=3", "run.checkpoint.keep=all", callbacks=[make_room])
    assert checkpoint_steps(head(s3.url).files) == [3, 6, 9, 12]


@pytest.mark.parametrize("name", ["samples.txt", "samples/text.txt"])
def test_a_snapshot_gives_a_file_that_has_grown_since_but_not_one_that_was_written_again(project, name):
    (path := project / name).parent.mkdir(exist_ok=True)
    path.write_text("one")
    with contextlib.closing(Snapshot(RunDirectory(project))) as snapshot:
        with path.open("a") as file:
            file.write(" two")
        assert snapshot.read(name, 0, 3) == b"one"
        path.write_text("two")
        os.utime(path, (0, 0))
        with pytest.raises(FileNotFoundError):
            snapshot.read(name, 0, 3)
