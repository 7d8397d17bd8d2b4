"""scripts/slurm.sbatch, with stand-ins for Slurm's commands."""

import os
import signal
import sys
from pathlib import Path

import pytest

from scripts.elastic_test import REPO, Job, attempts, free_port, read

STAND_INS = {
    # One task for each node. Like the real one, it kills them if it is itself sent TERM.
    "srun": """
        while [[ $1 == -* ]]; do shift; done
        for _ in $(seq "$SLURM_JOB_NUM_NODES"); do "$@" & echo $! >> tasks; done
        trap 'kill -KILL $(cat tasks)' TERM
        for task in $(cat tasks); do wait "$task" || status=$?; done
        exit "${status:-0}"
    """,
    "scancel": """
        [[ $* == "--signal=TERM ${NAMED:-$SLURM_JOB_ID}" ]] && kill -TERM $(cat tasks)
    """,
    "scontrol": """
        case "$1 $2" in
            "show hostnames") printf '127.0.0.1\\nsecond\\n' ;;
            "show job") echo "PreemptEligibleTime=2030-01-01T00:00:00 PreemptTime=${PREEMPTED:-None}" ;;
            *) echo "$*" >> events ;;
        esac
    """,
    "torchrun": """
        trap 'sleep 0.3; echo saved >> events; exit "${AFTER_SIGNAL:-1}"' TERM
        printf '%s\\n' "$@" > arguments
        [[ $LEAVES ]] && echo "$LEAVES" > "$RUNNER_STATUS_FILE"
        [[ $AT_ONCE ]] && exit "$AT_ONCE"
        echo started >> events
        while :; do sleep 0.05; done
    """,
}


def submit(folder, *overrides, stand_ins=STAND_INS, **env):
    (folder / "bin").mkdir(exist_ok=True)
    for name, body in stand_ins.items():
        (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}")
        (folder / "bin" / name).chmod(0o755)
    for name in ("events", "tasks"):
        (folder / name).write_text("")
    slurm = {"SLURM_JOB_ID": "1234567", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "node[1-2]"}
    path = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    return Job(["bash", REPO / "scripts" / "slurm.sbatch", *overrides], folder, slurm | {"PATH": path} | env)


def events(folder):
    return Path(folder, "events").read_text().splitlines()


@pytest.mark.parametrize("status", [0, 1])
def test_a_job_that_ends_by_itself_keeps_its_status_and_is_not_requeued(tmp_path, status):
    with submit(tmp_path, "name=two words", "seed=1", AT_ONCE=str(status)) as job:
        assert job.wait() == status
    assert events(tmp_path) == []
    arguments = (tmp_path / "arguments").read_text().splitlines()
    assert arguments[-4:] == ["-m", "runner", "name=two words", "seed=1"]
    assert "--rdzv-endpoint=127.0.0.1:24567" in arguments


@pytest.mark.parametrize(("status", "requeued"), [(1, ["requeue 1234567"]), (0, [])])
def test_the_time_limit_requeues_after_the_save_unless_the_run_has_finished(tmp_path, status, requeued):
    with submit(tmp_path, AFTER_SIGNAL=str(status)) as job:
        job.until(lambda: events(tmp_path) and (tmp_path / "tasks").read_text())
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait() == status
    assert events(tmp_path) == ["started", "saved", *requeued]


def test_the_task_that_has_its_arrays_id_stops_and_requeues_only_itself(tmp_path):
    with submit(tmp_path, SLURM_ARRAY_JOB_ID="1234567", SLURM_ARRAY_TASK_ID="2", NAMED="1234567_2") as job:
        job.until(lambda: events(tmp_path) and (tmp_path / "tasks").read_text())
        job.process.send_signal(signal.SIGUSR1)
        job.wait()
    assert events(tmp_path) == ["started", "saved", "requeue 1234567_2"]


def test_the_time_limits_signal_does_not_kill_a_script_that_is_just_starting(tmp_path):
    early = '[[ $2 == hostnames ]] && kill -USR1 "$PPID"\n'
    stand_ins = STAND_INS | {"scontrol": early + STAND_INS["scontrol"], "scancel": ""}
    with submit(tmp_path, stand_ins=stand_ins, AT_ONCE="1") as job:
        assert job.wait() == 1
    assert events(tmp_path) == ["requeue 1234567"]


def test_a_mistake_gives_the_job_runners_own_status(tmp_path):
    with submit(tmp_path, AT_ONCE="0", LEAVES="2", PREEMPTED="2030") as job:
        assert job.wait() == 2
    assert (events(tmp_path), job.output, list(tmp_path.glob(".runner*"))) == ([], "", [])


@pytest.mark.parametrize("shell_too", [False, True])
@pytest.mark.parametrize(("preempted", "requeued"), [("2030-01-01T00:05:00", ["requeue 1234567"]), ("None", [])])
def test_preemption_requeues_after_the_save_and_cancelling_does_not(tmp_path, shell_too, preempted, requeued):
    with submit(tmp_path, PREEMPTED=preempted) as job:
        task = job.until(lambda: events(tmp_path) and (tmp_path / "tasks").read_text())
        if shell_too:
            job.process.terminate()
        os.kill(int(task), signal.SIGTERM)
        assert job.wait() == 1
    assert events(tmp_path) == ["started", "saved", *requeued]


def test_the_signal_reaches_real_ranks_on_two_nodes_and_they_save(tmp_path):
    real = STAND_INS | {"torchrun": f'exec "{sys.executable}" -m torch.distributed.run --local-addr=127.0.0.1 "$@"'}
    env = {"SLURM_JOB_NUM_NODES": "2", "RANKS_PER_NODE": "1", "RENDEZVOUS_PORT": str(free_port())}
    with submit(tmp_path, "train.epochs=100000", "run.device=cpu", stand_ins=real, **env) as job:
        job.until(lambda: any(path.stat().st_size for path in tmp_path.glob("outputs/*/metrics.jsonl")))
        job.process.send_signal(signal.SIGUSR1)
        job.wait()
    ending = read(tmp_path / "outputs", "result.json")
    assert (ending["status"], ending["reason"]) == ("paused", "signal"), job.output
    assert attempts(tmp_path / "outputs")[0]["world_size"] == 2
    assert events(tmp_path) == ["requeue 1234567"]
