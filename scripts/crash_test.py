"""Kill real runs with SIGKILL at seeded random instants, and compare what they end with against unbroken runs.

docs/resuming.md describes the method. Exit status 1 means a difference, or a worker that outlived its run.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import pkgutil
import queue
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).resolve().parent))  # The tests import this file as scripts.crash_test.
from environment import child_environment
from minio_server import BUCKET, minio

_MLP = "model.width=16 model.dropout=0.2 train.batch_size=128 train.epochs=10"
_USERS = (
    "data=custom data.train._target_=scripts.crash_subject.Noisy callbacks=[{_target_:scripts.crash_subject.Drift}] "
    "model.width=16 train.batch_size=16 train.epochs=10"
)
_PATIENCE = "scheduler=plateau scheduler.lr.patience=1 train.patience=6 train.epochs=200 optimizer.lr=0.03"
CONFIGS = {
    "everything": f"{_USERS} {_PATIENCE} model.batch_norm=true train.accumulate=2 train.precision=fp16 train.ema=0.9",
    "dropout, BatchNorm": f"{_MLP} model.batch_norm=true scheduler=multistep scheduler.lr.milestones=[4,7]",
    "workers, callback": f"{_USERS} train.eval_every=13",
    "accumulation, bf16": f"{_MLP} train.accumulate=3 train.clip_norm=1 train.precision=bf16",
    "fp16": f"{_MLP} train.precision=fp16 optimizer=sgd",
    "CNN, crops, EMA": f"model=cnn {_MLP} model.width=4 data.augment.crop=1 train.ema=0.9 scheduler=cosine",
    "plateau, early stopping": f"{_MLP} {_PATIENCE}",
}

# The functions that make up each phase. Saves overlap the rest, so a kill can land in several. It is counted for the
# one that it was aimed at, or else for the first of them here.
PHASES = {
    "download": ["mirror.download:_File.install"],
    "upload": ["mirror.upload:Uploader._upload", "mirror.lease:Lease.release", "mirror.upload:Uploader.prune"],
    "pruning": ["state.checkpoints:Checkpoints._prune"],
    "save": ["state.checkpoints:Checkpoints._commit", "train.checkpointer:Checkpointer.after_commit"],
    "recovery": [
        "state.checkpoints:Checkpoints.load",
        "experiment.attempt:_restore",
        "experiment.attempt:_record_attempt",
        "loggers.logger:LoggerGroup.open",
        "experiment.attempt:_update_outputs",
    ],
    "final test": ["train.validation:Validation.test_best", "train.reporter:Reporter.finish"],
    "validation": ["train.validation:Validation.validate"],
    "step": ["train.step:TrainStep.__call__"],
    "between steps": ["train.runner:Runner.run"],
    "start-up": ["experiment.launch:_find_and_lock"],
}
AIMS = ["start-up", "step", "step", "validation", "save", "save", "pruning", "recovery", "final test"]
MIRROR_AIMS = ["upload", "upload", "upload", "download"]
KILLS_A_RUN = 6
BEGINNING = "the process"


def run_announcing(overrides: list[str]) -> int:
    """The command line, with a line on stdout whenever one of the phases' functions is entered or left."""
    from runner.cli.main import main

    def announce(name: str, then: Any = None) -> None:
        module, _, path = name.partition(":")
        owner_path, _, attribute = path.rpartition(".")
        owner = pkgutil.resolve_name(f"runner.{module}:{owner_path}")
        function = getattr(owner, attribute)

        @functools.wraps(function)
        def announced(*arguments: Any, **options: Any) -> Any:
            os.write(1, f"+{name}\n".encode())
            value = function(*arguments, **options)
            os.write(1, f"-{name}\n".encode())
            if then:
                then()
            return value

        setattr(owner, attribute, announced)

    # The others import torch, which a run does only once it has claimed its directory.
    *others, claim = itertools.chain(*PHASES.values())
    early = [name for name in others if name.startswith("mirror.")]
    announce(claim, then=lambda: [announce(name) for name in others if name not in early])
    for name in early:
        announce(name)
    return main(overrides)


