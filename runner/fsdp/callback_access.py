"""What users' callbacks do with a sharded model: calling it or its layers, and reading or replacing its weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from runner.fsdp.lockstep import Lockstep
from runner.fsdp.refusals import refusal
from runner.fsdp.units import Unit

_TO_NUMBER = (Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__format__)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class CallbackAccess:
    """Training calls the model inside the root, which gathers the parameters outside the blocks. Callbacks do not."""

    def __init__(self, units: Sequence[Unit], lockstep: Lockstep) -> None:
        self._root, self._lockstep = units[-1].module, lockstep
        self._is_active, self._depth = False, 0
        in_blocks = {layer for block in units[:-1] for layer in block.module.modules() if layer is not block.module}
        for layer in self._root.modules():
            if layer is not self._root and layer not in in_blocks and next(layer.parameters(), None) is not None:
                layer.register_forward_pre_hook(self._before_call, prepend=True)
                layer.register_forward_hook(self._after_call, always_call=True)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._is_active, self._depth = True, 0
        try:
            with _WholeValues(self._lockstep):
                yield
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            problem = "a callback has mixed a sharded tensor, such as a parameter, with a whole one"
            raise refusal(problem, "Call its full_tensor() on every rank, or call the model itself") from error
        finally:
            self._is_active = False

    def _before_call(self, *_: Any) -> None:
        if self._is_active:
            self._depth += 1
            if self._depth == 1:
                self._lockstep.meet("called the model")
                self._root.unshard()

    def _after_call(self, _: Any, __: Any, output: Any) -> Any:
        if self._is_active:
            self._depth -= 1
            if not self._depth:
                if output is not None:  # So that a backward pass from this output gathers the root again.
                    output = self._root(lambda: output)
                self._root.reshard()
                self._lockstep.forget_calls()
        return output


class _WholeValues(TorchFunctionMode):
    """Catches the two things that a DTensor gets wrong without an error.

    A sum or a norm is that of this rank's rows until it is gathered, and an assignment to `.data` is ignored.
    """

    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__()
        self._lockstep = lockstep

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(tensor := args[0], DTensor):
            if func == _SET_DATA:
                problem = "a callback assigns to the .data of a sharded tensor, which would be ignored"
                raise refusal(problem, "Change it in place, as with param.data.copy_(...)")
            if func in _TO_NUMBER and not tensor.placements[0].is_replicate():
                self._lockstep.meet("read a number that depends on sharded tensors")
                args = (tensor.full_tensor(), *args[1:])
        return func(*args, **(kwargs or {}))
