"""New processes for the attempts, and the temporary folder that takes all they write."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.config import Job
from runner.errors import Interrupted, explain_write_errors
from runner.signals import handling_stop_signals
from runner.verify.plan import Plan
from runner.verify.trace import Failure, Trace

_SHOWN_CHARACTERS = 2000


class Processes:
    """Attempts run one at a time, so they need no more memory than a run. Only their start-ups overlap."""

    def __init__(self, scratch: Path, env: Mapping[str, str]) -> None:
        self.scratch = scratch
        self.env = {**os.environ, **env, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(scratch)}
        self.fixed_hash_seed = self.env.get("PYTHONHASHSEED", "").isdigit()
        self._started: list[subprocess.Popen[bytes]] = []
        self._waiting: dict[int, int] = {}
        self._first_ended: float | None = None

    def prestart(self, hash_seeds: Iterable[int]) -> None:
        for seed in hash_seeds:
            index = self._waiting[seed] = len(self._started)
            command = [sys.executable, "-u", "-m", "runner.verify.worker", str(self.scratch / f"{index}.pickle")]
            env = self.env if self.fixed_hash_seed else self.env | {"PYTHONHASHSEED": str(seed)}
            with open(self.scratch / f"{index}.log", "wb") as log:
                # In a session of its own it gets no Ctrl-C, and can be killed together with its loader's workers.
                process = subprocess.Popen(
                    command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True
                )
                self._started.append(process)

    def record(self, job: Job, plan: Plan, hash_seed: int) -> Trace:
        """Run one attempt in a new process, in which `hash_seed` decides the order of sets."""
        if hash_seed not in self._waiting:
            self.prestart([hash_seed])
        index = self._waiting.pop(hash_seed)
        process, file = self._started[index], self.scratch / f"{index}.pickle"
        if self._first_ended:  # Code that is seeded with the time in whole seconds must get another seed.
            time.sleep(max(0, int(self._first_ended) + 1 - time.time()))
        file.write_bytes(pickle.dumps((job, plan)))
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        status = process.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # It has left without ending the processes that it started.
        self._first_ended = self._first_ended or time.time()
        if status == 0 and isinstance(trace := pickle.loads(file.read_bytes()), Trace):
            return trace
        output = file.with_suffix(".log").read_text(errors="replace")[-_SHOWN_CHARACTERS:]
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return Trace(plan, failure=Failure("machine", f"The training process {how}.\n{output}".rstrip()))

    def close(self) -> None:
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


@contextlib.contextmanager
def temporary_processes(env: Mapping[str, str]) -> Iterator[Processes]:
    """However the block ends, by a stop signal too, no process and no file is left."""
    with handling_stop_signals(_interrupt), explain_write_errors(tempfile.gettempdir()):
        # The name is short because the loader's workers make sockets in it, whose paths have a low limit.
        scratch = tempfile.TemporaryDirectory(prefix="verify")
        processes = Processes(Path(scratch.name), env)
        try:
            yield processes
        finally:
            with handling_stop_signals(signal.SIG_IGN):
                processes.close()
                scratch.cleanup()


def _interrupt(signum: int, _: Any) -> None:
    raise Interrupted(signum)
