"""What a tracker costs the default job: its steps a second with each `logger`, over those with none.

MLflow's server runs on this machine, on loopback, and W&B is offline. The default job may end before its first
commit, so a longer one, which commits every two seconds, shows the cost while the tracker is being sent its steps.
"""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmark_figures import print_target, ratios, spread
from environment import child_environment

TRAIN = """
import sys, time, runner

class Clock:
    def on_start(self, run):
        self.began = time.perf_counter()

    def on_after_epoch(self, run):
        self.ended = time.perf_counter()

result = runner.run(sys.argv[1:], callbacks=[clock := Clock()])
print(result["step"] / (clock.ended - clock.began), time.perf_counter() - clock.ended)
"""
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@contextlib.contextmanager
def mlflow_server(folder: str, variables: dict[str, str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    variables = variables | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **silent) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            else:
                sys.exit("MLflow's server did not start. It needs `pip install mlflow`.")
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def train(overrides: list[str], variables: dict[str, str]) -> tuple[float, float]:
    """The loop's steps a second, and the seconds from its last step to the result."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TRAIN, "run.device=cpu", *overrides]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    if done.returncode or "may lack part of" in done.stderr:
        sys.exit(done.stderr)
    speed, seconds = map(float, done.stdout.split()[-2:])
    return speed, seconds


def measure(title: str, job: list[str], loggers: list[str], rounds: int, variables: dict[str, str]) -> None:
    figures: dict[str, list[tuple[float, float]]] = {name: [] for name in ["null", *loggers]}
    for round in range(rounds):
        for name in list(figures)[:: -1 if round % 2 else 1]:
            figures[name].append(train([*job, f"logger={name}"], variables))
    speeds = {name: [speed for speed, _ in pairs] for name, pairs in figures.items()}
    print(f"\n{title}")
    for name, pairs in figures.items():
        ending = spread([seconds for _, seconds in pairs])
        print(f"  logger={name:8} {spread(speeds[name], 0)} steps/s; {ending} s after the last step")
    for name in loggers:
        print_target(f"the speed with {name} over none", ratios(speeds[name], speeds["null"]), 0.97, judged=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=300, help="of the longer job; 0 leaves it out")
    parser.add_argument("--loggers", nargs="+", default=["mlflow", "wandb"], choices=["mlflow", "wandb"])
    flags = parser.parse_args()
    inherited = child_environment().items()
    variables = {name: value for name, value in inherited if not name.startswith(("MLFLOW_", "WANDB_"))} | OFFLINE
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        if "mlflow" in flags.loggers:
            variables["MLFLOW_TRACKING_URI"] = cleanup.enter_context(mlflow_server(folder, variables))
        measure("The default job", [], flags.loggers, flags.rounds, variables)
        if flags.epochs:
            job = [f"train.epochs={flags.epochs}", "run.checkpoint.every_seconds=2"]
            measure(" ".join(job), job, flags.loggers, flags.rounds, variables)


if __name__ == "__main__":
    main()
