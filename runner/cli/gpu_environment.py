"""`hydra.job.env_set` in a sweep, for the variables that CUDA reads only once in a process.

Hydra sets them around each trial. By then the sweep has started CUDA, to check the trials and to count the GPUs.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from hydra.core.utils import env_override
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.errors import UsageError

_PREFIXES = ("CUDA_", "CUBLAS_", "NVIDIA_", "NCCL_", "PYTORCH_CUDA_", "PYTORCH_ALLOC_")
_MUST_HOLD = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"),
)
"""These decide a trial's GPU, its bits or whether it fits, so a value that would have no effect is refused."""


def read(config: DictConfig) -> dict[str, str]:
    variables, env_set = {}, config.hydra.job.env_set
    for name in filter(lambda name: name.startswith(_PREFIXES), env_set):
        try:
            variables[name] = str(env_set[name])
        except OmegaConfBaseException as error:  # ${hydra:job.num}, say, has a value only within a trial.
            if name in _MUST_HOLD:
                raise _differs_between_trials(name) from error
    return variables


def check_trial(sweep: DictConfig, trial: DictConfig) -> None:
    for name, _ in sorted(read(sweep).items() ^ read(trial).items()):
        if name in _MUST_HOLD:
            raise _differs_between_trials(name)


@contextlib.contextmanager
def applied(variables: dict[str, str]) -> Iterator[None]:
    """Set the variables for the whole sweep."""
    torch = sys.modules.get("torch")
    started = torch is not None and torch.cuda.is_initialized() and torch.cuda.is_available()
    for name, value in variables.items():
        if started and name in _MUST_HOLD and os.environ.get(name) != value:
            raise UsageError(
                f"hydra.job.env_set.{name}: this process has started CUDA already, so it is too late to set this. "
                "Set it in the shell instead."
            )
    with env_override(variables):
        yield


def _differs_between_trials(name: str) -> UsageError:
    advice = "Run one sweep for each value."
    if name == "CUDA_VISIBLE_DEVICES":
        advice = "Give all trials one list, such as '0,1'. With hydra/launcher=joblib, each worker gets one of them."
    return UsageError(
        f"hydra.job.env_set.{name}: CUDA reads this once in a process, so all trials need the same value. {advice}"
    )
