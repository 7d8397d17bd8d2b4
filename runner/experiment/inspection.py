"""Building a run without training it, to look at it or to check its config."""

from runner.config import Job
from runner.data.devices import choose_device
from runner.distributed.context import Distributed
from runner.experiment.attempt import isolated_torch, stored_schema
from runner.experiment.build import Components, build_components
from runner.experiment.launch import directory_of
from runner.experiment.summary import data_lines, model_lines, schedule_lines
from runner.experiment.warm_start import load_inherited_weights, read_warm_start
from runner.rundir.json_files import read_json


def dry_run(job: Job) -> Components:
    """Build the job on the CPU, and raise what a start of it would. Nothing is written."""
    config = job.with_run_options(compile=False, graph=False).config
    directory, cpu = directory_of(job), choose_device("cpu")
    choose_device(config.run.device)
    resumes = config.run.resume != "restart" and directory.has_checkpoint()
    stored = read_json(directory.model) if resumes else None
    with isolated_torch(config, cpu):
        warm_start = None if stored else read_warm_start(job)
        inherited_schema = warm_start.schema if warm_start else None
        components = build_components(config, cpu, Distributed(), stored_schema(config, stored), inherited_schema)
        if warm_start and "model" in warm_start.state:
            load_inherited_weights(warm_start.state["model"], components.model.module, config.init.strict)
    return components


def inspect(job: Job) -> str:
    components, directory = dry_run(job), directory_of(job)
    data, result = components.data, directory.read_result()
    status = f"{result['status']} at step {result.get('step')}" if result else "not started"
    blocks = [
        [*data_lines(data), *data.notes, *(f"Warning: {warning}" for warning in data.warnings)],
        model_lines(components.model),
        schedule_lines(components),
        [f"Directory: {directory} ({status})"],
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks)
