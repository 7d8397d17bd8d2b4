"""The speed table of the MLP, the CNN and the GPT, fitted into the time that it is given.

The contenders' speeds differ by a factor of up to 40, so each is timed for about as long, not for as many steps.
"""

import argparse
import dataclasses
import functools
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import benchmark_loops as loops
from benchmark_figures import TARGET, print_speeds, print_target, ratios
from benchmark_workloads import Workload, large
from graph_replays import counting_replays

Contender = Callable[[Workload, str], float]

MIN_STEPS = 24
"""A quarter of these is the warm-up, in which runner takes three eager steps and captures the fourth."""
MIN_SECONDS = 0.5
BATCHES = {"MLP": 200, "CNN": 100, "GPT": 200}
BY_HAND, ON_HOST = "hand-captured graph", "runner with data on the host"


def time_large(flags: argparse.Namespace, folder: Path) -> None:
    """Exits with an error if a contender failed, after the others have been timed."""
    lightning, failed = loops.lightning_if_installed(), []
    for index, (name, batches) in enumerate(BATCHES.items()):
        deadline = time.monotonic() + (flags.deadline - time.monotonic()) / (len(BATCHES) - index)
        work = large(name, folder, flags.tiny, batches)
        contenders = _contenders(name, flags.device) | lightning
        steps = flags.steps or (MIN_STEPS if flags.tiny else None)
        speeds = race(contenders, work, flags.device, flags.rounds, deadline, steps)
        failed += [f"{contender} on the {name}" for contender in contenders if contender not in speeds]
        rounds = len(next(iter(speeds.values()), []))
        print_speeds(f"{name} on {flags.device}, batches of {work.batch_size} rows; rounds: {rounds}", speeds)
        judged = flags.device == "cuda" and not flags.tiny
        _print_ratio(f"{name}: runner's speed over a hand-captured graph's", speeds, "runner", BY_HAND, 0.85, judged)
        if ON_HOST in contenders:
            _print_ratio(f"{name}: the speed with host data over device data", speeds, ON_HOST, "runner", 0.9, judged)
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}.")


def race(
    contenders: dict[str, Contender], work: Workload, device: str, rounds: int, deadline: float, steps: int | None
) -> dict[str, list[float]]:
    """The speeds of those contenders that did not fail, in at least one round and in as many as end by `deadline`.

    A first, short turn of each warms it up and is dropped. Unless `steps` is given, it also sizes the later turns.
    """
    speeds: dict[str, list[float]] = {name: [] for name in contenders}

    def take_turn(name: str, count: int) -> None:
        try:
            speeds[name].append(contenders[name](dataclasses.replace(work, steps=count), device))
        except Exception:
            print(f"{name} failed on the {work.name}:\n{traceback.format_exc()}")
            del speeds[name]

    for name in contenders:
        take_turn(name, MIN_STEPS)
    # Half of a turn is left for building the model, capturing and the last checkpoint.
    seconds = max((deadline - time.monotonic()) / (rounds * len(contenders)) / 2, MIN_SECONDS)
    fitting = {name: int(values.pop() * seconds) for name, values in speeds.items()}
    counts = {name: steps or min(max(count, MIN_STEPS), work.steps) for name, count in fitting.items()}
    print(f"\nSteps in a turn on the {work.name}: {', '.join(f'{name} {count}' for name, count in counts.items())}")
    for number in range(rounds):
        began = time.monotonic()
        for name in list(speeds)[:: -1 if number % 2 else 1]:
            take_turn(name, counts[name])
        if time.monotonic() + (time.monotonic() - began) > deadline:
            break
    return speeds


def _contenders(model: str, device: str) -> dict[str, Contender]:
    """runner comes first, because it sets cuBLAS up for determinism before that library's first use."""
    contenders: dict[str, Contender] = {"runner": functools.partial(_captured, placement="device")}
    if model == "GPT":
        contenders[ON_HOST] = functools.partial(_captured, placement="host")
    contenders["runner without a graph"] = lambda *job: loops.with_runner_after_warm_up(*job, "run.graph=false")
    if device == "cuda":
        contenders[BY_HAND] = loops.hand_captured
    return contenders | {"hand-tuned loop": loops.hand_tuned}


def _captured(work: Workload, device: str, placement: str) -> float:
    with counting_replays() as replays:
        speed = loops.with_runner_after_warm_up(work, device, "run.graph=true", f"run.placement={placement}")
    if device == "cuda" and replays.count < work.steps - work.warm_up:
        raise RuntimeError(f"Only {replays.count} of {work.steps} steps replayed a graph, so this is not its speed.")
    return speed


def _print_ratio(what: str, speeds: dict[str, list[float]], one: str, other: str, bound: float, judged: bool) -> None:
    if one in speeds and other in speeds:
        print_target(what, ratios(speeds[one], speeds[other]), bound, judged=judged)
    else:
        print(f"{TARGET}{what} was not measured")
