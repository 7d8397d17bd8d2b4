"""Stores that fail, lie or refuse."""

import contextlib
import itertools
import json
import shutil
from pathlib import Path

import pytest

import runner
from runner.mirror.head import checkpoint_steps, keys_of
from runner.mirror.store import open_store
from runner.mirror.working_copy import WorkingCopy
from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import read_attempts
from runner.state.manifest import prepend_checksum
from tests.mirror.machines import head, log_of, on, only_run, train
from tests.mirror.s3 import ANSWER_LOST, DOWN, SECRET, refusal
from tests.runs import assert_same_run, wait_until


def key_of(s3, name):
    return f"{s3.prefix}/{only_run(s3.url).folder}/{head(s3.url).files[name][0].key}"


def damage(s3, name):
    content = s3.objects()[key := key_of(s3, name)]
    s3.put(key, content[:-1] + bytes([content[-1] ^ 1]))


def rewrite_head(s3, change):
    key = f"{s3.prefix}/{only_run(s3.url).head_key}"
    change(stored := json.loads(s3.objects()[key]))
    del stored["crc32"]
    s3.put(key, prepend_checksum(json.dumps(stored)[1:].encode()))


@pytest.mark.parametrize("fault", [DOWN, ANSWER_LOST, "dies"], ids=["refused", "answer lost", "machine dies"])
def test_a_failure_at_each_request_of_a_commit_loses_nothing(s3, monkeypatch, fault):
    """The run's own steps are not what is tested here, so each turn commits the same directory to the same head."""
    monkeypatch.setattr("runner.mirror.threads.THREADS", 1)
    train("a", s3.url, "run.pause_at=2")
    train("a", s3.url, "run.pause_at=4")
    start, ahead = s3.objects(), RunDirectory(train("a", None, "run.pause_at=8")["dir"])
    found = set()
    for failing in itertools.count():
        for key in s3.objects().keys() - start.keys():
            s3.delete(key)
        for key, content in start.items():
            s3.put(key, content)
        with contextlib.ExitStack() as cleanup:
            writer = WorkingCopy(open_store(s3.url), ahead, 600, 2, None, cleanup).open()
            count, at_death = itertools.count(), {}

            def fail(request, count=count, at_death=at_death, failing=failing):
                if next(count) == failing:
                    at_death |= s3.objects()
                    return None if fault == "dies" else fault

            s3.fault = fail
            writer.submit()
            writer.wait()
        s3.fault = None
        if not at_death:
            break
        objects = at_death if fault == "dies" else s3.objects()
        (stored,) = (json.loads(content) for key, content in objects.items() if key.endswith("head.json"))
        assert {part["key"] for parts in stored["files"].values() for part in parts} <= {
            key.split("/", 2)[2] for key in objects
        }
        found.add(checkpoint_steps(stored["files"])[-1])
    assert failing > 8
    assert found == ({4, 8} if fault == "dies" else {8})
    assert_same_run(train("b", s3.url), train("unbroken", None))


def test_training_goes_on_through_an_outage_and_the_store_catches_up(s3):
    def outage(run):
        if run.step == 2:
            s3.fault = lambda request: DOWN
        if run.step == 11:
            wait_until(lambda: "the upload is tried again" in (run.dir / "run.log").read_text())
            s3.fault = None

    first = train("a", s3.url, "run.checkpoint.every_steps=1", callbacks=[outage])
    assert log_of(first).count("the upload is tried again") == 1
    assert_same_run(train("b", s3.url), first)


def test_an_outage_at_the_end_is_an_error_and_a_rerun_uploads_the_rest(s3, monkeypatch):
    monkeypatch.setattr("runner.mirror.store.GIVE_UP_SECONDS", 0)

    def outage(run):
        s3.fault = lambda request: DOWN

    with pytest.raises(runner.RunError, match=r"SlowDown.*the mirror is behind"):
        train("a", s3.url, "run.lease=0.2", callbacks=[outage])
    s3.fault = None
    finished = train("a", s3.url)
    assert len(read_attempts(finished["dir"])) == 1
    assert_same_run(train("b", s3.url), finished)


