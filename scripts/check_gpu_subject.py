"""The process that check_gpu.py kills: `check_gpu_subject.py [--kill-at STEP] OVERRIDES`, alone or under torchrun.

With --kill-at it trains the run in unbroken/, and then the same run in killed/ until it dies at that step. Without, it
resumes that run. Both happen in one process because starting one takes longer than the training.
"""

import argparse
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from graph_replays import counting_replays

import runner
from runner.distributed.world import World


def train(name: str, overrides: list[str], kill_at: int | None = None) -> None:
    """Leaves the number of graph replays in <name>.replays."""

    def record() -> None:
        if World.from_environment().is_rank_zero:
            Path(f"{name}.replays").write_text(str(replays.count))

    def kill(run: Any) -> None:
        if run.step == kill_at:
            record()
            run.checkpointer.wait()  # So the step to resume from is known. All ranks meet here, and then all die.
            os.kill(os.getpid(), signal.SIGKILL)

    # The other runs have no callback, like most users' runs.
    callbacks = [SimpleNamespace(on_after_step=kill)] if kill_at else []
    with counting_replays() as replays:
        runner.run([*overrides, f"run.root={'unbroken' if name == 'unbroken' else 'killed'}"], callbacks=callbacks)
    record()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--gloo", action="store_true", help="for ranks that share a GPU, which NCCL refuses")
    parser.add_argument("overrides", nargs="+")
    flags = parser.parse_intermixed_args()
    if flags.gloo:
        torch.distributed.init_process_group("gloo")
    if flags.kill_at:
        train("unbroken", flags.overrides)
    train("killed" if flags.kill_at else "resumed", flags.overrides, flags.kill_at)


if __name__ == "__main__":
    main()