class Aim(NamedTuple):
    function: str
    call: int
    delay: float


class Attempt:
    """One process, run to its end or killed `aim.delay` seconds into a call of a function."""

    def __init__(self, folder: Path, overrides: list[str], aim: Aim | None = None) -> None:
        self.seconds: dict[str, list[float]] = collections.defaultdict(list)
        self.within = {BEGINNING: time.perf_counter()}
        command = [sys.executable, __file__, "--child", *overrides, "run.log_every=3", "run.threads=1"]
        environment = child_environment()
        with open(folder / "stderr", "wb") as stderr:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
            )
        try:
            self._follow(aim)
        except BaseException:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
        if self.process.wait() not in (0, -signal.SIGKILL):
            sys.exit(f"A run ended with status {self.process.returncode}:\n{(folder / 'stderr').read_text()}")

    def _follow(self, aim: Aim | None) -> None:
        calls: collections.Counter[str] = collections.Counter()
        for line in itertools.chain([f"+{BEGINNING}"], self._lines()):
            sign, name = line[:1], line[1:]
            if sign == "+":
                calls[name] += 1
                self.within[name] = time.perf_counter()
                if aim and (name, calls[name]) == aim[:2]:
                    time.sleep(aim.delay)
                    self.process.kill()  # This process alone: its workers must find out for themselves.
                if name == PHASES["between steps"][0]:
                    self.seconds[BEGINNING].append(time.perf_counter() - self.within[BEGINNING])
            elif sign == "-":
                self.seconds[name].append(time.perf_counter() - self.within.pop(name))

    def _lines(self) -> Iterator[str]:
        """Workers inherit stdout, so it ends only when the last of them has died."""
        lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        stdout = self.process.stdout
        threading.Thread(target=lambda: [*map(lines.put, stdout), lines.put(b"")], daemon=True).start()
        while True:
            dead = self.process.poll() is not None
            try:
                if not (line := lines.get(timeout=15)):
                    return stdout.close()
                yield line.decode().strip()
            except queue.Empty:
                if dead:
                    sys.exit("A worker has outlived its run.")

    def landed(self, aimed: str, resumed: bool) -> str:
        phases = [phase for phase, names in PHASES.items() if self.within.keys() & names]
        if "recovery" in phases:
            return "recovery" if resumed else "start-up"
        return aimed if aimed in phases else next(iter(phases), "start-up")


