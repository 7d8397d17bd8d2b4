import threading
from contextlib import closing

import numpy as np
import pytest
import torch

from runner.errors import RunError, UsageError
from runner.state.checkpoints import Checkpoints
from runner.state.saver import BackgroundSaver


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_snapshot_is_safe_from_the_next_update(tmp_path, device):
    store, release = Checkpoints(tmp_path), threading.Event()
    weight = torch.nn.Parameter(torch.zeros(2, 3, 2, 2, device=device).to(memory_format=torch.channels_last))
    state = {"weight": weight, "array": np.zeros(2), "history": [[0]], "waves": torch.zeros(1, dtype=torch.cdouble)}
    with closing(BackgroundSaver(store, check=lambda *_: release.wait(30))) as saver:
        saver.save(1, state)
        saver.poll()
        assert not store.committed()
        weight.detach().add_(1)
        state["array"] += 1
        state["waves"] += 1
        state["history"][0].append(1)
        release.set()
    _, saved = store.load()
    assert not any(saved[name].any() for name in ("weight", "array", "waves"))
    assert saved["history"] == [[0]]
    assert saved["weight"].stride() == weight.stride()


def test_buffers_are_reused_until_the_shape_changes(tmp_path):
    seen = []
    with closing(BackgroundSaver(Checkpoints(tmp_path), after=lambda _, snapshot: seen.append(snapshot["a"]))) as saver:
        with torch.inference_mode():
            saver.save(1, {"a": torch.zeros(2)})
        saver.save(2, {"a": torch.ones(2)})
        saver.save(3, {"a": torch.ones(3)})
    assert seen[0].data_ptr() == seen[1].data_ptr() != seen[2].data_ptr()
    assert Checkpoints(tmp_path).load()[1]["a"].tolist() == [1, 1, 1]


def test_read_only_tensors_are_saved_without_a_copy_unless_an_earlier_key_has_them_too(tmp_path):
    live, best, seen = torch.zeros(2), torch.ones(2, 3).t(), []
    state = {"model": live, "best": {"own": best, "tied": live}}
    with closing(BackgroundSaver(Checkpoints(tmp_path), after=lambda _, snapshot: seen.append(snapshot))) as saver:
        saver.save(1, state, read_only="best")
    assert seen[0]["best"]["own"].data_ptr() == best.data_ptr()
    assert seen[0]["best"]["tied"].data_ptr() == seen[0]["model"].data_ptr() != live.data_ptr()
    torch.testing.assert_close(Checkpoints(tmp_path).load()[1], state, check_stride=True)


def test_saves_go_one_at_a_time_with_the_hooks_around_the_commit(tmp_path):
    store, seen, threads = Checkpoints(tmp_path), [], threading.active_count()

    def note(step, snapshot):
        seen.append((step, snapshot, list(store.committed())))

    with closing(BackgroundSaver(store, check=note, after=note)) as saver:
        saver.save(1, "a")
        saver.save(2, "b")
    assert seen == [(1, "a", []), (1, "a", [1]), (2, "b", [1]), (2, "b", [1, 2])]
    assert threading.active_count() == threads


@pytest.mark.parametrize("call", ["save", "wait", "poll", "close"])
def test_a_refused_save_commits_nothing_and_its_error_is_raised_once(tmp_path, call):
    def refuse(step, snapshot):
        raise RunError("diverged")

    saver = BackgroundSaver(Checkpoints(tmp_path), check=refuse)
    saver.save(1, {})
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()
    with pytest.raises(RunError, match="diverged"):
        getattr(saver, call)(*((2, {}) if call == "save" else ()))
    saver.close()
    assert Checkpoints(tmp_path).load() is None


def test_what_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"state\['file'\]"):
        BackgroundSaver(Checkpoints(tmp_path)).save(1, {"file": object()})
