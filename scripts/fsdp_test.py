"""Kill random ranks of a sharded job, every second one in a save, and check that it ends as an unbroken one.

    python scripts/fsdp_test.py --kills 10 --seed 0

The job meets on 127.0.0.1, as those of elastic_test.py do.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from elastic_test import RUN, Job, attempts, check_same, children, read, torchrun

STRIDE = 30
"""The most steps between two kills, before the wait for a save."""
SHARDED = [*RUN, "run.parallel=fsdp", "model.width=512", "model.depth=3", "train.ema=0.9", "train.clip_norm=1"]


def drafts(root: Path) -> list[Path]:
    return list(root.glob("*/checkpoints/.saving-*"))


def kill_ranks(root: Path, run: list[str], kills: int, chance: random.Random) -> int:
    """Returns how many kills fell within a save, before its commit."""
    in_saves = 0
    with Job(torchrun(2, f"--max-restarts={kills}", *run, f"run.root={root}"), root.parent) as job:
        for kill in range(kills):
            goal = read(root, "result.json").get("step", 0) + chance.randint(1, STRIDE)
            job.until(lambda goal=goal: read(root, "result.json").get("step", 0) >= goal)  # type: ignore[misc]
            ranks, victim = children(job.process.pid), chance.randrange(2)
            if kill % 2:
                job.until(lambda: drafts(root))
            else:
                time.sleep(chance.uniform(0, 0.3))
            os.kill(ranks[victim], signal.SIGKILL)
            in_saves += (in_save := bool(drafts(root)))
            step = read(root, "result.json")["step"]
            print(f"kill {kill + 1}: rank {victim} after step {step}{', in a save' * in_save}", flush=True)
            job.until(lambda ranks=ranks: not set(ranks) & set(children(job.process.pid)))  # type: ignore[misc]
        job.succeed()
    assert len(attempts(root)) == kills + 1, attempts(root)
    return in_saves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    run = [*SHARDED, f"train.max_steps={(STRIDE + 15) * (options.kills + 1)}"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Job(torchrun(2, *run, "run.root=unbroken"), folder) as job:
            job.succeed()
        in_saves = kill_ranks(folder / "killed", run, options.kills, random.Random(options.seed))
        assert in_saves or options.kills < 2, "No kill fell within a save."
        check_same(folder / "killed", folder / "unbroken")
    print(f"{options.kills} kills, {in_saves} in a save: the same weights, history and result as the unbroken run")


if __name__ == "__main__":
    main()
