"""`export --format huggingface`: what transformers and peft load from the folder gives runner's own predictions."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import runner
from runner.errors import RunError, UsageError
from runner.model.stored import export
from tests.runs import ENV, weights
from tests.state.test_mounts import refuse_renames

LOADS_ADAPTERS = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
"""Without peft's loader, transformers 5.12 gives wrong predictions for a classifier's adapter."""
WORDS = ["red", "green", "blue", "fish", "bird"]
LABELS = ["ant", "bee", "cow"]
TEXTS = ["red fish", "blue bird green", "green"]
AUTO = "transformers.AutoModelForSequenceClassification.from_pretrained"
TABLE = ["data=table", "data.path=rows.csv", "data.fields=[{column:text,type:raw}]"]
CLASSES = [*TABLE, "data.target=label", "data.ignore=[price,flag]"]
PRICES = [*TABLE, "data.target=price", "data.ignore=[label,flag]"]
TOKENIZED = ["data=custom", "data.train._target_=subjects.tokenized"]
COLLATED = ["data=custom", "data.train._target_=subjects.rows"]


@pytest.fixture(autouse=True)
def _tiny_models(project):
    shutil.copy(Path(__file__).with_name("subjects.py"), project)
    lines = [f"{WORDS[n % 5]} {WORDS[n % 3]},{LABELS[n % 3]},{1000 + 37.5 * n},{'yn'[n % 2]}" for n in range(24)]
    Path("rows.csv").write_text("\n".join(["text,label,price,flag", *lines]))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer({token: code for code, token in enumerate(vocabulary)}).save_pretrained("bert")
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.BertConfig(**sizes, intermediate_size=8, max_position_embeddings=16, initializer_range=0.5)
    transformers.BertModel(config).save_pretrained("bert")
    config = transformers.GPT2Config(**sizes, n_positions=16, bos_token_id=2, eos_token_id=3)
    transformers.GPT2Model(config).save_pretrained("gpt")


def train(target, *overrides):
    job = ["model=custom", f"model._target_={target}", "train.max_steps=2", "train.batch_size=8", "optimizer.lr=0.02"]
    return runner.run([*job, *overrides])["dir"]


def exported(target, *overrides):
    export(run := train(target, *overrides), "out", format="huggingface")
    return run


def predictions(run):
    """Each row has its text, and also its tokens for a job whose dataset tokenizes."""
    tokens = AutoTokenizer.from_pretrained("bert")(TEXTS, padding=True, return_token_type_ids=False)
    rows = [{"text": text, **{key: tokens[key][row] for key in tokens}} for row, text in enumerate(TEXTS)]
    return runner.load(run).predict(rows)


def loaded_adapters():
    """As the manual loads it, and as transformers does by itself."""
    config = AutoConfig.from_pretrained("out/base")
    base = AutoModelForSequenceClassification.from_pretrained("bert", config=config)
    yield PeftModel.from_pretrained(base, "out").merge_and_unload()
    if LOADS_ADAPTERS:
        yield AutoModelForSequenceClassification.from_pretrained("out", config=AutoConfig.from_pretrained("out/base"))


def assert_same_probabilities(run, model="out", **options):
    scores = pipeline("text-classification", model, top_k=None, **options)(TEXTS)
    expected = [row["probabilities"] for row in predictions(run)]
    assert expected[0] != pytest.approx(expected[1], abs=1e-4)
    for row, probabilities in zip(scores, expected, strict=True):
        assert {item["label"]: item["score"] for item in row} == pytest.approx(probabilities, abs=1e-5)


def logits(model):
    tokens = AutoTokenizer.from_pretrained("out")(TEXTS, padding=True, return_tensors="pt")
    return model.eval()(**tokens).logits.detach()


def assert_same_classifier(model, run):
    expected = torch.tensor([list(row["probabilities"].values()) for row in predictions(run)])
    torch.testing.assert_close(logits(model).softmax(-1), expected)


def warnings(caplog):
    ours = [record for record in caplog.records if record.name.startswith("runner.model.huggingface")]
    return "\n".join(record.getMessage() for record in ours if record.levelname == "WARNING")


@pytest.mark.parametrize(
    "job",
    [
        ["subjects.Wrapper", *CLASSES],
        ["subjects.LogSoftmax", *CLASSES, "loss=NLLLoss"],
        ["subjects.classifier", *COLLATED, "+data.collate._target_=subjects.Collate"],
        ["subjects.classifier", *COLLATED, "+data.collate._target_=subjects.collate"],
        ["subjects.classifier", "data=custom", "data.train._target_=subjects.Tokenized"],
        ["subjects.Unpadded", *CLASSES, "data.fields=[{column:text,type:subjects.Tokens}]"],
    ],
    ids=["module", "log-softmax", "collate object", "collate function", "dataset", "field"],
)
def test_a_pipeline_gives_runners_predictions_with_the_users_own_tokenizer(job, caplog):
    assert_same_probabilities(exported(*job))
    assert "mine" in AutoTokenizer.from_pretrained("out").get_vocab()
    assert not warnings(caplog)


def test_a_tokenizer_that_only_the_config_holds_is_found():
    node = "{_target_:transformers.AutoTokenizer.from_pretrained,_args_:[bert],model_max_length:11}"
    exported("subjects.classifier", *TOKENIZED, f"+data.train.tokenizer={node}")
    assert AutoTokenizer.from_pretrained("out").model_max_length == 11


def test_from_pretrained_as_the_target_gets_the_tokenizer_of_its_name():
    assert_same_probabilities(exported(AUTO, "+model._args_=[bert]", "+model.num_labels=3", *TOKENIZED))


def test_a_head_that_was_trained_before_is_replaced_only_on_request():
    names = {0: "no", 1: "yes"}
    AutoModelForSequenceClassification.from_pretrained("bert", id2label=names).save_pretrained("tuned")
    job = [AUTO, "+model.pretrained_model_name_or_path=tuned", *TOKENIZED]
    with pytest.raises(UsageError, match="num_labels=3, and with ignore_mismatched_sizes=true"):
        train(*job)
    assert weights(train(*job, "+model.num_labels=3", "+model.ignore_mismatched_sizes=true"))[
        "classifier.bias"
    ].shape == (3,)


def test_numbered_classes_keep_the_names_that_the_model_was_given():
    AutoModelForSequenceClassification.from_pretrained("bert", id2label=dict(enumerate("xyz"))).save_pretrained("tuned")
    exported(AUTO, "+model._args_=[tuned]", "data=custom", "data.train._target_=subjects.numbered")
    assert AutoConfig.from_pretrained("out").id2label == dict(enumerate("xyz"))


def test_a_taggers_labels_are_the_datas_classes():
    task = ["task=custom", "task._target_=subjects.tagging", "data.classes=[O,B,I]", "data.target_type=raw"]
    model = ["transformers.AutoModelForTokenClassification.from_pretrained", "+model._args_=[bert]"]
    exported(*model, "+model.num_labels=3", "data=custom", "data.train._target_=subjects.tagged", *task)
    assert AutoConfig.from_pretrained("out").label2id == {"O": 0, "B": 1, "I": 2}


def test_several_labels_of_a_row_each_get_their_own_probability_and_anyone_can_read_the_files():
    data = ["data=custom", "data.train._target_=subjects.multi_hot", "loss=BCEWithLogitsLoss"]
    exported(AUTO, "+model._args_=[bert]", "+model.num_labels=3", *data)
    assert AutoConfig.from_pretrained("out").problem_type == "multi_label_classification"
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1


@pytest.mark.parametrize(
    ("targets", "ignored", "key"), [("[b,a]", "[x,y]", "probabilities"), ("[y,x]", "[a,b]", "prediction")]
)
def test_several_targets_name_the_outputs(targets, ignored, key):
    lines = [f"{WORDS[n % 5]} {WORDS[n % 3]},{n % 2},{n % 3 // 2},{n / 7},{1000 + n / 3}" for n in range(24)]
    Path("rows.csv").write_text("\n".join(["text,a,b,x,y", *lines]))
    run = exported("subjects.Wrapper", *TABLE, f"data.target={targets}", f"data.ignore={ignored}")
    answers = pipeline("text-classification", "out", top_k=None)(TEXTS)
    for answer, row in zip(answers, predictions(run), strict=True):
        assert {item["label"]: item["score"] for item in answer} == pytest.approx(row[key], rel=1e-4)


def test_a_folder_without_its_format_is_refused(cli):
    assert "--format huggingface" in cli("export", train("subjects.classifier", *TOKENIZED), "--out", "out/").err


def test_a_single_logit_is_named_after_the_second_label():
    run = exported(
        "subjects.Wrapper", *TABLE, "data.target=flag", "data.ignore=[label,price]", "loss=BCEWithLogitsLoss"
    )
    expected = [{"label": "y", "score": pytest.approx(row["probabilities"]["y"], abs=1e-5)} for row in predictions(run)]
    assert pipeline("text-classification", "out")(TEXTS) == expected


@pytest.mark.parametrize("adapted", [False, True])
def test_a_regression_comes_in_the_targets_own_units(adapted, caplog):
    run = exported("subjects.Wrapper", *PRICES, f"+model.adapted={adapted}")
    expected = pytest.approx([row["prediction"] for row in predictions(run)], rel=1e-5)
    for model in loaded_adapters() if adapted else ["out"]:
        assert [row["score"] for row in pipeline("text-classification", model, tokenizer="out")(TEXTS)] == expected
    assert not warnings(caplog)


def test_a_head_without_a_bias_has_its_scaling_in_the_config(caplog):
    run = exported("subjects.Wrapper", *PRICES, "+model.pretrained=gpt")
    model = AutoModelForSequenceClassification.from_pretrained("out")
    values = logits(model)[:, 0] * model.config.target_scale[0] + model.config.target_center[0]
    assert values.tolist() == pytest.approx([row["prediction"] for row in predictions(run)], rel=1e-5)
    assert "cannot undo the scaling of 'price'" in warnings(caplog)


@pytest.mark.parametrize(
    "model",
    [
        ["subjects.lora"],
        ["subjects.lora", "run.checkpoint.frozen=once"],
        ["subjects.lora", "+model.change=prompt"],
        [
            "peft.get_peft_model",
            f"+model.model={{_target_:{AUTO},_args_:[bert],num_labels:3}}",
            "+model.peft_config={_target_:peft.LoraConfig,task_type:SEQ_CLS}",
        ],
    ],
    ids=["function", "frozen once", "prompt tuning", "config"],
)
def test_an_adapter_is_written_as_peft_writes_it(model, caplog):
    run = exported(*model, *TOKENIZED)
    assert [path.name for path in Path("out").rglob("*.safetensors")] == ["adapter_model.safetensors"]
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == "bert"
    base = AutoModelForSequenceClassification.from_pretrained("bert", config=AutoConfig.from_pretrained("out/base"))
    assert_same_classifier(PeftModel.from_pretrained(base, "out"), run)
    assert base.config.id2label == dict(enumerate(LABELS))
    assert not warnings(caplog)


@pytest.mark.parametrize("change", ["null", "add_adapter"])
def test_a_pipeline_takes_an_adapter_with_its_bases_config(change):
    if change == "add_adapter" and not LOADS_ADAPTERS:
        pytest.skip("the export is refused, since this transformers would lose the head")
    run = exported("subjects.lora", f"+model.change={change}", *TOKENIZED)
    for model in loaded_adapters():
        assert_same_probabilities(run, model, tokenizer="out")


def test_a_named_adapter_has_a_subfolder():
    run = exported("subjects.lora", "+model.adapter=mine", *TOKENIZED)
    base = AutoModelForSequenceClassification.from_pretrained("bert", num_labels=3)
    assert_same_classifier(PeftModel.from_pretrained(base, "out/mine"), run)


@pytest.mark.parametrize("change", ["trained norm", "resized", "no source"])
def test_a_base_that_its_source_does_not_give_back_is_written_too(change, caplog):
    job = ["data=custom", "data.train._target_=subjects.Tokenized"]
    run = exported("subjects.lora", f"+model.change='{change}'", *job)
    assert "The adapter alone is not enough" in warnings(caplog)
    assert_same_classifier(AutoPeftModelForSequenceClassification.from_pretrained("out"), run)
    if LOADS_ADAPTERS:
        assert_same_probabilities(run)


def test_an_adapter_on_a_plain_module_comes_with_the_modules_weights():
    Path("numbers.csv").write_text("\n".join(["x,y", *(f"{n / 7},{'ab'[n % 2]}" for n in range(24))]))
    run = exported("subjects.plain_lora", "data=table", "data.path=numbers.csv", "data.target=y")
    assert len(load_file("out/adapter_model.safetensors")) == 2
    torch.testing.assert_close(load_file("out/other_weights.safetensors"), weights(run, "best"), rtol=0, atol=0)


def test_weights_outside_the_pretrained_model_are_kept_and_named(caplog):
    run = exported("subjects.OwnHead", *CLASSES)
    assert "will not load head.weight, head.bias" in warnings(caplog)
    assert "does not return the logits of BertModel" in warnings(caplog)
    head, tokens = load_file("out/other_weights.safetensors"), AutoTokenizer.from_pretrained("out")(TEXTS[0])
    pooled = transformers.AutoModel.from_pretrained("out")(torch.tensor([tokens["input_ids"]])).pooler_output
    probabilities = (pooled @ head["head.weight"].T + head["head.bias"]).softmax(-1)[0]
    assert probabilities.tolist() == pytest.approx(list(predictions(run)[0]["probabilities"].values()), abs=1e-5)


def test_several_pretrained_models_get_a_folder_each():
    trained = weights(exported("subjects.OwnHead", "+model.towers=2", *CLASSES), "best")
    for tower in "towers.0", "towers.1":
        pooler = transformers.AutoModel.from_pretrained(f"out/{tower}").pooler.dense.weight
        assert torch.equal(pooler, trained[f"{tower}.pooler.dense.weight"])
        assert "mine" in AutoTokenizer.from_pretrained(f"out/{tower}").get_vocab()


def test_a_forward_that_changes_the_logits_gets_a_warning(caplog):
    exported("subjects.Cooled", *CLASSES)
    assert "does not return the logits of BertForSequenceClassification as they are" in warnings(caplog)
    assert AutoConfig.from_pretrained("out").id2label == dict(enumerate(LABELS))


def test_runners_own_vocabulary_gets_no_tokenizer_by_the_models_name(caplog):
    exported("subjects.Unpadded", *CLASSES, "data.fields=[{column:text,type:text}]")
    assert "runner itself encoded the inputs ['text']" in warnings(caplog)
    assert not Path("out/tokenizer.json").exists()


def test_a_name_without_a_tokenizer_gives_no_empty_one(caplog):
    exported(AUTO, "+model._args_=[gpt]", "+model.num_labels=3", *TOKENIZED)
    assert "No tokenizer was found" in warnings(caplog)
    assert not Path("out/tokenizer_config.json").exists()


def test_an_export_is_a_source_without_its_run_and_its_training_file(cli):
    export(train("subjects.classifier", *TOKENIZED), "model.safetensors")
    shutil.rmtree("outputs")
    Path("rows.csv").unlink()
    command = ["export", "model.safetensors", "--format", "huggingface", "--out", "out"]
    assert "--trust-code" in cli(*command).err
    done = cli(*command, "--trust-code")
    assert done.status == 0
    assert "data.train: cannot be built to look for a tokenizer" in done.err
    tokens = AutoTokenizer.from_pretrained("out")(TEXTS[0], return_token_type_ids=False)
    (expected,) = runner.load("model.safetensors", trust_code=True).predict([dict(tokens)])
    label = expected["prediction"]
    score = pytest.approx(expected["probabilities"][label], abs=1e-5)
    assert pipeline("text-classification", "out")(TEXTS[0]) == [{"label": label, "score": score}]


@pytest.mark.parametrize(
    ("target", "problem"),
    [("subjects.replaced_head", "classifier.0.weight.* would be lost"), ("subjects.shortened", "would be added")],
)
def test_a_model_that_from_pretrained_would_not_give_back_is_refused(target, problem, project):
    with pytest.raises(UsageError, match=problem):
        exported(target, *TOKENIZED)
    assert not list(project.glob("*out"))
    assert not list(project.glob(".*.partial"))


def test_only_a_new_or_an_empty_folder_is_written(cli):
    command = ["export", train("subjects.Wrapper", *CLASSES), "--format", "huggingface", "--out"]
    before = {path: path.read_bytes() for path in (*Path("bert").iterdir(), Path("rows.csv"))}
    for out, problem in ("bert", "is not empty"), ("rows.csv", "is a file"):
        done = cli(*command, out)
        assert (done.status, f"--out: {out} {problem}" in done.err) == (2, True)
    assert {path: path.read_bytes() for path in before} == before
    Path("empty").mkdir()
    for out in "empty", "new/nested":
        assert cli(*command, out).status == 0
        assert Path(out, "model.safetensors").is_file()


def test_a_full_disk_leaves_no_folder(project, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    run, before = train("subjects.Wrapper", *CLASSES), set(project.iterdir())
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fail)
    with pytest.raises(RunError, match="Free some space"):
        export(run, "out", format="huggingface")
    assert set(project.iterdir()) == before


def test_a_mount_that_cannot_rename_a_directory_gets_the_same_files_or_none(project, monkeypatch):
    run = train("subjects.Wrapper", *CLASSES)
    export(run, "expected", format="huggingface")
    refuse_renames(monkeypatch, errno.EMFILE)
    export(run, "out", format="huggingface")
    expected, found = ({path.name: path.read_bytes() for path in Path(out).iterdir()} for out in ("expected", "out"))
    assert found == expected
    before = set(project.iterdir())
    refuse_renames(monkeypatch, errno.ENOSPC, lambda source: Path(source).name == "config.json")
    with pytest.raises(RunError, match="Free some space"):
        export(run, "full", format="huggingface")
    assert set(project.iterdir()) == before


def test_another_model_is_refused_without_importing_transformers():
    run = runner.run(["train.max_steps=1"])["dir"]
    script = (
        "import sys; from runner.cli.main import main; "
        f"status = main(['export', {str(run)!r}, '--format', 'huggingface', '--out', 'out']); "
        "print(status, {'transformers', 'peft'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], env=ENV, capture_output=True, text=True)
    assert done.stdout == "2 set()\n"
    assert "holds no model from transformers or peft" in done.stderr
    assert not Path("out").exists()
