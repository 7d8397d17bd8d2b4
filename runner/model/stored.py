"""A trained model on disk: a run's `model.json` and best weights, or both in one exported file."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from runner import imports
from runner.atomic import replacing
from runner.data.devices import choose_device
from runner.data.schema import Schema
from runner.datasets.options import parse_data
from runner.errors import UsageError
from runner.model.model import build_model, user_layers
from runner.model.options import parse_model
from runner.model.predictor import Predictor, writing
from runner.spec.losses import LossSpec
from runner.spec.network import NetworkSpec
from runner.spec.registry import BUILTIN
from runner.state.rng import fork_rng
from runner.state.tensor_file import read_tensors, serialize
from runner.state.weights import load_weights

log = logging.getLogger(__name__)

FORMAT = 1
DESCRIPTION, WEIGHTS = "model.json", "weights/best.safetensors"
_GROUPS = ("model", "loss", "task", "data")
_DESCRIPTION_KEY, _CHECKSUM_KEY = "runner.model", "runner.sha256"


def describe_model(config: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """All that is needed to build a run's model again, as JSON. `config` is resolved; the schema has the shapes."""
    return {"format": FORMAT, **{group: config.get(group) for group in _GROUPS}, "schema": schema.to_dict()}


def load(path: str | Path, *, trust_code: bool = False, device: str | torch.device = "cpu") -> Predictor:
    """The best weights of a run directory, or an export. An export that names Python code needs `trust_code`."""
    path = Path(path)
    if path.is_dir():
        description, weights = _read_run(path), load_weights(path / WEIGHTS)
    else:
        description, weights = read_export(path)
        if not trust_code and (code := named_code(description)):
            raise UsageError(
                f"{path} names Python code, which opening it would run: {', '.join(map(repr, code))}. "
                "If you trust its sender, add --trust-code, or trust_code=True in Python."
            )
    with fork_rng(torch.device("cpu")):
        schema = Schema.from_dict(description["schema"])
        model = build_model(parse_model(description["model"]), description["loss"], schema, None, initialize=False)
    try:
        model.module.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(f"{path}: the weights do not fit the model. Has its code changed? {error}") from error
    model.to(choose_device(device) if isinstance(device, str) else device).module.eval()
    return Predictor(model, description)


def export(source: str | Path, out: str | Path, *, trust_code: bool = False) -> None:
    """Write a run's or an export's model as one file: ONNX if `out` ends in .onnx, and safetensors otherwise."""
    source, out = Path(source), Path(out)
    sources = [source / DESCRIPTION, *source.glob("weights/*")] if source.is_dir() else [source]
    if out.suffix.lower() == ".onnx":
        from runner.model.onnx_export import write_onnx

        with writing(out, sources):
            write_onnx(load(source, trust_code=trust_code).model, out)
        return
    description = _read_run(source) if source.is_dir() else read_export(source)[0]
    tensors, metadata = _read_file(source / WEIGHTS if source.is_dir() else source)
    metadata[_DESCRIPTION_KEY] = json.dumps(description)
    metadata[_CHECKSUM_KEY] = _checksum(tensors, metadata)
    if code := named_code(description):
        log.info("The export names %s. Whoever opens it needs that code, and --trust-code.", ", ".join(code))
    with writing(out, sources), replacing(out) as temporary, temporary.open("wb") as file:
        file.writelines(serialize(tensors, dict(sorted(metadata.items()))))


def is_export(path: str | Path) -> bool:
    """Whether a file is an export rather than plain weights. `read_export` checks that it is intact."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length < 2**27 else b""
        return any(f'"{key}":'.encode() in header for key in (_DESCRIPTION_KEY, _CHECKSUM_KEY))
    return False


def read_export(path: str | Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """An export's description and state_dict, checked against its checksum. Nothing that it names is imported."""
    tensors, metadata = _read_file(Path(path))
    if not metadata.keys() & {_DESCRIPTION_KEY, _CHECKSUM_KEY}:
        raise UsageError(f"{path} holds weights, but no description of a model. Give the run's directory or an export.")
    # The version comes first, since a later format may have another checksum.
    description = _parse(metadata.get(_DESCRIPTION_KEY, ""), path)
    if metadata.get(_CHECKSUM_KEY) != _checksum(tensors, metadata):
        raise UsageError(f"{path} is damaged: it does not match its checksum. Copy or export it again.")
    return description, load_weights(path)


def named_code(description: Mapping[str, Any]) -> list[str]:
    """The Python code that a description names, apart from torch's layers and losses, and ours. None is imported."""
    options = parse_model(description["model"])
    found = [*options.imports, *imports.named_code([description[group] for group in _GROUPS])]
    found += [*parse_data(description["data"]).named_code(), *Schema.from_dict(description["schema"]).named_code()]
    loss = description["loss"]
    if loss is not None and (not isinstance(loss, Mapping) or "loss_fn" in loss):  # A _target_ is found above.
        found += LossSpec.from_dict(loss).named_code()
    trusted = {f"torch.nn.{name}" for name, layer in BUILTIN.items() if layer.__module__.startswith("torch.nn.")}
    # Parse the layers only if no user code was found, since layers that it registers are unknown until it is imported.
    if options.target is None and trusted.issuperset(found):
        found += user_layers(NetworkSpec.from_dict(options.layers))
    return [name for name in dict.fromkeys(found) if name not in trusted]


def _read_run(run: Path) -> dict[str, Any]:
    if not (run / DESCRIPTION).is_file() and not (run / "config.yaml").is_file():
        raise UsageError(f"{run} is not a run directory: it has no {DESCRIPTION}. `python -m runner list` shows runs.")
    if not (run / DESCRIPTION).is_file() or not (run / WEIGHTS).is_file():
        raise UsageError(f"{run} has no {WEIGHTS} yet. Run its command again, until its first validation at least.")
    with _reading(run / DESCRIPTION):
        return _parse((run / DESCRIPTION).read_bytes(), run / DESCRIPTION)


def _read_file(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with _reading(path):
        path.open("rb").close()  # safetensors reports any failure to open as a missing file.
        try:
            return read_tensors(path)
        except (SafetensorError, ValueError) as error:
            hint = "An ONNX file is for onnxruntime." if path.suffix.lower() == ".onnx" else "Copy or export it again."
            raise UsageError(f"{path} is damaged, or is not an export ({error}). {hint}") from error


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}. Give a run's directory or an export.") from error


def _parse(text: str | bytes, where: str | Path) -> dict[str, Any]:
    try:
        description: dict[str, Any] = json.loads(text)
        version = description["format"]
        if version <= FORMAT:
            Schema.from_dict(description["schema"])
            return {key: description[key] for key in ("format", *_GROUPS, "schema")}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{where} is damaged: its description of the model cannot be read ({error!r}).") from error
    raise UsageError(f"{where} has format {version}, and this release of runner reads up to {FORMAT}. Upgrade runner.")


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    digest = hashlib.sha256()
    for chunk in serialize(tensors, {key: metadata[key] for key in sorted(metadata) if key != _CHECKSUM_KEY}):
        digest.update(chunk)
    return digest.hexdigest()
