"""Run runner's Slurm cases on a real Slurm of one node, which this script starts and removes again.

    python scripts/slurm_test.py [CASE ...]

It needs Linux, root, and Debian's packages slurmctld, slurmd, slurm-client, munge and iproute2. The cluster gets a
network and a host name of its own, so it touches no other.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from elastic_test import ENV, REPO, attempts, check_same, read
from slurm_cluster import CPUS, TIMEOUT_SECONDS, cancel_all, output, running_cluster, until

SMALL = "model.width=16 train.epochs=2 run.device=cpu"
RUNNER = f"python -m runner {SMALL}"
SBATCH = "sbatch --parsable --nodes=1 --gpus-per-node=0 --cpus-per-task=2"
SCRIPT = f"{REPO}/scripts/slurm.sbatch {SMALL}"
SUBJECT = """
import os, time, torch

def crawl(run):
    if os.path.exists(f"{run.dir}/../../crawl"):
        open(f"{run.dir}/crawling", "w").close()
        time.sleep(2)

class Rows:
    def __len__(self):
        return 4000

    def __getitem__(self, index):
        return torch.tensor([index % 2, 1.0]), index % 2
"""
CRAWL = "'callbacks=[{_target_:subject.crawl}]'"
"""The run's steps are slow for as long as the file `crawl` exists."""

CASES: dict[str, Callable[[], None]] = {}


def case(function: Callable[[], None]) -> None:
    CASES[function.__name__] = function


def shell(command: str, status: int = 0) -> str:
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ended = subprocess.run(["bash", "-c", command], text=True, timeout=TIMEOUT_SECONDS, **options)
    assert ended.returncode == status, f"{command} gave status {ended.returncode}:\n{ended.stdout}"
    return str(ended.stdout).strip()


def field(job: str, name: str) -> str:
    return re.findall(rf"\b{name}=(\S+)", output("scontrol", "show", "job", job))[0]


