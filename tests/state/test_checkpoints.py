import errno
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from runner.errors import RunError
from runner.state import checkpoints, manifest
from runner.state.checkpoints import Checkpoints
from runner.state.tensor_file import serialize
from tests.disk import contents, intercept


def state(value):
    return {"value": value, "weights": torch.full((2,), float(value))}


def store_with(directory, *steps, keep=2):
    store = Checkpoints(directory, keep)
    for step in steps:
        store.save(step, state(step))
    return store


def loaded(store, **options):
    step, found = store.load(**options)
    assert found["weights"].tolist() == [found["value"]] * 2
    return step, found["value"]


def rewrite_manifest(path, **changes):
    fields = json.loads((path / "manifest.json").read_text()) | changes
    del fields["crc32"]
    (path / "manifest.json").write_bytes(manifest.prepend_checksum(json.dumps(fields)[1:].encode()))


def test_there_is_nothing_to_load_before_the_first_commit(tmp_path):
    assert Checkpoints(tmp_path / "new").load() is None
    (tmp_path / ".saving-1-abc").mkdir()
    assert Checkpoints(tmp_path).load() is None


def test_the_newest_are_kept_in_numeric_order(tmp_path):
    store = store_with(tmp_path, 0, 9, 999_999_999, 1_000_000_000)
    assert set(os.listdir(tmp_path)) == {"step-999999999", "step-1000000000"}
    assert loaded(store) == (10**9, 10**9)


def test_saving_a_step_again_replaces_it(tmp_path):
    store = store_with(tmp_path, 1, 2)
    path = store.save(2, state(7))
    assert loaded(store) == (2, 7)
    assert len(os.listdir(path)) == 3
    assert sorted(os.listdir(tmp_path)) == ["step-000000001", "step-000000002"]


def test_saving_behind_the_newest_checkpoint_is_refused(tmp_path):
    with pytest.raises(RunError, match="already holds step 5"):
        store_with(tmp_path, 5, 4)


def test_a_save_syncs_its_files_then_renames_then_syncs_and_only_then_prunes(tmp_path, monkeypatch):
    store, seen = store_with(tmp_path, 1, 2), []
    intercept(monkeypatch, lambda name, _: seen.append(name))
    store.save(3, state(3))
    order = " ".join(name for name in seen if name != "write")
    assert order == "mkdir fsync fsync fsync fsync rename fsync rename fsync unlink unlink unlink rmdir"


@pytest.mark.parametrize("keep", [1, 2])
@pytest.mark.parametrize("step", [2, 3], ids=["same step", "next step"])
def test_a_kill_at_any_instant_of_a_save_leaves_the_old_or_the_new_state(tmp_path, monkeypatch, keep, step):
    store, snapshots = store_with(tmp_path / "live", 1, 2, keep=keep), []
    with monkeypatch.context() as patch:
        intercept(patch, lambda *_: snapshots.append(contents(store.directory)))
        store.save(step, state(7))
    results = []
    for index, snapshot in enumerate(snapshots):
        killed = Checkpoints(tmp_path / str(index), keep)
        killed.directory.mkdir()
        for path, data in sorted(snapshot.items()):
            copy = killed.directory / path.relative_to(store.directory)
            copy.mkdir() if data is False else copy.write_bytes(data)
        for saved_step, path in killed.committed().items():
            assert len(manifest.verify(path, saved_step)) == 2
        results.append(loaded(killed))
        assert all(path.name.startswith("step-") and len(os.listdir(path)) == 3 for path in killed.directory.iterdir())
    assert [result for result, _ in itertools.groupby(results)] == [(2, 2), (step, 7)]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("step", [2, 3], ids=["same step", "next step"])
def test_a_failure_of_each_operation_in_turn_leaves_an_intact_checkpoint(
    tmp_path, monkeypatch, caplog, step, persistent
):
    store_with(tmp_path / "start", 2, keep=1)
    failed = set()
    for fail_at in itertools.count():
        store, seen = Checkpoints(shutil.copytree(tmp_path / "start", tmp_path / str(fail_at)), keep=1), []

        def fail(name, _, seen=seen, fail_at=fail_at):
            seen.append(name)
            if len(seen) == fail_at + 1 or (persistent and len(seen) > fail_at):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        caplog.clear()
        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                store.save(step, state(7))
                allowed, report = [(step, 7)], caplog.text
            except RunError as error:
                allowed, report = [(2, 2), (step, 7)], str(error)
        assert loaded(store) in allowed
        if len(seen) <= fail_at:
            break
        failed.add(seen[fail_at])
        assert "No space left" in report
        store.save(4, state(4))
        assert os.listdir(store.directory) == ["step-000000004"]
    assert failed >= {"mkdir", "write", "fsync", "rename", "unlink", "rmdir"}


def test_a_read_only_directory_is_a_clear_error(tmp_path, monkeypatch):
    store = store_with(tmp_path, 1)

    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    intercept(monkeypatch, refuse)
    with pytest.raises(RunError, match=r"step 2 .*Read-only file system.*writable"):
        store.save(2, state(2))
    assert loaded(store) == (1, 1)


def test_any_one_changed_byte_is_damage(tmp_path):
    path = store_with(tmp_path, 1).committed()[1]
    for file in path.iterdir():
        original = file.read_bytes()
        with open(file, "r+b", buffering=0) as stream:
            for position, byte in enumerate(original):
                # Among these are version 1 to 2, a hex digit's case, and one kind of white space for another.
                for changed in {byte ^ 1, byte ^ 3, byte ^ 0x20, ord("\t"), ord("\n")} - {byte}:
                    os.pwrite(stream.fileno(), bytes([changed]), position)
                    with pytest.raises(manifest.DamagedCheckpoint):
                        manifest.verify(path, 1)
                os.pwrite(stream.fileno(), bytes([byte]), position)
    assert len(manifest.verify(path, 1)) == 2


