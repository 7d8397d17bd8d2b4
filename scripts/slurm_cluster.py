"""A throwaway Slurm cluster of one node, for scripts/slurm_test.py. All of its state is in one folder."""

import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 400
CPUS = 8
"""What the node claims to have, so that several jobs run at once on any machine."""

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
LaunchParameters=use_interactive_step
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def until(condition: Callable[[], Any], what: str) -> Any:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.2)
    return value


def output(*command: Any) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[None]:
    """Slurm's commands reach this cluster within the block. Call it as root, in a network namespace of its own."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Slurm must not listen on a real network."
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Slurm resolves addresses with AI_ADDRCONFIG, for which 127.0.0.1 alone counts as having no network.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    for name in ("state", "spool"):
        (folder / name).mkdir(parents=True)
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "slurm.conf").write_text(_CONFIG.format(host=socket.gethostname(), folder=folder, cpus=CPUS))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munged = ["munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items())]
    with contextlib.ExitStack() as cleanup:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = cleanup.enter_context(open(folder / f"{command[0]}.log", "wb"))
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).terminate)
            until((folder / "munge.socket").exists, "munged")
        until(lambda: output("sinfo", "-h", "-o", "%T", "-p", "normal") == "idle", f"the node; see {folder}")
        cleanup.callback(cancel_all)
        yield


def cancel_all() -> None:
    for job in output("squeue", "-h", "-o", "%i").split():
        output("scancel", job)
    until(lambda: not output("squeue", "-h"), "the jobs to end")
