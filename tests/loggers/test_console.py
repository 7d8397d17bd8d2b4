import sys

from runner.loggers.console import ConsoleLogger
from runner.progress import Progress


def test_what_the_user_prints_beside_the_bar_stays_as_it_is(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: True)
    pieces = ["[cat]", "x[i]", ":smile:", "[/INST]"]
    with ConsoleLogger(Progress(steps=4, steps_per_epoch=2)).training():
        for piece in pieces:
            print(piece, end="", flush=True)
    shown = capsys.readouterr().err
    assert [piece for piece in pieces if piece in shown] == pieces
