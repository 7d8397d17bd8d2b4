"""docs/examples: each learns, and ends as an unbroken run does after a SIGKILL, or after the pauses of `verify`."""

import math
import shutil
import signal
import subprocess
import sys
from string import ascii_lowercase

import pytest
import torch

import runner
from tests.devices import needs_real_gpu
from tests.runs import COMMAND, ENV, REPO, assert_same_run, history, wait_until
from tests.verify.in_process import attempt_in_this_process

CASES = {
    "spirals": ([], lambda run: run["metrics"]["test/worst_recall"] > 0.9 and history(run)[-1]["head/travel"] > 0),
    "stream": ([], lambda run: run["metrics"]["test/r2"] > 0.98 and run["rows"]["train"] is None),
    "gan": (["train.epochs=6"], lambda run: 0 < history(run)[-1]["train/critic/fooled"] < 1),
    "mail": (["train.epochs=60"], lambda run: run["metrics"]["test/accuracy"] == 1),
}
VERIFIED = {
    "encoder": ["train.max_steps=3", "train.batch_size=4"],
    "lora": ["train.max_steps=2", "train.batch_size=2", "data.split.val=0.04", "data.split.test=0.04"],
    "pretrain": ["train.max_steps=6", "train.eval_every=2", "train.batch_size=4"],
    "tagger": ["train.max_steps=2", "sampler.max_tokens=32"],
}
"""These have a test of their own below. Their budgets here are cut, since `verify` takes each step twice."""


@pytest.fixture
def examples(project):
    shutil.copytree(REPO / "docs" / "examples", project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    return project


def write_shards():
    subprocess.run([sys.executable, "pretrain.py", *sorted((REPO / "docs").glob("*.md"))], env=ENV, check=True)


def write_stand_in(name):
    """A small, untrained model of the example's architecture, since a GPU machine may have no network."""
    pytest.importorskip("peft")  # This needs transformers too.
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    sizes = {"vocab_size": 260, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "lora":
        tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        tokenizer = transformers.GPT2Tokenizer({token: code for code, token in enumerate(tokens)}, [])
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    else:
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ascii_lowercase, *(f"##{c}" for c in ascii_lowercase)]
        tokenizer = transformers.BertTokenizer({token: code for code, token in enumerate(tokens)})
        model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=64))
    for part in tokenizer, model:
        part.save_pretrained("stand-in")
    return "pretrained=stand-in" if name == "tagger" else "model.pretrained=stand-in"


def kill_after_a_checkpoint(command, folder, pattern):
    with subprocess.Popen(command, env=ENV) as process:
        wait_until(lambda: process.poll() is not None or list(folder.glob(pattern)))
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_every_example_is_tested():
    assert {path.stem for path in (REPO / "docs/examples/conf/experiment").iterdir()} == {*CASES, *VERIFIED}


@pytest.mark.parametrize("name", CASES)
def test_an_example_learns_and_resumes_exactly(examples, name, caplog):
    overrides, has_learned = CASES[name]
    job = [f"experiment={name}", *overrides]
    kill_after_a_checkpoint([*COMMAND, *job, "run.checkpoint.every_steps=7"], examples, "outputs/*/checkpoints/step-*")
    resumed = runner.run(job)
    assert "Resuming" in caplog.text
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
    assert has_learned(resumed)


@pytest.mark.parametrize("name", VERIFIED)
def test_an_example_passes_verify(examples, name, cli, monkeypatch):
    if name != "lora":  # That has new processes, because its library keeps names in sets.
        attempt_in_this_process(monkeypatch, name)
    if name == "pretrain":
        write_shards()
    done = cli("verify", f"experiment={name}", *VERIFIED[name])
    assert done.status == 0, done.out + done.err


@pytest.mark.cuda
@needs_real_gpu
@pytest.mark.parametrize("name", [*CASES, *VERIFIED])
def test_an_example_resumes_exactly_on_a_gpu(examples, name, caplog):
    if name == "pretrain":
        write_shards()
    job = [
        f"experiment={name}",
        "run.device=cuda",
        "train.max_steps=8",
        "train.eval_every=3",
        "train.limit_val_batches=2",
    ]
    if name in ("encoder", "lora", "tagger"):
        job.append(write_stand_in(name))
    runner.run([*job, "run.pause_at=4"])
    assert_same_run(runner.run(job), runner.run([*job, "run.root=unbroken"]))
    assert "Resuming" in caplog.text


