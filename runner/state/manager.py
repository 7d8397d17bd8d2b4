"""The registry of everything that has state."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from runner.errors import RunError, UsageError, suggest


@runtime_checkable
class StateDictSource(Protocol):
    """Anything with `state_dict` and `load_state_dict`, such as a module. The state need not be a dict."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class AttributeWrapper:
    """Saves and restores the attribute `owner.name`, which is looked up again on every call."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.name)

    def state_dict(self) -> Any:
        value = self.value
        if isinstance(value, StateDictSource):
            return value.state_dict()
        # A defaultdict's factory is code, which is never stored. Restoring in place keeps it.
        return dict(value) if isinstance(value, defaultdict) else value

    def load_state_dict(self, state: Any) -> None:
        value = self.value
        if isinstance(value, StateDictSource):
            value.load_state_dict(state)
        elif isinstance(value, list) and isinstance(state, list):
            value[:] = state
        elif isinstance(value, dict) and isinstance(state, Mapping):
            items = dict(state)  # `state` may be the very dict that is about to be cleared.
            value.clear()
            value.update(items)
        elif isinstance(value, torch.nn.Parameter) or _is_trained_tensor(value, state):
            value.detach().copy_(state)  # An optimizer may hold this object.
        elif isinstance(value, torch.Tensor) and isinstance(state, torch.Tensor):
            setattr(self.owner, self.name, state.to(value.device))
        else:
            setattr(self.owner, self.name, state)


def _is_trained_tensor(value: Any, state: Any) -> bool:
    """Whether it is a plain tensor that is trained as a parameter is, and has the state's shape."""
    are_tensors = isinstance(value, torch.Tensor) and isinstance(state, torch.Tensor)
    return are_tensors and value.is_leaf and value.requires_grad and value.shape == state.shape


class WriteOnlyWrapper:
    """A source that is saved for the record, and never loaded."""

    def __init__(self, source: StateDictSource) -> None:
        self.source = source

    def state_dict(self) -> Any:
        return self.source.state_dict()

    def load_state_dict(self, state: Any) -> None:
        pass


class Mismatch(NamedTuple):
    """Registered names that the state lacks, and saved names that are not registered. Nested names are dotted."""

    missing: list[str]
    unexpected: list[str]


class StateManager:
    """Saves and loads named sources as one state dict. A manager is itself a source, so managers nest."""

    def __init__(self) -> None:
        self._sources: dict[str, StateDictSource] = {}

    @property
    def names(self) -> list[str]:
        """The registered names, in the order in which they are saved and loaded."""
        return list(self._sources)

    def register(self, name: str, source: StateDictSource, write_only: bool = False) -> None:
        if name in self._sources:
            raise ValueError(f"A source named {name!r} is already registered. Choose another name.")
        if not isinstance(source, StateDictSource):
            raise TypeError(
                f"{name!r} is a {type(source).__name__}, which lacks state_dict() or load_state_dict(state). "
                "Register AttributeWrapper(owner, name) for a plain value."
            )
        self._sources[name] = WriteOnlyWrapper(source) if write_only else source

    def state_dict(self) -> dict[str, Any]:
        return {name: source.state_dict() for name, source in self._sources.items()}

    def load_state_dict(
        self, state: Mapping[str, Any], *, strict: bool = True, only: Iterable[str] | None = None
    ) -> Mismatch:
        """Give each source its state. With `only`, other names are ignored, in `state` and among the sources."""
        sources = self._sources
        if only is not None:
            wanted = [only] if isinstance(only, str) else list(only)
            for name in wanted:
                if name not in sources:
                    raise UsageError(f"There is no state named {name!r} to load. {suggest(name, sources)}")
            sources = {name: source for name, source in sources.items() if name in wanted}
            state = {name: state[name] for name in sources if name in state}
        mismatch = Mismatch([], [])
        matched = list(_match_sources(sources, state, "", mismatch))
        if strict and any(mismatch):
            found = (f"{kind}: {', '.join(names)}" for kind, names in mismatch._asdict().items() if names)
            raise RunError(f"The saved state does not fit what is registered ({'; '.join(found)}). Nothing was loaded.")
        for name, source, source_state in matched:
            try:
                source.load_state_dict(source_state)
            except Exception as error:
                error.add_note(f"This happened while loading the state of {name!r}.")
                raise
        return mismatch


def _match_sources(
    sources: Mapping[str, StateDictSource], state: Any, prefix: str, mismatch: Mismatch
) -> Iterator[tuple[str, StateDictSource, Any]]:
    """Yield each source with its name and state, through nested managers. Unmatched names are added to `mismatch`."""
    if not isinstance(state, Mapping):
        mismatch.unexpected.append(prefix.removesuffix(".") or f"a {type(state).__name__}")
        state = {}
    mismatch.unexpected.extend(f"{prefix}{name}" for name in state if name not in sources)
    for name, source in sources.items():
        inner = source.value if isinstance(source, AttributeWrapper) else source
        if isinstance(inner, WriteOnlyWrapper):
            continue
        if name not in state:
            mismatch.missing.append(f"{prefix}{name}")
        elif isinstance(inner, StateManager):
            yield from _match_sources(inner._sources, state[name], f"{prefix}{name}.", mismatch)
        else:
            yield f"{prefix}{name}", source, state[name]
