"""Time runner against Lightning and against loops written by hand. Lightning comes with the `benchmark` extra.

Contenders take turns within each round. A figure is the median over the rounds of a ratio within one round.
"""

import argparse
import dataclasses
import functools
import importlib.util
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import benchmark_loops as loops
import benchmark_workloads as workloads
import torch
from environment import REPO, child_environment
from machine import describe_machine
from safetensors.torch import load_file

import runner

ENV = child_environment(REPO / "scripts")
RUNNER = [sys.executable, "-m", "runner"]

BARE_SCRIPT = """
import os, time, torch
from torch import nn
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
nn.functional.cross_entropy(model(torch.randn(32, 64)), torch.randint(10, (32,))).backward()
optimizer.step()
print(time.time(), flush=True)
os._exit(0)
"""
FIRST_STEP = "import os, time\ndef leave(run):\n    print(time.time(), flush=True)\n    os._exit(0)\n"


def interleaved(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's figures. A first round warms up and is dropped; the order is reversed in every other one."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            figures[name].append(contenders[name]())
    return {name: values[1:] for name, values in figures.items()}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def race(work: workloads.Workload, device: str, rounds: int, *overrides: str, **more: Callable[[], float]) -> None:
    others = {"hand-tuned loop": loops.hand_tuned, "DataLoader loop": loops.plain_loop}
    if device == "cuda":
        others["hand-captured graph"] = loops.hand_captured
    if importlib.util.find_spec("lightning"):
        others["Lightning"] = loops.with_lightning
    else:
        print("Lightning is left out: install the `benchmark` extra.")
    contenders = {"runner": lambda: loops.with_runner(work, device, *overrides)}
    contenders |= {name: functools.partial(loop, work, device) for name, loop in others.items()}
    speeds = interleaved(contenders | {name.replace("_", " "): loop for name, loop in more.items()}, rounds)
    print(f"\n{work.name} on {device}, {work.steps} steps of {work.batch_size} rows")
    print(f"  {'':30}{'steps/s':>9}  runner's speed over this one's")
    for name, values in speeds.items():
        ratios = [own / other for own, other in zip(speeds["runner"], values, strict=True)]
        print(f"  {name:30}{statistics.median(values):9.0f}  {'' if name == 'runner' else spread(ratios)}")


def cpu(flags: argparse.Namespace, folder: Path) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    race(workloads.digits(), "cpu", flags.rounds, "run.threads=1")
    torch.set_num_threads(threads)


def launch(flags: argparse.Namespace, folder: Path) -> None:
    def seconds(*command: str) -> float:
        with tempfile.TemporaryDirectory() as empty:
            Path(empty, "first_step.py").write_text(FIRST_STEP)
            began = time.time()
            done = subprocess.run(command, cwd=empty, env=ENV, capture_output=True, check=True)
            return float(done.stdout) - began

    times = interleaved(
        {
            "runner": lambda: seconds(*RUNNER, "run.device=cpu", "callbacks=[{_target_:first_step.leave}]"),
            "bare": lambda: seconds(sys.executable, "-c", BARE_SCRIPT),
        },
        flags.rounds,
    )
    more = [own - bare for own, bare in zip(times["runner"], times["bare"], strict=True)]
    print(f"\nSeconds from launch to the first step\n  runner {spread(times['runner'])}")
    print(f"  a bare torch script {spread(times['bare'])}\n  the difference {spread(more)}")


def checkpoint(flags: argparse.Namespace, folder: Path) -> None:
    """In a real run that saves after each step, the time from the end of one step to the start of the next."""
    device, stalls, copies, saves = flags.device, [], [], []

    class Probe:
        spare: list[torch.Tensor] | None = None

        def on_after_step(self, run: Any) -> None:
            run.checkpointer.wait()
            moments = (tensor for state in run.optimizers["main"].state.values() for tensor in state.values())
            state = [tensor.detach() for tensor in (*run.model.parameters(), *moments)]
            began = loops.now(device)
            self.spare = self.spare or [torch.empty_like(tensor) for tensor in state]
            torch._foreach_copy_(self.spare, state)
            copies.append(loops.now(device) - began)
            began = loops.now(device)
            torch.save(state, folder / "plain.pt")
            saves.append(loops.now(device) - began)
            os.sync()
            self.since = loops.now(device)

        def on_before_step(self, run: Any) -> None:
            if run.step:
                stalls.append(loops.now(device) - self.since)
            if run.step > flags.rounds:
                run.pause()

    job = ["model=custom", f"model._target_={workloads.__name__}.Ballast", "run.checkpoint.every_steps=1"]
    runner.run([*job, f"run.device={device}", f"run.root={folder}", "run.checkpoint.keep=1"], callbacks=[Probe()])
    print(f"\nA checkpoint of 1 GiB on {device}")
    for label, part in ("the first, into new buffers", slice(1)), ("later ones", slice(1, None)):
        rounds = list(zip(stalls, copies, saves, strict=False))[part]
        print(f"  {label}: training stalls for {statistics.median(stalls[part]) * 1000:.0f} ms")
        print(f"    over one copy of the state {spread([stall / copy for stall, copy, _ in rounds])}")
        print(f"    over torch.save {spread([stall / save for stall, _, save in rounds])}")


def large(flags: argparse.Namespace, folder: Path) -> None:
    for work in workloads.large(folder, flags.tiny):
        graphed = functools.partial(loops.with_runner, work, flags.device, "run.graph=true")
        more = {"runner_without_a_graph": functools.partial(loops.with_runner, work, flags.device)}
        if work.name == "GPT":
            more["runner_with_data_on_the_host"] = functools.partial(graphed, "run.placement=host")
        race(work, flags.device, flags.rounds, "run.graph=true", **more)


def resume(flags: argparse.Namespace, folder: Path) -> None:
    print(f"\nSIGKILL and resume on {flags.device}, with schedules on the lr and on dropout")
    dropout = "+scheduler.drop={target:model.*.p,type:linear,unit:epoch,initial_value:0.1,max_value:0.3}"
    for work in workloads.large(folder, flags.tiny):
        work = dataclasses.replace(work, steps=work.steps if flags.tiny else 600)
        job = [*RUNNER, *work.command(), "scheduler=cosine", dropout, "run.graph=true", f"run.device={flags.device}"]
        job += [f"run.checkpoint.every_steps={work.steps // 8}"]
        killed, unbroken = folder / f"{work.name}-killed", folder / f"{work.name}-unbroken"
        process = subprocess.Popen([*job, f"run.root={killed}"], env=ENV, stderr=subprocess.DEVNULL)
        while process.poll() is None and not list(killed.glob("*/checkpoints/step-*")):
            time.sleep(0.001)
        process.kill()
        if process.wait() != -signal.SIGKILL:
            sys.exit(f"{work.name} ended before it could be killed, with status {process.returncode}.")
        weights = []
        for root in killed, unbroken:
            subprocess.run([*job, f"run.root={root}"], env=ENV, capture_output=True, check=True)
            weights.append(load_file(next(root.glob("*/weights/last.safetensors"))))
        same = all(torch.equal(tensor, weights[1][key]) for key, tensor in weights[0].items())
        print(f"  {work.name}: {'bit-identical' if same else 'DIFFERENT'}")


def main() -> None:
    sections = {section.__name__: section for section in (cpu, launch, checkpoint, large, resume)}
    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections)[: None if gpu else 3])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    parser.add_argument("--tiny", action="store_true", help="cut `large` and `resume` down, to check this script")
    flags = parser.parse_args()
    logging.basicConfig(handlers=[logging.StreamHandler()])
    logging.getLogger("runner").setLevel(logging.WARNING)
    print(describe_machine())
    for name in flags.only:
        with tempfile.TemporaryDirectory() as folder:
            sections[name](flags, Path(folder))


if __name__ == "__main__":
    main()
