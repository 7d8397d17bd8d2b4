"""`runner inspect`, and a sweep's check of its trials: building a run without training it."""

import tempfile
from dataclasses import replace

from runner import output_dir
from runner.config import Config, Job
from runner.data.devices import choose_device
from runner.distributed.context import Distributed
from runner.experiment.build import Components, build_components
from runner.experiment.isolation import isolated_torch
from runner.experiment.launch import directory_of, records_of
from runner.experiment.restoring import stored_schema
from runner.finetune.warm_start import load_inherited_weights, source_path
from runner.hazards.open_watch import OpenWatch
from runner.model.model import Model
from runner.replay.plan import needs_plan, plan_replay, preview_warm_start
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.json_files import read_json
from runner.rundir.trust import trusting_code
from runner.samplers.options import BucketOptions
from runner.text_tables import aligned_lines
from runner.user_code.import_hook import importing_from

_BARS = "▁▂▃▄▅▆▇█"
_POINTS = 40


def dry_run(job: Job) -> Components:
    """Build the job on the CPU, and raise what a start of it would. Nothing is written or replayed."""
    config, version = job.with_run_options(compile=False, graph=False).config, job.version()
    directory, cpu = records_of(job, directory_of(job, version)), choose_device("cpu")
    choose_device(config.run.device)
    resumes = config.run.resume != "restart" and directory.has_checkpoint()
    stored = read_json(directory.model) if resumes else None
    recorded = Fingerprints.read(directory) if resumes else None
    with (
        trusting_code(config.run.trust_code),
        tempfile.TemporaryDirectory() as scratch,
        output_dir.set_to(scratch),  # The user's constructors may write there.
        importing_from(version.code),
        isolated_torch(config, cpu, version.code),
    ):
        warm_start = None if stored else preview_warm_start(replace(job, code=version.code))
        inherited_schema = warm_start.schema if warm_start else None
        schemas = stored_schema(config, stored), inherited_schema
        # A sweep's trials will not read again what the user's modules read now, as they are imported.
        with OpenWatch.for_run(version, (recorded or version).task_and_data_files).watching():
            components = build_components(config, cpu, Distributed(), *schemas)
        if warm_start and "model" in warm_start.state:
            load_inherited_weights(warm_start.state["model"], components.model.module, config.init.strict)
    return components


def inspect(job: Job) -> str:
    job = job.with_code()
    components, directory = dry_run(job), directory_of(job)
    data, result = components.data, records_of(job, directory).read_result()
    status = f"{result['status']} at step {result.get('step')}" if result else "not started"
    blocks = [
        [*data.describe(), *data.notes, *(f"Warning: {warning}" for warning in data.warnings)],
        _model_lines(components.model),
        _schedule_lines(job.config, components),
        [f"Directory: {directory} ({status})"],
    ]
    if job.config.init.step is not None and needs_plan(job) and not directory.has_checkpoint():
        with trusting_code(job.config.run.trust_code):
            blocks[-1].append(f"Start: {plan_replay(RunDirectory(source_path(job)), job.config.init.step, job.code)}")
    return "\n\n".join("\n".join(lines) for lines in blocks)


def _model_lines(model: Model) -> list[str]:
    params = list(model.module.parameters())
    total = sum(param.numel() for param in params)
    frozen = sum(param.numel() for param in params if not param.requires_grad)
    return [f"Model: {total:,} parameters" + (f", {frozen:,} frozen" if frozen else ""), *_table(model.summary())]


def _schedule_lines(config: Config, components: Components) -> list[str]:
    steps, per_epoch = components.progress.steps, components.progress.steps_per_epoch
    rows = [["schedule", "target", "curve", "first", "highest", "last", ""]]
    for name, curve in components.scheduler.preview(steps, per_epoch, _POINTS).items():
        options, values = config.scheduler[name], list(curve.values())
        low, high = min(0, *values), max(values)
        bars = "".join(_BARS[round((value - low) / (high - low or 1) * (len(_BARS) - 1))] for value in values)
        target = options.target if isinstance(options.target, str) else options.target["_target_"]
        numbers = [f"{value:.4g}" for value in (values[0], high, values[-1])]
        kind = str(options.arguments.get("_target_", "")).rpartition(".")[2] or options.type
        rows.append([name, target, f"{kind} by {options.unit}", *numbers, bars])
    size = f"of {components.loader.batch_size} rows"
    if isinstance(config.sampler, BucketOptions) and config.sampler.max_tokens:
        size = f"of up to {config.sampler.max_tokens:,} tokens"
    elif config.sampler.kind == "custom":
        size = "from your sampler"
    return [f"Budget: {steps:,} steps {size}, {per_epoch:,} in an epoch", *_table(rows)]


def _table(rows: list[list[str]]) -> list[str]:
    return aligned_lines(rows, indent="  ") if len(rows) > 1 else []
