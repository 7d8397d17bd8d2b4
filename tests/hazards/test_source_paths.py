"""A callback's state names a file of the run that a new run starts from."""

import shutil
from pathlib import Path

import pytest

from tests.editing import write
from tests.resuming import SMALL, train

pytestmark = pytest.mark.usefixtures("project")

CODE = """
class Files:
    files = ()
    def on_after_step(self, run):
        self.files = %s
    def state_dict(self):
        return {"files": self.files}
    def load_state_dict(self, state):
        self.files = state["files"]
"""


@pytest.mark.parametrize(
    ("files", "parts", "warns"),
    [
        ("str(run.dir / 'best.pt')", "all", True),
        ("[(0.5, str(run.dir / 'best.pt'))]", "all", True),
        ("{str(run.dir): 0.5}", "all", True),
        ("str(run.dir / 'best.pt')", "[model]", False),
        ("['best.pt', f'{run.dir}.txt', f'/scratch/{run.dir.name}/a.png']", "all", False),
    ],
)
def test_a_path_in_the_source_is_warned_of_if_the_new_run_takes_it(caplog, files, parts, warns):
    write({"mine.py": CODE % files})
    job = [*SMALL, "callbacks=[{_target_:mine.Files}]"]
    source = train(*job, "train.max_steps=2")["dir"]
    train(*job, "train.max_steps=4", f"init.source={source}", f"init.parts={parts}")
    assert caplog.text.count(f"The state of callbacks.0-Files has a path in {Path(source).absolute()}") == warns


@pytest.mark.parametrize("source", ["link", "copy", "best-202701041200", "checkpoints/good", "file://{store}/{name}"])
def test_the_source_may_be_named_in_another_way(project, caplog, source):
    write({"mine.py": CODE % "str(run.dir / 'best.pt')"})
    job, store = [*SMALL, "callbacks=[{_target_:mine.Files}]"], project / "store"
    pytest.importorskip("obstore")
    run = Path(train(*job, "train.max_steps=2", f"run.mirror=file://{store}")["dir"])
    Path("link").symlink_to(run)
    shutil.copytree(run, "copy")
    for copy in "best-202701041200", "checkpoints/good":
        shutil.copytree(run / "checkpoints/step-000000002", copy)
    (run / "result.json").unlink()
    train(*job, "train.max_steps=4", f"init.source={source.format(store=store, name=run.name)}", "init.parts=all")
    assert f"The state of callbacks.0-Files has a path in {run.absolute()}," in caplog.text


@pytest.mark.parametrize(("step", "warns"), [(1, False), (2, False), (3, True)], ids=["start", "saved", "checkpoint"])
def test_a_replay_warns_if_it_starts_from_such_a_state(cli, step, warns):
    write({"mine.py": CODE % "str(run.dir / 'best.pt')"})
    run = train(*SMALL, "callbacks=[{_target_:mine.Files}]", "train.max_steps=4", "run.checkpoint.keep_every=2")["dir"]
    scored = cli("evaluate", run, "--step", str(step))
    assert (scored.status, "whatever the replay writes" in scored.err) == (0, warns)