def choose_aim(phase: str, unbroken: Attempt, rng: random.Random) -> Aim:
    function = rng.choice([*PHASES[phase], *[BEGINNING] * (phase == "start-up")])
    seconds = unbroken.seconds[function] or [0.0] * 30  # An unbroken run downloads nothing.
    call = rng.randint(1, max(1, len(seconds) // 3))  # Early enough to leave something for the next kill.
    return Aim(function, call, rng.uniform(0, statistics.median(seconds)))


def how_to_run(rng: random.Random) -> list[str]:
    return [f"run.workers={rng.choice([0, 1, 2, 3])}", f"run.checkpoint.every_steps={rng.choice([1, 4, 7])}"]


def tensorboard_points(run: Path) -> list[tuple[str, int, bytes]]:
    """Every summary in the files, so that a doubled one shows even where a server would hide it."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted((run / "tensorboard").iterdir())
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    clocked = ("time/", "config", "_hparams_")  # The config's text shows the first attempt's `run` section.
    return [
        (value.tag, event.step, b"" if value.tag.startswith(clocked) else value.SerializeToString())
        for event in events
        for value in event.summary.value
    ]


def outcome(run: Path) -> dict[str, Any]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "last weights": (run / "weights" / "last.safetensors").read_bytes(),
        "best weights": (run / "weights" / "best.safetensors").read_bytes(),
        "metrics.jsonl": [{key: None if key[:5] == "time/" else line[key] for key in line} for line in lines],
        "result.json": json.loads((run / "result.json").read_text()),
        "TensorBoard": tensorboard_points(run),
    }


def finished(folder: Path) -> Path | None:
    results = folder.glob("outputs/*/result.json")
    return next((file.parent for file in results if json.loads(file.read_text())["status"] == "finished"), None)


def crash_test(kills: int, seed: int, scratch: Path, mirror: str | None = None) -> bool:
    """With `mirror`, the URL of an empty bucket, the disk is wiped at every kill."""
    rng, phases = random.Random(seed), AIMS + MIRROR_AIMS * bool(mirror)
    aims = itertools.chain.from_iterable(rng.sample(phases, len(phases)) for _ in itertools.count())
    resumes = 0
    landings: collections.Counter[str] = collections.Counter()
    differing = 0

    def mirrored(folder: Path) -> list[str]:
        """A start waits out a lease this short."""
        return [f"run.mirror={mirror}/{folder.name}", "run.lease=0.5"] if mirror else []

    @functools.cache
    def unbroken(name: str) -> tuple[Attempt, dict[str, Any]]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        overrides = [*CONFIGS[name].split(), "run.workers=0", "run.checkpoint.every_steps=7"]
        attempt, expected = Attempt(folder, overrides), outcome(finished(folder))
        if mirror:  # The outcome is that without a mirror, and the times are those with one.
            shutil.rmtree(folder / "outputs")
            attempt = Attempt(folder, [*overrides, *mirrored(folder)])
        return attempt, expected

    for runs, name in enumerate(itertools.cycle(CONFIGS), start=1):
        (reference, expected), overrides = unbroken(name), CONFIGS[name].split()
        folder, landed = Path(tempfile.mkdtemp(dir=scratch)), []
        overrides += mirrored(folder)
        # Enough runs that every config is used; and nothing but the end can follow the final test.
        share = min(KILLS_A_RUN, max(3, kills // len(CONFIGS)), kills - landings.total())
        late = ["recovery", "download", "final test"]
        for phase in sorted(itertools.islice(aims, share), key=lambda phase: phase in late and 1 + late.index(phase)):
            resumed = any(folder.glob("outputs/*/checkpoints/step-*"))
            attempt = Attempt(folder, [*overrides, *how_to_run(rng)], choose_aim(phase, reference, rng))
            if attempt.process.returncode == 0 if mirror else finished(folder):
                break  # The kill came too late, and does not count.
            if mirror:
                resumes += (resumed := "Fetching step" in (folder / "stderr").read_text())
                shutil.rmtree(folder / "outputs", ignore_errors=True)
            landed.append(attempt.landed(phase, resumed))
        else:
            Attempt(folder, [*overrides, *how_to_run(rng)])
        if mirror:  # What is compared is what the store has.
            shutil.rmtree(folder / "outputs")
            Attempt(folder, overrides)
        found = outcome(finished(folder))
        differences = [key for key in expected if found[key] != expected[key]]
        differing += bool(differences)
        landings.update(landed)
        verdict = f"DIFFERS in {', '.join(differences)} ({folder})" if differences else "same"
        ending = "{reason} at step {step}".format(**found["result.json"])
        print(f"{name}, {ending}: {verdict}, after kills in: {', '.join(landed)}", flush=True)
        if landings.total() >= kills:
            print(", ".join(f"{phase}: {landings[phase]}" for phase in reversed(PHASES) if landings[phase]))
            if mirror:
                print(f"{resumes} of the killed attempts had found a checkpoint in the store.")
            print(f"{landings.total()} kills in {runs} runs, {differing} with a difference. No worker outlived a kill.")
            break
    return not differing


def main() -> int:
    if sys.argv[1:2] == ["--child"]:
        return run_announcing(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="an existing folder in which to leave the runs")
    parser.add_argument("--mirror", action="store_true", help="keep the runs in MinIO, and wipe the disk at each kill")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as servers:
        if options.mirror:
            servers.enter_context(minio(Path(scratch, "store")))
        folder = (options.keep or Path(scratch)).resolve()
        return 0 if crash_test(options.kills, options.seed, folder, BUCKET if options.mirror else None) else 1


if __name__ == "__main__":
    sys.exit(main())