def test_the_encoder_learns_and_a_pipeline_gives_its_predictions(examples, cli):
    from transformers import pipeline

    run = runner.run(["experiment=encoder"])
    assert run["metrics"]["test/accuracy"] > 0.8
    assert cli("export", run["dir"], "--format", "huggingface", "--out", "tickets").status == 0
    text = "Where has the courier left my box?"
    [expected] = runner.load(run["dir"]).predict([{"text": text}])
    score = pytest.approx(expected["probabilities"]["delivery"], abs=1e-5)
    assert pipeline("text-classification", "tickets")(text) == [{"label": "delivery", "score": score}]


def test_the_adapter_learns_and_peft_loads_it(examples, cli):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    run = runner.run(["experiment=lora", "train.max_steps=5", "train.batch_size=2"])
    assert cli("export", run["dir"], "--format", "huggingface", "--out", "adapter").status == 0
    assert sum(path.stat().st_size for path in examples.glob("adapter/**/*.safetensors")) < 1e6
    model = AutoPeftModelForCausalLM.from_pretrained("adapter")
    tokens = AutoTokenizer.from_pretrained("adapter")("Customer: Is my order lost?\nTeam: delivery\n")["input_ids"]
    tokens = torch.tensor([tokens])
    adapted = model(tokens, labels=tokens)
    torch.testing.assert_close(adapted.logits, runner.load(run["dir"]).model.module(tokens).logits)
    with model.disable_adapter():
        assert adapted.loss < model(tokens, labels=tokens).loss - 0.3


def test_the_tagger_learns_on_buckets_and_tags_a_new_file(examples, cli):
    from transformers import pipeline

    run = runner.run(["experiment=tagger", "train.epochs=6"])
    assert min(run["metrics"]["val/news/f1"], run["metrics"]["val/chat/f1"]) > 0.7
    (examples / "new.txt").write_text("\n".join(["Rain", "reached", "Oslo", "on", "Friday"]))
    assert runner.load(run["dir"]).predict("new.txt") == [{"prediction": "O O B-PLACE O B-DATE"}]
    assert cli("export", run["dir"], "--format", "huggingface", "--out", "tags").status == 0
    found = pipeline("token-classification", "tags")("Rain reached Oslo on Friday")
    assert [(token["word"], token["entity"]) for token in found] == [("oslo", "B-PLACE"), ("friday", "B-DATE")]


def test_pretraining_learns_with_muon_and_a_cool_down_branches_from_it(examples):
    def look(run):
        groups = run.optimizers["main"].param_groups
        learning_rates[run.step] = sorted(group["lr"] for group in groups)

    write_shards()
    learning_rates = {}
    job = ["experiment=pretrain", "train.max_steps=40", "train.eval_every=10", "train.batch_size=8"]
    stable = runner.run([*job, "run.checkpoint.keep_every=20"])
    assert stable["metrics"]["test/loss"] < 0.6 * math.log(256)
    branch = [f"init.source={stable['dir']}", "init.step=20", "init.parts=all"]
    cooled = runner.run([*job, *branch, "scheduler=linear", "scheduler.lr.step_constant=20"], callbacks=[look])
    assert history(cooled)[:2] == history(stable)[:2]
    assert list(learning_rates) == list(range(21, 41))
    assert (learning_rates[21], learning_rates[31]) == ([0.01, 0.02], pytest.approx([0.005, 0.01]))


def test_a_phase_keeps_its_own_learning_rate_under_the_schedule(examples):
    learning_rates = []

    def look(run):
        learning_rates.append({name: optimizer.param_groups[0]["lr"] for name, optimizer in run.optimizers.items()})

    halving = ["scheduler=exponential", "scheduler.lr.unit=step", "scheduler.lr.gamma=0.5", "train.max_steps=2"]
    runner.run(["experiment=gan", *halving], callbacks=[look])
    assert learning_rates == [{"critic": 0.002, "generator": 0.001}, {"critic": 0.001, "generator": 0.0005}]


def test_a_hand_written_loop_resumes_exactly(examples):
    command = [sys.executable, "own_loop.py"]
    unbroken = subprocess.check_output(command, env=ENV, text=True)
    shutil.rmtree("outputs")
    kill_after_a_checkpoint(command, examples, "outputs/own_loop/step-*")
    assert subprocess.check_output(command, env=ENV, text=True) == unbroken
    assert float(unbroken.split()[1]) < 0.05
