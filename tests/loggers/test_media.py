import io
import json
import wave
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import runner
from runner.loggers.figures import encode_figure
from runner.loggers.histograms import model_histograms
from tests.runs import assert_same_run, directory, weights
from tests.tensorboard_server import TensorBoard

SHORT = ["train.max_steps=6", "train.eval_every=3", "run.checkpoint.every_steps=2", "run.share=false"]


def points(run):
    """The steps of each figure in the event files."""
    steps = defaultdict(list)
    for file in sorted(directory(run).glob("tensorboard/*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if not value.HasField("simple_value"):
                    steps[value.tag].append(event.step)
    return dict(steps)


class Media:
    def __init__(self, crash_at=None):
        self.crash_at = crash_at

    def on_start(self, run):
        run.log_figures({"text": "start"})

    def on_before_step(self, run):
        run.log_figures({"text": "replaced by the next"})

    def on_after_step(self, run):
        if run.step == self.crash_at:
            run.checkpointer.wait()
            raise RuntimeError("crash")
        pixels = torch.full((1, 2, 5), run.step / 255)
        run.log_figures({"text": f"<b>{run.step}", "image": runner.Image(pixels)})
        run.log_figures({"histogram": runner.Histogram(pixels), "audio": runner.Audio(np.zeros(80), 8000)})
        pixels.zero_()

    def on_end(self, run):
        run.log_figures({"text": "end", "summary": [["a"], [1]]})
        if self.crash_at == "end":
            raise RuntimeError("crash")


def test_tensorboard_shows_one_point_a_step_of_each_kind_after_crashes(project):
    with TensorBoard(project / "outputs", fast=True) as board:
        for step in (2, 4, 6, "end"):
            with pytest.raises(RuntimeError, match="crash"):
                runner.run([*SHORT, "logger=histograms"], callbacks=[Media(step)])
        resumed = runner.run([*SHORT, "logger=histograms"], callbacks=[Media()])
        name, steps = f"{directory(resumed).name}/tensorboard", [1, 2, 3, 4, 5, 6]
        texts = ["start", *(f"&lt;b&gt;{step}" for step in steps)]
        board.wait_for(lambda: board.texts(name, "text/end"), ["<pre>end</pre>"])
        assert board.texts(name, "text") == [f"<pre>{text}</pre>" for text in texts]
        assert [Image.open(io.BytesIO(png)).getpixel((4, 1)) for png in board.images(name, "image")] == steps
        assert [point["step"] for point in board.get("plugin/audio/audio", run=name, tag="audio")] == steps
        shown = board.get("plugin/histograms/histograms", run=name, tag="histogram")
        assert [(step, sum(count for *_, count in bins)) for _, step, bins in shown] == [(step, 10) for step in steps]
    unbroken = runner.run([*SHORT, "logger=histograms", "run.root=unbroken"], callbacks=[Media()])
    assert points(resumed) == points(unbroken)


@pytest.mark.parametrize(("option", "steps"), [([], [3, 6]), (["logger.histograms.every=4"], [4, 6])])
def test_histograms_and_plots_change_neither_the_id_nor_the_bits(project, option, steps):
    pyplot = pytest.importorskip("matplotlib.pyplot")

    class Plot:
        def on_after_validation(self, run):
            figure = pyplot.figure(figsize=(1, 1))
            figure.canvas.mpl_connect("draw_event", lambda _: torch.rand(1))
            run.log_figures({"plot": figure})

    class Draw:
        def on_after_step(self, run):
            run.log({"drawn": torch.rand(())})

    plain = runner.run([*SHORT, "run.root=plain"], callbacks=[Draw()])
    watched = runner.run([*SHORT, "logger=histograms", *option], callbacks=[Draw(), Plot()])
    assert_same_run(plain, watched)
    added = {tag: at for tag, at in points(watched).items() if tag not in points(plain)}
    names = weights(watched)
    assert added == {f"{kind}/{name}": steps for kind in ("weights", "gradients") for name in names} | {"plot": [3, 6]}
    assert not pyplot.get_fignums()


@pytest.mark.parametrize(
    "image",
    [
        runner.Image(torch.tensor([1.0, 0.0, -2.0], dtype=torch.bfloat16).view(3, 1, 1).expand(3, 2, 5)),
        runner.Image(np.tile([300, 0, 0], (2, 5, 1))),
        torch.tensor([255, 0, 0], dtype=torch.uint8).expand(2, 5, 3),
        Image.new("RGB", (5, 2), "red"),
    ],
)
def test_an_image_may_be_of_any_usual_layout(image):
    assert np.array_equal(Image.open(io.BytesIO(encode_figure("a", image).data)), np.tile([255, 0, 0], (2, 5, 1)))


def test_a_figure_does_not_spoil_the_curve_of_the_same_name(project):
    def draw(run):
        if run.step > 3:
            run.log_figures({"val/loss": runner.Histogram([1, 2]), "norm": runner.Histogram([1, 2])})
            run.log({"norm": 1})

    runner.run([*SHORT, "run.pause_at=3"], callbacks=[draw])
    done = runner.run(SHORT, callbacks=[draw])
    assert points(done)["val/loss/figure"] == [4, 5, 6]
    assert "val/loss" not in points(done)
    assert (directory(done) / "run.log").read_text().count("'norm' names two kinds of value") == 1


def test_audio_keeps_its_channels_and_rate():
    with wave.open(io.BytesIO(encode_figure("a", runner.Audio(torch.tensor([[1.0] * 3, [-2] * 3]), 800)).data)) as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 800)
        assert np.frombuffer(file.readframes(9), np.int16).tolist() == [32767, -32767] * 3


@pytest.mark.parametrize(
    ("values", "count"),
    [([], 0), ([1, np.nan, np.inf], 1), ([-1e308, 1e308], 2), ([1, 1 + 2e-16], 2), (torch.arange(999) / 7, 999)],
)
def test_a_histogram_counts_every_finite_value(values, count):
    bins = json.loads(encode_figure("a", runner.Histogram(values)).data)
    assert sum(bins["counts"]) == count
    assert len(bins["edges"]) == len(bins["counts"]) + 1


@pytest.mark.parametrize(
    ("figure", "advice"),
    [
        (0.5, "run.log"),
        (torch.zeros(3, 4, 4), "runner.Image"),
        (runner.Image(torch.zeros(8, 3, 4, 4)), "Join a batch"),
        (runner.Audio(np.zeros((3, 9)), 8000), "1 or 2 channels"),
        (runner.Audio(np.zeros(9), 0), "sample_rate"),
        (runner.Histogram(["a"]), "real numbers"),
    ],
)
def test_a_wrong_figure_is_refused_by_name(figure, advice):
    with pytest.raises(runner.UsageError, match=f"Figure 'mine': .*{advice}"):
        encode_figure("mine", figure)


def test_a_sharded_tensor_is_gathered_for_the_models_histograms_and_refused_from_one_rank():
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(torch.nn.Linear(5, 3), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        encoded = {name: encode_figure(name, histogram) for name, histogram in model_histograms(model)}
        assert sum(json.loads(encoded["weights/weight"].data)["counts"]) == 15
        with pytest.raises(runner.UsageError, match="full_tensor"):
            encode_figure("a", runner.Histogram(model.weight))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("table", "head", "body"),
    [
        (["the cat", "a dog"], "", "<tr><td>the cat</td></tr><tr><td>a dog</td></tr>"),
        ([["text"], "a dog"], "<tr><th>text</th></tr>", "<tr><td>a dog</td></tr>"),
        (
            [{"text": "hi"}, {"pred": 1, "text": "ho"}],
            "<tr><th>text</th><th>pred</th></tr>",
            "<tr><td>hi</td><td></td></tr><tr><td>ho</td><td>1</td></tr>",
        ),
    ],
)
def test_a_list_of_texts_or_of_dicts_keeps_its_values(table, head, body):
    assert encode_figure("a", table).data.decode() == f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
