"""One attempt in a process of its own: `python -m runner.verify.worker FILE`. processes.py is the other end."""

import importlib
import json
import os
import pickle
import shutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from runner.config import Job
from runner.errors import Diverged, RunError, UsageError
from runner.experiment.launch import launch
from runner.rundir.directory import RunDirectory
from runner.verify.plan import Plan
from runner.verify.probe import Probe
from runner.verify.trace import Failure, Trace


def record(job: Job, plan: Plan) -> Trace:
    """Train the job, or resume it, until it pauses or its plan ends."""
    trace = Trace(plan)
    assert job.code, "all attempts run the code as verify first read it"
    probe = Probe(trace, job.code)
    try:
        result = launch(job, [probe])
    except (UsageError, Diverged) as error:
        trace.failure = Failure("config", str(error))
    except RunError as error:
        trace.failure = Failure("machine", str(error))
    except Exception:
        trace.failure = Failure("code", traceback.format_exc().rstrip())
    else:
        lines = map(json.loads, RunDirectory(result["dir"]).metrics.read_text(encoding="utf-8").splitlines())
        trace.metrics = {line["step"]: _untimed(line) for line in lines}
        if trace.ending is None:
            probe.record_pause()
        else:
            summary = {key: result[key] for key in ("step", "reason", "best_step")}
            trace.ending = summary | _untimed(result["metrics"]) | trace.ending
    return trace


def _untimed(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith("time/")}


def main(file: Path) -> None:
    # These slow imports run while earlier attempts train. The first optimizer would import torch's compiler.
    for module in ("runner.experiment.attempt", "torch._dynamo"):
        importlib.import_module(module)
    sys.dont_write_bytecode = True  # The user's folder gets no __pycache__.
    has_request = os.read(0, 1)
    watcher = threading.Thread(target=_leave_with_parent, args=[file.parent], daemon=True)
    watcher.start()
    if not has_request:
        watcher.join()
    file.write_bytes(pickle.dumps(record(*pickle.loads(file.read_bytes()))))
    os._exit(0)  # Tearing torch down takes a while, and a thread of the user's might never end.


def _leave_with_parent(scratch: Path) -> None:
    """Standard input ends only if the parent was killed before it could clean up."""
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