@pytest.mark.parametrize("how", [damage, lambda s3, name: s3.delete(key_of(s3, name))], ids=["flipped", "missing"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_replaced(s3, cli, how):
    for step in 4, 8:
        train("a", s3.url, f"run.pause_at={step}")
    how(s3, "checkpoints/step-000000008/tensors-00000.safetensors")
    resumed = cli(*on("b", s3.url, "run.pause_at=8"))
    assert "does not match its checksum" in resumed.err
    assert "Using step 4 instead" in resumed.err
    finished = cli(*on("c", s3.url))
    assert "Warning" not in finished.err
    assert_same_run(*Path("c").iterdir(), train("unbroken", None))


def test_with_no_intact_checkpoint_the_run_is_neither_started_over_nor_changed(s3, cli):
    train("a", s3.url, "run.pause_at=4")
    damage(s3, "checkpoints/step-000000004/state.json")
    files = head(s3.url).files
    refused = cli(*on("b", s3.url))
    assert (refused.status, "No checkpoint" in refused.err) == (1, True)
    assert head(s3.url).files == files
    assert_same_run(train("a", s3.url), train("unbroken", None))


@pytest.mark.parametrize("name", ["weights/best.safetensors", "result.json", "model.json"])
def test_a_finished_runs_damaged_view_is_made_again_and_uploaded(s3, cli, name):
    first = train("a", s3.url)
    damage(s3, name)
    assert cli("evaluate", only_run(s3.url).url).out == cli("evaluate", first["dir"]).out
    assert f"{name} of {s3.url}" in cli(*on("b", s3.url)).err
    assert "Warning" not in cli(*on("c", s3.url)).err
    assert_same_run(*Path("c").iterdir(), first)


def test_an_object_that_has_been_deleted_goes_up_again_from_a_copy(s3):
    train("a", s3.url, "run.pause_at=4")
    s3.delete(key_of(s3, "model.json"))
    train("a", s3.url)
    assert key_of(s3, "model.json") in s3.objects()


def test_a_damaged_local_checkpoint_is_repaired_from_the_mirror(s3):
    first = train("a", s3.url, "run.pause_at=4")
    Path(first["dir"], "checkpoints/step-000000004/state.json").write_text("damaged")
    Path(first["dir"], "metrics.jsonl").unlink()
    assert_same_run(train("a", s3.url), train("unbroken", None))


@pytest.mark.parametrize(
    "name", ["../../escaped", "/tmp/escaped", "a/../../escaped", ".lock", ".mirror-source.json", "result.json/x"]
)
def test_no_name_in_the_store_leads_out_of_the_run(s3, cli, project, name):
    train("a", s3.url, "run.pause_at=4")
    url = only_run(s3.url).url
    rewrite_head(s3, lambda stored: stored["files"].update({name: stored["files"]["run.log"]}))
    for command in on("b", s3.url), ["evaluate", url]:
        refused = cli(*command)
        assert (refused.status, "which a run cannot have" in refused.err) == (1, True)
    assert list(project.rglob("escaped")) == []


def test_a_head_that_is_damaged_or_newer_is_left_alone(s3, cli):
    train("a", s3.url, "run.pause_at=4")
    key = f"{s3.prefix}/{only_run(s3.url).head_key}"
    rewrite_head(s3, lambda stored: stored.update(format=99))
    assert "newer release" in cli(*on("b", s3.url)).err
    s3.put(key, s3.objects()[key][:-9])
    before = s3.objects()
    assert "head.json is damaged" in cli(*on("a", s3.url)).err
    assert s3.objects() == before


def test_wrong_keys_and_a_missing_bucket_fail_before_the_first_step(s3, cli):
    missing = cli(*on("a", "s3://no-such-bucket/runs"))
    s3.fault = lambda request: refusal("403 Forbidden", "SignatureDoesNotMatch", f"dummy-key-id {SECRET}")
    wrong = cli(*on("a", s3.url))
    s3.fault = lambda request: None if request.method == "GET" else refusal("403 Forbidden", "AccessDenied")
    read_only = cli(*on("a", s3.url))
    for refused, cause in (missing, "NoSuchBucket"), (wrong, "SignatureDoesNotMatch"), (read_only, "AccessDenied"):
        assert (refused.status, cause in refused.err, "dummy" in refused.err) == (2, True, False)
    assert list(Path().glob("a/*")) == []


def test_no_credential_reaches_the_run_or_the_store(s3):
    def expire(run):
        if run.step == 2:
            s3.fault = lambda request: ("400 Bad Request", f"the key {SECRET} has expired")
        if run.step == 8:
            wait_until(lambda: "has expired" in (run.dir / "run.log").read_text())
            s3.fault = None

    run = train("a", s3.url, "run.checkpoint.every_steps=3", callbacks=[expire])
    contents = [*s3.objects().values(), *(path.read_bytes() for path in Path(run["dir"]).rglob("*") if path.is_file())]
    assert not any(b"dummy-" in content for content in contents)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.mirror='s3://id:hush/hush@bucket/runs'", "holds credentials"),
        ("run.mirror='az://container/runs?sig=hush'", "holds credentials"),
        ("init.source='s3://id:hush@bucket/run'", "holds credentials"),
        ("run.mirror='https://id:hush@127.0.0.1/bucket'", "AWS_ENDPOINT_URL"),
        ("run.mirror=/shared/runs", "file:///"),
        ("run.mirror=file://shared/runs", "absolute path"),
        ("run.mirror=file:///not/mounted/runs", "Is its disk mounted?"),
        ("run.mirror=s3://bucket/../other", "no empty part"),
        ("run.mirror=s3://", "needs a bucket"),
        ("run.root=s3://bucket/runs", "run.mirror"),
        ("data=table data.target=y data.path=s3://bucket/rows.csv", "Download it first"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause(s3, cli, project, override, message):
    refused = cli(*override.split())
    assert (refused.status, message in refused.err, "hush" in refused.err) == (2, True, False)
    assert (s3.requests, list(project.glob("[!.]*"))) == ([], [])


def test_a_live_run_that_is_deleted_stays_whole_in_the_mirror(s3):
    def delete(run):
        if run.step == 6:
            wait_until(lambda: head(s3.url).files)
            shutil.rmtree(run.dir)

    with pytest.raises(runner.RunError):
        train("a", s3.url, "run.checkpoint.every_steps=5", callbacks=[delete])
    assert keys_of(head(s3.url).files)
    assert_same_run(train("b", s3.url), train("unbroken", None))


def test_a_shared_disk_that_goes_away_for_a_while_is_an_outage(s3, project):
    url = f"file://{project}/shared"

    def unmount(run):
        if run.step == 1:
            Path("shared").rename("away")
        if run.step == 8:
            wait_until(lambda: "Is its disk mounted?" in (run.dir / "run.log").read_text())
            Path("away").rename("shared")

    first = train("a", url, "run.checkpoint.every_steps=3", callbacks=[unmount])
    assert_same_run(train("b", url), first)


def test_a_download_goes_on_where_an_outage_has_stopped_it(s3):
    first = train("a", s3.url)
    failures = [DOWN, DOWN]
    s3.fault = lambda request: failures.pop() if failures and request.key.endswith("state.json") else None
    s3.requests.clear()
    assert_same_run(train("b", s3.url), first)
    assert (failures, sum("tensors-0" in request.key for request in s3.requests)) == ([], 1)


def test_a_conflict_that_changed_nothing_is_no_takeover(s3):
    def collide(run):
        if run.step == 1:
            answers = [refusal("409 Conflict", "ConditionalRequestConflict")]
            s3.fault = lambda request: answers.pop() if answers and request.key.endswith("head.json") else None

    assert train("a", s3.url, callbacks=[collide])["status"] == "finished"
    assert checkpoint_steps(head(s3.url).files) == [12]


def test_a_run_whose_head_is_lost_is_not_started_over_in_silence(s3, cli):
    train("a", s3.url, "run.pause_at=4")
    s3.delete(f"{s3.prefix}/{only_run(s3.url).head_key}")
    assert "has lost its head.json" in cli(*on("b", s3.url, "run.pause_at=1")).err
