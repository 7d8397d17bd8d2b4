"""The leaderboard's columns for the version of the code and the data that each run was trained with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.config_nodes import walk_mappings
from runner.imports import named_code
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.json_files import read_json
from runner.rundir.key_order import all_orders

UNKNOWN = "unknown"
HASH_COLUMNS = ("code_version", "data_version", "key_order")


@dataclass(frozen=True)
class RunVersion:
    """A run without code of the user's, or without files of data, has an empty version of it."""

    code: str = ""
    code_bytes: str = ""
    """The version by the files' bytes, which is the only one that release 1 recorded."""
    data: str = ""
    """This covers a table's images, and the files and runs that the first weights came from."""
    changes: str = ""
    """What the run was resumed across."""
    orders: Mapping[str, list[str]] = field(default_factory=dict)
    """The order of the keys in those of its config's mappings in which that may matter."""
    rewritten: Sequence[str] = ()
    """The files that changed before it had finished, and that it may have written itself."""

    @property
    def is_comparable(self) -> bool:
        """Whether the run belongs to one known version, so that it may be averaged with others of that."""
        return not self.changes and UNKNOWN not in (self.code, self.data)


def read_version(run: RunDirectory, config: Mapping[str, Any], result: Mapping[str, Any]) -> RunVersion:
    """This spares itself the checks of `Fingerprints.read`, which are slow for a thousand runs."""
    stored = read_json(run.fingerprints) or {}
    try:
        noted = result.get("changes") or stored.get("changes") or ()
        changes = ", ".join(f"{change['kind']} at step {change['step']}" for change in noted)
    except (LookupError, TypeError):
        changes = UNKNOWN
    try:
        found = Fingerprints(**{key: stored[key] for key in Fingerprints.__dataclass_fields__ if key in stored})
        data = found.data_version if found.data or len(found.inputs) > len(found.rewritten) else ""
        changes = ", ".join(filter(None, [changes, *found.rewritten_data]))
        code = found.code_version if found.code else ""
        orders = all_orders(config) | _order_of_source(found)
        return RunVersion(code, digest(found.code), data, changes, orders, found.rewritten)
    except (LookupError, TypeError, AttributeError):
        return RunVersion(
            UNKNOWN * _names_code(config), "", UNKNOWN * _names_files(config), changes, all_orders(config)
        )


def _order_of_source(found: Fingerprints) -> dict[str, list[str]]:
    source = found.inputs.get("init.source", {})
    return {f"init.source {source['hash']}": [source["key_order"]]} if "key_order" in source else {}


def version_columns(versions: Sequence[RunVersion]) -> list[dict[str, str]]:
    """For each run, its value in each column that is not empty for all of them."""
    # A run of release 1 has the version of any later run whose files had the same bytes.
    by_bytes = {version.code_bytes: version.code for version in versions if version.code != version.code_bytes}
    orders = {(name, *keys) for version in versions for name, keys in version.orders.items()}
    reordered = {name for name, count in Counter(name for name, *_ in orders).items() if count > 1}
    rows = [
        {
            "code_version": by_bytes.get(version.code, version.code) if version.code else "",
            "data_version": version.data,
            "key_order": _order_hash(version, reordered),
            "changes": version.changes,
        }
        for version in versions
    ]
    used = [key for key in (*HASH_COLUMNS, "changes") if any(row[key] for row in rows)]
    return [{key: row[key] for key in used} for row in rows]


def _order_hash(version: RunVersion, names: set[str]) -> str:
    own = {name: keys for name, keys in version.orders.items() if name in names}
    return digest(own) if own else ""


def _names_code(config: Mapping[str, Any]) -> bool:
    has_imports = any(node.get("imports") for _, node in walk_mappings(config.get("model"), "model"))
    return has_imports or any(not name.startswith(("torch.", "runner.")) for name in named_code(config))


def _names_files(config: Mapping[str, Any]) -> bool:
    keys = (str(key) for _, node in walk_mappings(config, "") for key, value in node.items() if value)
    return any(key.rpartition("_")[2] in ("path", "paths", "file", "source") for key in keys)