CORRUPTIONS = {
    "missing": Path.unlink,
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b"\n"),
    "changed": lambda file: file.write_bytes(file.read_bytes()[:-1] + b"x"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["manifest.json", "state.json", "tensors-00000.safetensors"])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_used(tmp_path, caplog, name, corruption):
    store = store_with(tmp_path, 1, 2)
    CORRUPTIONS[corruption](store.committed()[2] / name)
    before = contents(tmp_path)
    assert loaded(store, repair=False) == (1, 1)
    assert contents(tmp_path) == before
    assert loaded(store) == (1, 1)
    assert f"is damaged: {name}" in caplog.text
    assert list(store.committed()) == [1]
    store.save(2, state(2))
    assert loaded(store) == (2, 2)
    assert len(list(tmp_path.glob("damaged-000000002-*"))) == 1


def test_a_checkpoint_under_the_name_of_another_step_is_damage(tmp_path):
    store = store_with(tmp_path, 1)
    shutil.copytree(store.committed()[1], tmp_path / "step-000000005")
    assert loaded(store) == (1, 1)


def test_with_none_intact_every_load_fails_and_nothing_changes(tmp_path):
    store = store_with(tmp_path, 1, 2)
    (tmp_path / ".saving-3-abc").mkdir()
    for path in store.committed().values():
        (path / "state.json").unlink()
    before = contents(tmp_path)
    for _ in range(2):
        with pytest.raises(RunError, match=r"No checkpoint .* is intact"):
            store.load()
    assert contents(tmp_path) == before


def test_a_checkpoint_that_was_set_aside_rules_out_a_fresh_start(tmp_path):
    store = store_with(tmp_path, 1, 2)
    (store.committed()[2] / "state.json").unlink()
    store.load()
    shutil.rmtree(store.committed()[1])
    with pytest.raises(RunError, match="set aside earlier"):
        store.load()


def test_a_newer_format_is_not_damage(tmp_path):
    store = store_with(tmp_path, 1, 2)
    rewrite_manifest(store.committed()[2], format=99, files="laid out in a new way")
    before = contents(tmp_path)
    with pytest.raises(RunError, match=r"format 99.*Upgrade"):
        store.load()
    assert contents(tmp_path) == before


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
def test_a_read_error_is_not_damage(tmp_path, monkeypatch, code):
    store = store_with(tmp_path, 1, 2)
    before = contents(tmp_path)

    def fail(path, mode):
        raise OSError(code, os.strerror(code), str(path))

    monkeypatch.setattr(manifest, "open", fail, raising=False)
    with pytest.raises(RunError, match=rf"Cannot read .*state\.json: {os.strerror(code)}"):
        store.load()
    assert contents(tmp_path) == before


def test_a_reader_follows_a_writer_that_prunes_what_it_is_reading(tmp_path, monkeypatch):
    store = store_with(tmp_path, 1, keep=1)

    def verify_late(path, step):
        if step == 1:
            store.save(2, state(2))
        return manifest.verify(path, step)

    monkeypatch.setattr(checkpoints, "verify", verify_late)
    assert loaded(Checkpoints(tmp_path), repair=False) == (2, 2)


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path):
    store = store_with(tmp_path, 1)
    _, found = store.load()
    file = store.committed()[1] / "tensors-00000.safetensors"
    with open(file, "r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert found["weights"].tolist() == [1, 1]


def write_checkpoint(directory, tree, *shards):
    """A checkpoint with valid checksums around any content."""
    path = directory / "step-000000001"
    path.mkdir()
    entries = [manifest.write_file(path / "state.json", "state", [json.dumps(tree).encode()])]
    entries += [manifest.write_file(path / f"part{index}", "tensors", shard) for index, shard in enumerate(shards)]
    manifest.write_manifest(path, 1, entries)
    return path


def test_tensors_may_lie_in_several_shards(tmp_path):
    tree = [{"type": "tensor", "name": name} for name in "ab"]
    write_checkpoint(tmp_path, tree, serialize({"a": torch.tensor(1)}), serialize({"b": torch.tensor(2)}))
    assert Checkpoints(tmp_path).load() == (1, [1, 2])


@pytest.mark.parametrize("trick", ["type", "object array", "dtype", "pickle"])
def test_a_crafted_checkpoint_runs_no_code(tmp_path, trick):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    tree = {
        "type": {"type": "os.mkdir", "items": [str(marker)]},
        "object array": {"type": "array", "name": "a", "dtype": "|O", "shape": [1]},
        "dtype": {"type": "tensor", "name": "a", "dtype": "torch.load", "shape": [1]},
    }.get(trick)
    shard = [pickle.dumps(Payload())] if trick == "pickle" else serialize({"a": torch.ones(8, dtype=torch.uint8)})
    write_checkpoint(tmp_path, tree, shard)
    with pytest.raises(RunError, match="cannot be decoded"):
        Checkpoints(tmp_path).load()
    assert not marker.exists()


def test_a_manifest_cannot_name_a_file_outside_its_checkpoint(tmp_path):
    path = write_checkpoint(tmp_path, 1)
    (entry,) = manifest.verify(path, 1)
    (path / entry.name).rename(tmp_path / entry.name)
    rewrite_manifest(path, files=[entry._replace(name=f"../{entry.name}")._asdict()])
    with pytest.raises(RunError, match="outside"):
        Checkpoints(tmp_path).load()
