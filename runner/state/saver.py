"""Saving in the background, so that training waits only for a copy of the state."""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from runner.state.codec import decode, encode

Hook = Callable[[int, Any], object]


class Destination(Protocol):
    """`Checkpoints`, or under FSDP the writer of this rank's shard."""

    def save(self, step: int, state: Any) -> object: ...


class BackgroundSaver:
    """Commits one snapshot at a time on a thread.

    `check(step, snapshot)` runs there before the commit, and may raise to refuse it; `after(step, snapshot)` runs
    after it. Neither may keep the snapshot's tensors or arrays, since the next save overwrites them.
    """

    sharded = False
    """Whether the state may hold sharded tensors. The snapshot then has this rank's `Shard`s."""

    def __init__(self, checkpoints: Destination, check: Hook | None = None, after: Hook | None = None) -> None:
        self.checkpoints, self.check, self.after = checkpoints, check, after
        self._buffers: dict[tuple[Any, ...], torch.Tensor] = {}
        self._in_flight: tuple[threading.Thread, threading.Event] | None = None
        self._error: BaseException | None = None

    def save(self, step: int, state: Any, read_only: str | None = None) -> None:
        """Wait for the save in flight, copy `state`, and return. The caller may then change it.

        `read_only` is a key of the state whose tensors nobody changes in place. Those on the CPU need no copy.
        """
        self.wait()
        snapshot, done = self._snapshot(state, read_only), threading.Event()
        thread = threading.Thread(target=self._commit, args=(step, snapshot, done), name="checkpoint")
        thread.start()
        self._in_flight = thread, done

    def wait(self) -> None:
        """Wait for the save in flight, and raise its error. An error is raised once."""
        if self._in_flight is not None:
            thread, done = self._in_flight
            done.wait()  # Before join(), which marks a running thread as finished if Ctrl-C interrupts it.
            thread.join()
            self._in_flight = None
        error, self._error = self._error, None
        if error is not None:
            raise error

    def busy(self) -> bool:
        """Whether a save that began now would have to wait for another."""
        return self._in_flight is not None and not self._in_flight[1].is_set()

    def poll(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that is under way."""
        if self._error is not None:
            self.wait()

    def close(self) -> None:
        """Wait, and free the buffers, unless an error is under way."""
        failing = sys.exception() is not None
        try:
            self.wait()
        finally:
            if not failing:  # Freeing pinned memory calls CUDA, and after a device-side assert that aborts the process.
                self._buffers = {}

    def _snapshot(self, state: Any, read_only: str | None) -> Any:
        # Encoding and decoding makes the deep copy. It also reports unsavable state at once, on the caller's thread.
        tree, tensors = encode(state, sharded=self.sharded)
        prefix = f"state[{read_only!r}]"  # A tensor is named by its path in the state.
        shared = {name: t for name, t in tensors.items() if read_only and name.startswith(prefix) and t.is_cpu}
        tensors = {name: value for name, value in tensors.items() if name not in shared}
        keys = {name: (name, value.shape, value.stride(), value.dtype, value.device) for name, value in tensors.items()}
        # CPU buffers are reused from one save to the next, because allocating pinned memory is slow.
        self._buffers = {key: self._buffers[key] for key in keys.values() if key in self._buffers}
        copies = {}
        with torch.inference_mode(False):  # A buffer made in that mode could not be refilled outside it.
            for name, tensor in tensors.items():
                if keys[name] not in self._buffers:
                    self._buffers[keys[name]] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                copies[name] = self._buffers[keys[name]].copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # The one GPU sync of a save.
        return decode(tree, shared | copies, sharded=self.sharded)

    def _commit(self, step: int, snapshot: Any, done: threading.Event) -> None:
        try:
            if self.check is not None:
                self.check(step, snapshot)
            self.checkpoints.save(step, snapshot)
            if self.after is not None:
                self.after(step, snapshot)
        except BaseException as error:
            self._error = error
        finally:
            done.set()