def wait_for_end(job: str) -> None:
    until(lambda: field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"), f"the end of job {job}")


def start_again(job: str) -> None:
    """Slurm holds a requeued job back for two minutes."""
    until(lambda: (field(job, "JobState"), field(job, "Restarts")) == ("PENDING", "1"), f"the requeue of job {job}")
    Path("crawl").unlink(missing_ok=True)
    shell(f"scontrol update JobId={job} StartTime=now")


def crawling(count: int = 1) -> None:
    until(lambda: len(list(Path().glob("outputs/*/crawling"))) == count, "training to start")


def world_sizes(root: str = "outputs") -> list[list[int]]:
    """For each finished run, that of each attempt."""
    runs = [path.parent for path in Path(root).glob("*/result.json") if '"finished"' in path.read_text()]
    return [[at["world_size"] for at in json.loads((run / "provenance.json").read_text())["attempts"]] for run in runs]


def check_against_torchrun(overrides: str = "") -> None:
    shell(f"torchrun --standalone --nproc-per-node=2 -m runner {SMALL} {overrides} run.root=unbroken")
    check_same(Path("outputs"), Path("unbroken"))


@case
def ranks() -> None:
    """`srun -n 2` gives the bits of torchrun, and prints one result"""
    assert shell(f"srun -n 2 {RUNNER}").count("Finished at step") == 1
    assert (world_sizes(), len(os.listdir("outputs"))) == ([[2]], 1)
    check_against_torchrun()


@case
def steps() -> None:
    """Two steps of one job run at once, each on two ranks, with one MASTER_PORT"""
    both = f"for seed in 0 1; do srun -n 2 --exact {RUNNER} seed=$seed & done; wait"
    shell(f"MASTER_PORT=29500 sbatch --wait -n 4 --wrap '{both}'")
    assert world_sizes() == [[2], [2]]


@case
def disks() -> None:
    """Tasks that share no directory meet at MASTER_PORT, and resume from task 0's disk"""
    own_disk = '[ $SLURM_PROCID = 0 ] || mount -t tmpfs none "$PWD"; cd "$PWD"'
    for _ in ("pause", "resume"):
        shell(f"MASTER_PORT=29500 srun -n 2 unshare --mount bash -c '{own_disk}; {RUNNER} run.pause_at=50'")
    assert world_sizes() == [[2, 2]]
    check_against_torchrun()


@case
def apart() -> None:
    """Tasks with different seeds, or in a sweep, train runs of their own"""
    assert "goes on alone" not in shell(f"srun -n 3 bash -c '{RUNNER} seed=$SLURM_PROCID'")
    shell(f"srun -n 2 {RUNNER} -m seed=0,1,2 run.root=swept")
    assert world_sizes() == world_sizes("swept") == [[1]] * 3


@case
def shells() -> None:
    """A plain command in sbatch or salloc with two tasks waits for nobody"""
    shell(f"sbatch --wait -n 2 -o batch.log --wrap '{RUNNER} seed=0'")
    said = shell(f"salloc -n 2 {RUNNER} seed=1") + shell(f"salloc -n 2 <<< '{RUNNER} seed=2'")
    assert world_sizes() == [[1]] * 3
    assert "goes on alone" not in said + Path("batch.log").read_text()


@case
def absent() -> None:
    """Tasks go on alone if another never runs runner, or does so much later"""
    late = f"case $SLURM_PROCID in 0) {RUNNER};; 1) sleep 15; {RUNNER} seed=1;; esac"
    assert shell(f"RUNNER_SRUN_WAIT=3 srun -n 3 bash -c '{late}'").count("goes on alone") == 2
    assert world_sizes() == [[1]] * 2


@case
def mistake() -> None:
    """A mistake is printed once with status 2, under srun and under the batch script"""
    for wrong in ("model.widht=3", "train.monitor=val/acuracy"):
        assert shell(f"srun -n 2 {RUNNER} {wrong}", status=2).count("Error: ") == 1
        shell(f"{SBATCH} --wait -o batch.log --open-mode=truncate {SCRIPT} {wrong}", status=2)
        assert Path("batch.log").read_text().count("Error") == 1


@case
def requeue() -> None:
    """The ranks of an srun save on a signal, meet again after a requeue, and end with the bits of an unbroken run"""
    Path("crawl").touch()
    job = shell(f'sbatch --parsable -n 2 --wrap "srun {RUNNER} {CRAWL} run.resume=restart; sleep 5"')
    crawling()
    shell(f"scancel --signal=USR1 {job}")
    until(lambda: read(Path("outputs"), "result.json").get("reason") == "signal", "the save")
    shell(f"scontrol requeue {job}")
    start_again(job)
    wait_for_end(job)
    assert [attempt["step"] > 0 for attempt in attempts(Path("outputs"))] == [False, True]
    check_against_torchrun(CRAWL)


@case
def array() -> None:
    """In an array, a cancelled task stays ended, and only the task that nears its limit is requeued"""
    Path("crawl").touch()
    seed = shlex.quote('seed="${oc.decode:${oc.env:SLURM_ARRAY_TASK_ID}}"')
    job = shell(f"RANKS_PER_NODE=1 {SBATCH} --array=0-2 {SCRIPT} {CRAWL} {seed}")
    crawling(3)
    assert field(f"{job}_2", "JobId") == job  # The last task has the array's own id.
    shell(f"scancel {job}_0; scontrol update JobId={job}_2 TimeLimit=3")  # The script's signal is due 180 s before.
    start_again(f"{job}_2")
    for task in range(3):
        wait_for_end(f"{job}_{task}")
    endings = [(field(f"{job}_{task}", "JobState"), field(f"{job}_{task}", "Restarts")) for task in range(3)]
    printed = Path(f"slurm-{job}_2.out").read_text()
    assert endings == [("CANCELLED", "0"), ("COMPLETED", "0"), ("COMPLETED", "1")], (endings, printed)
    assert sorted(world_sizes()) == [[1], [1, 1]]


@case
def preemption() -> None:
    """The batch script saves and goes on when it is preempted"""
    Path("crawl").touch()
    job = shell(f"{SBATCH} {SCRIPT} {CRAWL}")
    crawling()
    shell(f"sbatch --wait -p urgent -n {CPUS} --wrap true")
    assert read(Path("outputs"), "result.json")["reason"] == "signal"
    start_again(job)
    wait_for_end(job)
    check_against_torchrun(CRAWL)


@case
def submitit() -> None:
    """A submitit trial on two ranks with loader workers is saved and requeued on SIGUSR2"""
    Path("crawl").touch()
    trial = f"data=custom data.train._target_=subject.Rows run.workers=1 {CRAWL}"
    launcher = "-m hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=2"
    with subprocess.Popen(["bash", "-c", f"exec {RUNNER} {trial} {launcher} &> sweep.log"]) as sweep:
        try:
            crawling()
            job = output("squeue", "-h", "-o", "%i")
            shell(f"scancel --signal=USR2 {job}")
            start_again(job)
            assert sweep.wait(TIMEOUT_SECONDS) == 0, Path("sweep.log").read_text()
        finally:
            sweep.kill()
    assert world_sizes() == [[2, 2]]
    check_against_torchrun(trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--keep", action="store_true", help="leave the runs and the logs in their temporary folder")
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := set(flags.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    if not flags.confined:
        rename = 'hostname localhost && exec "$@" --confined'  # The machine's own name has no address in there.
        os.execvp("unshare", ["unshare", "--net", "--uts", "sh", "-c", rename, "-", sys.executable, *sys.argv])
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SALLOC_"))]:
        del os.environ[name], ENV[name]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    os.environ |= ENV | {"PATH": path, "RANKS_PER_NODE": "2"}
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch:
        folder = Path(tempfile.mkdtemp(prefix="slurm-") if flags.keep else scratch)
        with running_cluster(folder / "cluster"):
            print(f"{output('sinfo', '--version')} in {folder}", flush=True)
            for name in flags.cases or CASES:
                (folder / name).mkdir()
                os.chdir(folder / name)
                Path("subject.py").write_text(SUBJECT)
                began = time.monotonic()
                CASES[name]()
                cancel_all()
                print(f"{name}: {CASES[name].__doc__} ({time.monotonic() - began:.0f} s).", flush=True)


if __name__ == "__main__":
    main()
