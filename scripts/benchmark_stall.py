"""How long a checkpoint of 1 GiB stalls training, beside one copy of the state and beside torch.save."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import benchmark_workloads as workloads
import torch
from benchmark_figures import print_target, ratios, spread
from benchmark_loops import now

import runner


class StallProbe:
    """In a run that saves after each step, it takes the time from the end of one step to the start of the next."""

    def __init__(self, flags: argparse.Namespace, folder: Path) -> None:
        self.flags, self.folder = flags, folder
        self.stalls: list[float] = []
        self.copies: list[float] = []
        self.saves: list[float] = []
        self.spare: list[torch.Tensor] = []
        self.done, self.round_began = False, time.monotonic()

    def on_after_step(self, run: Any) -> None:
        if self.done:
            return
        run.checkpointer.wait()
        device = self.flags.device
        moments = (tensor for state in run.optimizers["main"].state.values() for tensor in state.values())
        state = [tensor.detach() for tensor in (*run.model.parameters(), *moments)]
        began = now(device)
        self.spare = self.spare or [torch.empty_like(tensor) for tensor in state]
        torch._foreach_copy_(self.spare, state)
        self.copies.append(now(device) - began)
        began = now(device)
        torch.save(state, path := self.folder / "plain.pt")
        self.saves.append(now(device) - began)
        path.unlink()  # Or the kernel would still be writing it during the stall.
        self.since = now(device)

    def on_before_step(self, run: Any) -> None:
        if run.step:
            self.stalls.append(now(self.flags.device) - self.since)
        seconds, self.round_began = time.monotonic() - self.round_began, time.monotonic()
        # After another round, the run would still have to commit that round's checkpoint and the one of its pause.
        out_of_time = run.step > 1 and time.monotonic() + 3 * seconds > self.flags.deadline
        if run.step > self.flags.rounds or out_of_time:
            self.done = True
            self._print()  # Now, in case a slow disk keeps the run from ending in time.
            run.pause()

    def _print(self) -> None:
        size = sum(tensor.nbytes for tensor in self.spare) / 2**20
        print(f"\nA checkpoint of {size:.0f} MiB on {self.flags.device}; rounds: {len(self.stalls) - 1}")
        for label, part in ("the first, into new buffers", slice(1)), ("later ones", slice(1, None)):
            stalls, saves = self.stalls[part], self.saves[part]
            print(f"  {label}: training stalls for {statistics.median(stalls) * 1000:.0f} ms")
            print(f"    over one copy of the state {spread(ratios(stalls, self.copies[part]))}")
            print(f"    over torch.save's {statistics.median(saves) * 1000:.0f} ms {spread(ratios(stalls, saves))}")
        judged = self.flags.device == "cuda" and not self.flags.tiny
        later = ratios(self.stalls[1:], self.saves[1:])
        print_target("a checkpoint's stall over torch.save's time", later, 0.05, at_most=True, judged=judged)


def time_stall(flags: argparse.Namespace, folder: Path) -> None:
    job = ["model=custom", f"model._target_={workloads.__name__}.Ballast", "run.graph=false"]
    job += [f"+model.mebibytes={16 if flags.tiny else 1024}", "run.checkpoint.every_steps=1", "run.checkpoint.keep=1"]
    runner.run([*job, f"run.device={flags.device}", f"run.root={folder}"], callbacks=[StallProbe(flags, folder)])
