"""The progress bar in Jupyter: one output that is updated in place. It needs no widgets, and stays in a saved file."""

import contextlib
import contextvars
import html
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

_REFRESH_SECONDS = 0.5


class BarState(NamedTuple):
    fraction: float
    position: str
    time_left: str
    scores: str

    def as_mime_bundle(self) -> dict[str, str]:
        bar = f'<progress value="{self.fraction:.4f}" style="width: 16em; vertical-align: middle"></progress>'
        position, time_left, scores = map(html.escape, self[1:])
        return {
            "text/plain": f"{self.position}  {self.fraction:.0%}  {self.time_left}\n{self.scores}",
            "text/html": f"<pre>{position}  {bar}  {time_left}\n{scores}</pre>",
        }


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel. IPython in a terminal has none."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_ipython is not None and hasattr(get_ipython(), "kernel")


@contextlib.contextmanager
def notebook_bar(read_state: Callable[[], BarState]) -> Iterator[None]:
    """A thread redraws it, so a step pays nothing for the bar."""
    from IPython.display import display

    output, done = display(read_state().as_mime_bundle(), raw=True, display_id=True), threading.Event()

    def redraw() -> None:
        output.update(read_state().as_mime_bundle(), raw=True)

    def keep_redrawing() -> None:
        while not done.wait(_REFRESH_SECONDS):
            redraw()

    # The kernel may keep the cell that an output belongs to in a context variable.
    thread = threading.Thread(target=contextvars.copy_context().run, args=[keep_redrawing], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        redraw()
