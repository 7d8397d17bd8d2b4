"""Which processes become ranks, without Slurm: its variables are set by hand, and the tasks are threads."""

import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runner.cli import main
from runner.cluster import slurm
from runner.cluster.roll_call import Meeting, SlurmTask, roll_call
from runner.distributed.world import World, cores_per_rank

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PROCID": "0"}
TINY = ["model.width=8", "model.depth=1", "train.max_steps=2"]
LONG_WAIT = 120


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, project):
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "MASTER"))})
    monkeypatch.setattr(slurm, "_solo_steps", set())


def call(purposes, size=None, seconds=LONG_WAIT, step="7.0", folders=lambda _: [Path()]):
    """What each task makes of the roll call. The first two are on one node."""

    def answer(rank):
        task = SlurmTask(step, rank, size or len(purposes), rank % 2, rank // 2, 1)
        try:
            return roll_call(task, purposes[rank], folders(rank), seconds)
        except TimeoutError:
            return "absent"

    with ThreadPoolExecutor(len(purposes)) as pool:
        meetings = list(pool.map(answer, range(len(purposes))))
    if isinstance(meetings[0], Meeting):
        meetings[0].listener.close()
    return meetings


def test_tasks_with_one_purpose_learn_one_address_and_their_nodes_size_and_leave_no_file():
    meetings = call("aaa")
    assert len({meeting[:2] for meeting in meetings}) == 1
    assert [meeting.local_size for meeting in meetings] == [2, 2, 1]
    assert os.listdir() == []


@pytest.mark.parametrize("purposes", ["ab", "aab", "baa", "abca"])
def test_one_other_purpose_parts_all_tasks(purposes):
    assert call(purposes) == [None] * len(purposes)


def test_nobody_waits_for_ever_for_a_task_that_does_not_come():
    assert call("aa", size=3, seconds=0.2) == ["absent"] * 2
    with pytest.raises(TimeoutError):
        roll_call(SlurmTask("7.0", 1, 2, 1, 0, 1), "a", [Path()], 0.1)


def test_steps_on_one_node_meet_apart_although_they_are_given_one_port():
    with socket.create_server(("127.0.0.1", 0)) as taken, ThreadPoolExecutor(2) as pool:
        os.environ["MASTER_PORT"] = str(taken.getsockname()[1])
        steps = list(pool.map(lambda step: call(step * 2, step=step), "ab"))
    assert all(first.port == second.port != int(os.environ["MASTER_PORT"]) for first, second in steps)


def test_one_shared_folder_is_enough_and_a_killed_attempts_file_does_no_harm():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        Path(".roll-call-7.0").write_text(json.dumps({"host": "127.0.0.1", "port": closed.getsockname()[1]}))
        assert all(call("aa", folders=lambda rank: [Path("." if rank else "own"), Path("shared")])[0][:3])


def test_tasks_that_see_no_file_meet_at_master_port_if_their_folder_has_one_path(monkeypatch):
    monkeypatch.setattr("runner.cluster.roll_call._MASTER_PORT_SECONDS", 0.05)
    monkeypatch.setattr("runner.cluster.roll_call._posted", lambda *_: contextlib.nullcontext())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ["MASTER_PORT"] = str(port)
    assert [meeting.port for meeting in call("aaa")] == [port] * 3
    assert call("aa", seconds=0.3, folders=lambda rank: [Path(str(rank))]) == ["absent"] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"SLURM_STEP_ID": ""},  # The shell of sbatch or salloc.
        {"SLURM_STEP_ID": "4294967290"},  # salloc's interactive step.
        {"SLURM_STEP_NUM_TASKS": "1"},  # srun -n 1 in a larger job.
        {"RANK": "0"},  # srun torchrun.
    ],
)
def test_a_process_that_is_not_one_of_several_tasks_waits_for_nobody(change):
    os.environ |= STEP
    assert slurm.srun_task() == SlurmTask("7.0.0", 0, 2, 0, 0, 1)
    os.environ |= change
    assert slurm.srun_task() is None


def test_a_sweep_waits_for_nobody_and_a_lone_run_goes_on_after_one_wait(cli):
    os.environ |= STEP | {"RUNNER_SRUN_WAIT": "0.1"}
    ended = [cli("-m", *TINY), cli(*TINY, "seed=1"), cli(*TINY, "seed=1")]
    assert [(end.status, "goes on alone" in end.err) for end in ended] == [(0, False), (0, True), (0, False)]


@pytest.mark.parametrize(("gpus", "local_rank"), [("0,1,2,3", 3), ("5", 0), ("", 3)])
def test_a_task_takes_the_gpu_of_its_local_rank_or_the_one_that_it_is_bound_to(monkeypatch, gpus, local_rank):
    monkeypatch.setattr(slurm, "init_distributed", lambda *_: None)
    os.environ |= {"CUDA_VISIBLE_DEVICES": gpus, "SLURM_CPUS_PER_TASK": "6"}
    before = dict(os.environ)
    leave = slurm.become_rank(SlurmTask("7.0", 7, 8, 3, 1, 2), Meeting("first", 1234, 4, None))
    assert World.from_environment() == World(7, 8, local_rank, 4)
    assert cores_per_rank(6) == cores_per_rank(24) == 6
    leave()
    assert os.environ == before


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", "without MASTER_ADDR and MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR= MASTER_PORT=1", "without MASTER_ADDR."),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=http", "MASTER_PORT is 'http'"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "the highest port"),
        ("RANK= WORLD_SIZE=", "RANK is empty"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is '0'"),
        ("RANK=2 WORLD_SIZE=2", "count from 0"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=x", "LOCAL_RANK is 'x'"),
    ],
)
def test_wrong_rank_variables_get_a_clear_message(cli, variables, message):
    os.environ |= dict(pair.split("=") for pair in variables.split())
    ended = cli(*TINY)
    assert (ended.status, message in ended.err) == (2, True)


def test_under_the_batch_script_the_first_rank_to_meet_a_mistake_prints_it_and_leaves_its_status(cli):
    os.environ["RUNNER_STATUS_FILE"] = "status"
    ended = [cli("model.widht=3") for _ in range(2)]
    assert [(end.status, end.err.count("Error:")) for end in ended] == [(0, 1), (0, 0)]
    assert Path("status").read_text() == "2\n"


def test_a_command_that_the_run_starts_does_not_inherit_the_status_file(cli, monkeypatch):
    os.environ["RUNNER_STATUS_FILE"] = "status"
    monkeypatch.setattr(main, "_dispatch", lambda _: int("RUNNER_STATUS_FILE" in os.environ))
    assert cli().status == 0


def test_a_mistake_that_all_tasks_make_is_printed_by_task_0_alone(cli, monkeypatch):
    os.environ |= STEP | {"SLURM_PROCID": "1"}
    monkeypatch.setattr(slurm, "roll_call", lambda *_: Meeting("127.0.0.1", 1, 2, None))
    monkeypatch.setattr(main.time, "sleep", lambda _: None)
    ended = cli("model.widht=3")
    assert (ended.status, ended.err) == (2, "")
