"""Building a run without training it, to look at it or to check it."""

from runner.config import Job
from runner.data.devices import choose_device
from runner.distributed.world import World
from runner.experiment.attempt import build_parts, prepared
from runner.experiment.launch import directory_of
from runner.experiment.parts import Parts
from runner.experiment.summary import data_lines, model_lines, schedule_lines
from runner.experiment.warm_start import load_inherited_weights, read_parent
from runner.rundir.json_files import read_json


def dry_run(job: Job) -> Parts:
    """Build the job's parts on the CPU, and raise what a start of it would. Nothing is written."""
    config, directory, cpu = job.config, directory_of(job), choose_device("cpu")
    choose_device(config.run.device)
    begun = config.run.resume != "restart" and directory.has_checkpoint()
    stored = read_json(directory.model) if begun else None
    with prepared(config, cpu):
        parent = None if stored else read_parent(job)
        parts = build_parts(config, cpu, World(), stored, parent)
        if parent and "model" in parent.state:
            load_inherited_weights(parent.state["model"], parts.module, config.init.strict)
    return parts


def inspect(job: Job) -> str:
    parts, directory = dry_run(job), directory_of(job)
    result = directory.read_result()
    state = f"{result['status']} at step {result.get('step')}" if result else "not started"
    notes = [*parts.data.notes, *(f"Warning: {warning}" for warning in parts.data.warnings)]
    blocks = [
        [*data_lines(parts), *notes],
        model_lines(parts),
        schedule_lines(parts),
        [f"Directory: {directory} ({state})"],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks)
