"""Many runs in one torchrun job, since starting a rank takes far longer than a small run.

`run_cases` starts this file as the job. A case is a list of overrides; one that starts with `@` names a callback of
subjects.py and its arguments instead, which so stays out of the run's id. Composing a config takes longer
than its run, so the tests' process composes each once, and the ranks are handed the result.
"""

import functools
import json
import logging
import logging.handlers
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from runner.cli.composing import Composer
from runner.config import Job as Composed
from runner.experiment.launch import launch
from scripts.elastic_test import Job, torchrun
from tests.distributed import subjects

SUBJECTS = "tests.distributed.subjects"
# 44 rows in batches of 7, which neither 2 nor 3 divides, leave a last batch of 2. Unlike Adam, SGD shows a wrong scale.
TRAIN = ["optimizer=sgd", "train.batch_size=7", "run.device=cpu", "run.log_every=3", "run.eval_batch_size=4"]
ARRAYS = ["data=arrays", "data.path=train.npz", "data.val_path=val.npz", "data.test_path=val.npz", "train.epochs=3"]
BASE = [*TRAIN, *ARRAYS]
MLP = [*BASE, "model.width=8", "model.dropout=0"]


def write_data(folder):
    draw = np.random.default_rng(0)
    for name, rows in ("train", 44), ("val", 11):
        x = draw.normal(size=(rows, 5)).astype(np.float32)
        np.savez(folder / f"{name}.npz", x=x, y=x[:, :3].argmax(1))


@functools.cache
def composed(overrides):
    return Composer().job(list(overrides)).raw


def prepared(case):
    """The config and the callbacks' names."""
    raw = composed(tuple(item for item in case if not item.startswith(("@", "run.root=", "run.pause_at="))))
    given = dict(item.split("=", 1) for item in case if "=" in item)
    run = {"root": given.get("run.root", "outputs"), "pause_at": int(given.get("run.pause_at", 0)) or None}
    return raw | {"run": raw["run"] | run}, [item[1:].split() for item in case if item.startswith("@")]


def run_case(raw, named):
    callbacks = [
        getattr(subjects, name)(*(int(arg) if arg.isdigit() else arg for arg in rest)) for name, *rest in named
    ]
    logger, said = logging.getLogger("runner"), logging.handlers.BufferingHandler(10**6)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(said)
    outcome = {"result": None, "error": None}
    try:
        outcome["result"] = launch(Composed.parse(raw, [], {}), callbacks)
    except (Exception, KeyboardInterrupt) as error:
        outcome["error"] = f"{type(error).__name__}: {error}"
    logger.removeHandler(said)
    logger.setLevel(level)
    seen = {key: value for callback in callbacks for key, value in getattr(callback, "seen", {}).items()}
    return outcome | seen | {"said": "\n".join(record.getMessage() for record in said.buffer)}


def run_cases(ranks, cases, folder):
    """For each case's name, what each rank made of it. One rank runs in this process, which must be in `folder`."""
    cases = {name: prepared(case) for name, case in cases.items()}
    if ranks == 1:
        by_rank = [{name: run_case(*case) for name, case in cases.items()}]
    else:
        (folder / "cases.json").write_text(json.dumps(cases))
        with Job(torchrun(ranks, "-m", "tests.distributed.cases"), folder) as job:
            job.succeed()
        by_rank = [json.loads((folder / f"outcomes-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [SimpleNamespace(**outcomes[name]) for outcomes in by_rank] for name in cases}


if __name__ == "__main__":
    outcomes = {}
    for name, case in json.loads(Path("cases.json").read_text()).items():
        print(f"Rank {subjects.RANK}: {name}", file=sys.stderr)
        outcomes[name] = run_case(*case)
    Path(f"outcomes-{subjects.RANK}.json").write_text(json.dumps(outcomes))
