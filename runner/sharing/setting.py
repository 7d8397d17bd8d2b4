"""What is outside a run's id and its fingerprints, and yet may decide a bit of its weights or its history."""

import json
import re
from typing import Any

from torch import nn

from runner.config import Job
from runner.data.schema import FittedData
from runner.hazards.checksums import dense_checksums
from runner.rundir.fingerprints import digest
from runner.rundir.provenance import versions
from runner.sharing.eligibility import family_of
from runner.task import Batch
from runner.train.runner import Runner

UNNAMED_CODE = "unnamed code"


def setting_of(
    job: Job,
    runner: Runner,
    data: FittedData,
    example: Batch,
    numerics: dict[str, Any],
    unnamed_code: dict[str, str] | None,
) -> dict[str, Any]:
    """It runs none of the user's code, which might move a generator of theirs."""
    run, attributes = job.config.run, runner.validation.best.attributes
    return {
        "code": family_of(job),  # A run may be resumed under edited code.
        # This notices much of a change to files that the user's dataset opens by itself, which have no fingerprint.
        "data": digest([json.dumps(data.schema.to_dict(), default=str), data.counts, dense_checksums(example)]),
        **numerics,
        "device": runner.device.type,
        "run.graph": run.graph is True,
        "run.log_every": run.log_every,
        "run.eval_batch_size": [loader.batch_size for loader in runner.validation.val_loaders.values()],
        "library versions": digest(versions()),
        **({UNNAMED_CODE: unnamed_code} if unnamed_code else {}),
        # A donor must have recorded these beside its best weights.
        **({"scheduled attributes": "recorded"} if attributes else {}),
    }


def initial_model(runner: Runner, sharded_checksums: list[str]) -> str:
    """The user's constructors may read files too, such as pretrained weights. Call this before any state is loaded."""
    modules = nn.ModuleList([runner.model, runner.validation.best.aux_modules])
    layers = re.sub(r"0x[0-9a-f]+", "", repr(modules))
    return digest([layers, sharded_checksums + dense_checksums([*modules.parameters(), *modules.buffers()])])
