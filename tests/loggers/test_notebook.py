"""The progress bar in Jupyter, against the two calls of IPython's that it uses."""

import sys
from types import SimpleNamespace

import pytest

from runner.loggers import notebook
from tests.resuming import SMALL, at_step, train
from tests.runs import wait_until


@pytest.fixture
def outputs(project, monkeypatch):
    """Each output of the cell, as the list of what it has shown."""
    shown = []

    def display(bundle, *, raw, display_id):
        shown.append(states := [bundle])
        return SimpleNamespace(update=lambda bundle, *, raw: states.append(bundle))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr(notebook, "_REFRESH_SECONDS", 0.01)
    return shown


def test_one_output_is_updated_while_training_and_no_lines_are_printed(outputs, cli):
    def wait(_):
        wait_until(lambda: "step 10/30" in outputs[0][-1]["text/plain"])

    train(*SMALL, callbacks=[at_step(10, wait)])
    ((first, *_, last),) = outputs
    assert 'value="0.0000"' in first["text/html"]
    assert 'value="1.0000"' in last["text/html"]
    assert "val/accuracy" in last["text/plain"]
    assert "step 30/30" not in cli(*SMALL, "seed=1").err


def test_ipython_in_a_terminal_is_no_notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=SimpleNamespace))
    assert not notebook.in_notebook()
