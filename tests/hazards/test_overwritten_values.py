from types import SimpleNamespace

import pytest

import runner
from tests.runs import weights

pytestmark = pytest.mark.usefixtures("project")

SHORT = ["train.max_steps=4", "train.eval_every=2", "model.width=8"]
WARNING = "but scheduler.lr sets it again before the next step. Turn that schedule off with scheduler.lr=null"


def scale(key, factor):
    def callback(run):
        for group in run.optimizers["main"].param_groups:
            group[key] *= factor

    return callback


def first_bias(result):
    return next(tensor for name, tensor in weights(result).items() if name.endswith("bias")).tolist()


@pytest.mark.parametrize("event", ["start", "after_step", "after_validation"])
def test_a_rate_that_no_step_will_use_gets_one_warning_whose_advice_works(caplog, event):
    callback, plain = SimpleNamespace(**{f"on_{event}": scale("lr", 0.1)}), runner.run([*SHORT, "run.root=plain"])
    assert first_bias(runner.run(SHORT, callbacks=[callback])) == first_bias(plain)
    assert caplog.text.count(WARNING) == 1
    caplog.clear()
    assert first_bias(runner.run([*SHORT, "scheduler.lr=null"], callbacks=[callback])) != first_bias(plain)
    assert "sets it again" not in caplog.text


@pytest.mark.parametrize(
    "hooks",
    [
        {"on_before_step": scale("lr", 0.5)},
        {"on_before_step": scale("lr", 0.5), "on_after_step": scale("lr", 2)},
        {"on_after_step": scale("weight_decay", 0.5)},
        {"on_after_step": scale("lr", 1)},
        {"on_end": scale("lr", 0)},
    ],
)
def test_a_value_that_takes_effect_or_stays_gets_no_warning(caplog, hooks):
    assert runner.run(SHORT, callbacks=[SimpleNamespace(**hooks)])["status"] == "finished"
    assert "sets it again" not in caplog.text
