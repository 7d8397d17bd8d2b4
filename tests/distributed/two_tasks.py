"""What each of the two tasks in test_stopping.py does."""

import json
import os
import time
from pathlib import Path

import runner
from runner.cli.main import main
from tests.data import failing_rows
from tests.resuming import train

TINY = ["model.width=8", "model.depth=1", "train.batch_size=320", "train.eval_every=6", "run.device=cpu"]
"""An epoch has four steps."""
STOPS = {
    # name: (event, step, the ranks that call, the rank that is late there, the last step)
    "all": ("after_step", 3, [0, 1], 1, 3),
    "all before a step": ("before_step", 2, [0, 1], 0, 3),
    "all after an epoch": ("after_epoch", 4, [0, 1], 0, 4),
    "one, early": ("after_step", 3, [1], 0, 4),
    "one, late": ("after_step", 3, [1], 1, 4),
    "one after an epoch": ("after_epoch", 4, [0], 0, 5),
    "one in a validated step": ("after_step", 6, [0], 0, 6),
    "one after a validation": ("after_validation", 6, [1], 1, 6),
    "one at a pause": ("after_step", 2, [1], 1, 3),
}


def stopper(event, step, ranks, late, _):
    def hook(self, run):
        if run.step == step:
            time.sleep(0.05 * (run.rank == late))
            if run.rank in ranks:
                run.stop("enough")

    return type("Stop", (), {f"on_{event}": hook})()


if __name__ == "__main__":
    rank, outcomes = int(os.environ["SLURM_PROCID"]), {}
    runner.run([*TINY, "train.max_steps=2"])
    assert "RANK" not in os.environ
    assert main([*TINY, "train.max_steps=2", "seed=1"]) == 0  # The command leaves the tasks connected.
    for name, stop in STOPS.items():
        os.makedirs(name, exist_ok=True)
        os.chdir(name)
        outcomes[name] = train(*TINY, *["run.pause_at=2"] * ("pause" in name), callbacks=[stopper(*stop)])
        os.chdir("..")
    train(*failing_rows.CONFIG, "run.root=unbroken")
    if rank == 1:
        failing_rows.arm("SIGKILL", after=43)
    try:
        train(*failing_rows.CONFIG, "run.root=broken")
    except runner.RunError as error:
        outcomes["killed worker"] = str(error)
    train(*failing_rows.CONFIG, "run.root=broken")
    Path(f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
