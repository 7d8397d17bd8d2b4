"""What an attempt does about habits of the user's code that would give one run two scores."""

from typing import Any

from torch.utils.data import ConcatDataset, Subset

from runner.config import Job
from runner.datasets.options import CustomOptions
from runner.distributed.context import Distributed
from runner.experiment.build import Components
from runner.hazards import stale_nodes
from runner.hazards.checksums import dense_checksums
from runner.hazards.data_caches import clear_if_files_have_changed, fingerprints_of_files
from runner.hazards.fetched_files import FETCHED_KEY, forget_if_updated
from runner.hazards.history import read_fetched_files
from runner.hazards.model_files import changed_model_files
from runner.hazards.open_watch import OpenWatch, inputs_among
from runner.hazards.stale_caches import DATA_HASHES_KEY, STALE_CACHES_KEY, data_hashes, find_stale_caches
from runner.hazards.unnamed_code import find_unnamed_code
from runner.loggers.logger import Logger, OnSync
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import digest
from runner.rundir.version_recorder import VersionRecorder
from runner.train.runner import Runner
from runner.train.undo import modules_in


def clear_function_caches(job: Job, recorder: VersionRecorder | None, distributed: Distributed) -> None:
    """Every rank calls this before the data is read."""
    if job.code and not job.code.is_empty:
        fingerprints = distributed.run_on_rank_zero(lambda: fingerprints_of_files(recorder.version) if recorder else {})
        clear_if_files_have_changed(fingerprints, job.code)


def build_open_watch(recorder: VersionRecorder) -> OpenWatch:
    fetched = read_fetched_files(recorder.directory) if recorder.directory.has_saved() else []
    return OpenWatch.for_run(recorder.version, recorder.fingerprints.task_and_data_files, fetched)


def watch_files_of_task(job: Job, directory: RunDirectory, open_watch: OpenWatch | None) -> list[Logger]:
    """If the task has fetched a file, a logger that checks at each commit whether the task goes on updating it.

    A dataset or a model hardly does that, so a change to their files is always the user's.
    """
    if not open_watch or not (paths := inputs_among(open_watch.fetched, {"task": job.raw.get("task")})):
        return []
    hashes = {path: value for path, value in open_watch.hashes().items() if path in paths}
    return [OnSync(lambda: forget_if_updated(directory, hashes))]


def compare_nodes_before_build(job: Job, recorder: VersionRecorder | None, distributed: Distributed) -> list[str]:
    """Every rank calls this. It refuses some differences between the nodes, and returns the others."""
    if distributed.world.is_one_node:
        return []
    version = recorder.version if recorder else job.version()
    return stale_nodes.compare_before_build(version, isinstance(job.config.data, CustomOptions), distributed)


def compare_nodes_after_build(job: Job, components: Components, runner: Runner) -> list[str]:
    """Every rank calls this, once the user's code has been imported and the data read."""
    if runner.distributed.world.is_one_node or not job.code:
        return []
    pace = stale_nodes.Pace(runner.progress.steps, runner.validation.every)
    return stale_nodes.compare_after_build(pace, job.code, components.data.files, runner.distributed)


def record_hazards(
    job: Job, components: Components, recorder: VersionRecorder, open_watch: OpenWatch | None
) -> dict[str, Any]:
    """What goes in this attempt's provenance, for hazards/history.py. It runs none of the user's code."""
    record: dict[str, Any] = {}
    if open_watch and (opened := open_watch.hashes()):
        record |= {"opened_files": opened, "callback_files": sorted(open_watch.callback_files)}
        record |= {FETCHED_KEY: sorted(open_watch.fetched)} if open_watch.fetched else {}
    if open_watch and isinstance(job.config.data, CustomOptions):
        stale = find_stale_caches(recorder.directory.path.parent, recorder.version, open_watch)
        record |= {DATA_HASHES_KEY: data_hashes(recorder.version)} | ({STALE_CACHES_KEY: stale} if stale else {})
    if changed := changed_model_files(recorder.fingerprints, recorder.version):
        record["changed_model_files"] = changed
    if unnamed := unnamed_code_in(job, components):
        record["unnamed_code"] = unnamed
    if job.config.data.named_code():
        record["first_rows"] = digest([components.data.counts, dense_checksums(components.example)])
    return record


def unnamed_code_in(job: Job, components: Components) -> dict[str, str]:
    parts = [components.model.module, components.model.loss, components.task]
    objects = [*parts, *modules_in(parts), *_datasets_in(components.data.train.rows)]
    return find_unnamed_code(objects, job.code) if job.code else {}


def _datasets_in(rows: Any) -> list[Any]:
    inner = [rows.dataset] if type(rows) is Subset else rows.datasets if type(rows) is ConcatDataset else []
    return [rows, *(dataset for part in inner for dataset in _datasets_in(part))]
