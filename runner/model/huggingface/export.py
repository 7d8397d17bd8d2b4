"""Writing a trained model as a folder that `from_pretrained` loads."""

import contextlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from runner.atomic import sync, try_rename
from runner.data.schema import abbreviate
from runner.errors import RunError, UsageError, explain_write_errors
from runner.model.huggingface.head import adapt_head
from runner.model.huggingface.pretrained import base_of, find_pretrained, is_transformers_model
from runner.model.huggingface.tokenizer import Tokenizers
from runner.model.huggingface.weights import save_pretrained
from runner.model.model import Model
from runner.state.weights import save_weights

log = logging.getLogger(__name__)

OTHER_WEIGHTS = "other_weights.safetensors"


def check_folder(out: Path) -> None:
    """A folder cannot be replaced atomically, and files left from another model would be loaded with the new ones."""
    with explain_write_errors(out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            what = "is not empty" if out.is_dir() else "is a file"
            raise UsageError(f"--out: {out} {what}, and nothing is overwritten. Name a new folder, or remove that one.")


def write_huggingface(model: Model, description: dict[str, Any], out: Path) -> None:
    """This changes the model, so it must have been built for the export alone."""
    parts = find_pretrained(model.module)
    if not parts:
        raise UsageError(
            f"--format huggingface: {type(model.module).__name__} holds no model from transformers or peft, so "
            "from_pretrained could not load it. Leave --format out to write one safetensors file."
        )
    tokenizers, out = Tokenizers(model, description), out.resolve()
    with _new_folder(out) as folder:
        _save_other_weights(model, parts, folder)
        for path, part in parts.items():
            subfolder, has_config = path if len(parts) > 1 else "", is_transformers_model(base_of(part))
            own_tokenizers = tokenizers.of(base_of(part)) if has_config else []
            if has_config and len(parts) == 1:
                adapt_head(model, part, description)
            save_pretrained(part, own_tokenizers, folder / subfolder, out / subfolder)
    if len(parts) > 1:
        log.warning(
            "model: holds several pretrained models, so each has its own folder in %s: %s. Only your code joins them.",
            out,
            ", ".join(parts),
        )


def _save_other_weights(model: Model, parts: dict[str, nn.Module], folder: Path) -> None:
    """Save what `from_pretrained` cannot load, such as a head of the user's own, under the module's own keys."""
    loadable = [part for part in parts.values() if is_transformers_model(base_of(part))]
    covered = {id(value) for part in loadable for value in part.state_dict(keep_vars=True).values()}
    prefixes = tuple(f"{path}." if path else "" for path, part in parts.items() if part in loadable)
    state = model.module.state_dict(keep_vars=True)
    keys = [key for key, value in state.items() if id(value) not in covered and not key.startswith(prefixes)]
    if keys:
        weights, target = model.module.state_dict(), model.schema.target
        metadata = {"runner.target": json.dumps(target and asdict(target))}
        save_weights(folder / OTHER_WEIGHTS, {key: weights[key] for key in keys}, metadata)
        log.warning(
            "model: from_pretrained will not load %s, which are not part of the pretrained model. They are in %s.",
            abbreviate(keys),
            OTHER_WEIGHTS,
        )


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `out`, and rename it to `out` unless the block raises."""
    folder = out.with_name(f".{out.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with explain_write_errors(out):
            folder.mkdir(parents=True)
            yield folder
            for path in (*folder.rglob("*"), folder):
                if path.is_file():  # safetensors leaves its files to their owner alone, whatever the umask.
                    path.chmod(folder.stat().st_mode & 0o666)
                sync(path)
            if not try_rename(folder, out):  # This fails if something has appeared in `out` since the check.
                _move_files(folder, out)
            sync(out.parent)
    except SafetensorError as error:
        raise RunError(f"Cannot write {out}: {error}. Check that disk, then run the command again.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _move_files(folder: Path, out: Path) -> None:
    """For a mount that cannot rename a directory. The configs go last, so that half an export does not load."""
    check_folder(out)
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    with contextlib.ExitStack() as undo:
        for file in sorted(files, key=lambda file: file.name in ("config.json", "adapter_config.json")):
            for parent in (out / name for name in reversed(file.parents)):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            undo.callback((folder / file).rename(out / file).unlink)
            sync((out / file).parent)
        undo.pop_all()
