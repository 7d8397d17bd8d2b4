import csv
from pathlib import Path

import numpy as np
import pytest

from runner.errors import RunError, UsageError
from runner.model.stored import load


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_a_classifier_gives_label_names_and_probabilities(job, table, tmp_path):
    predictor = load(job(table()).train(60).save(tmp_path / "run"))
    rows = predictor.predict([{"colour": "blue", "x": 0.3}, {"x": None, "colour": "red"}, {"x": 1, "colour": "pink"}])
    assert [row["prediction"] for row in rows[:2]] == ["c", "a"]
    assert all(list(row["probabilities"]) == ["a", "b", "c"] for row in rows)
    assert [sum(row["probabilities"].values()) for row in rows] == pytest.approx([1, 1, 1])
    assert predictor.predict([]) == []


def test_one_sigmoid_output_gives_both_labels_probabilities(job, table, tmp_path):
    layers = [{"layer": "Linear", "out_features": 32}, "Linear", "Sigmoid"]
    predictor = load(job(table("flag"), layers, "BCELoss").train(60).save(tmp_path / "run"))
    low, high = predictor.predict([{"x": -2, "colour": "red"}, {"x": 2, "colour": "red"}])
    assert (low["prediction"], high["prediction"]) == ("no", "yes")
    assert high["probabilities"]["yes"] > 0.9


def test_a_number_comes_in_its_own_units(job, table, tmp_path):
    predictor = load(job(table("price")).train(100).save(tmp_path / "run"))
    assert predictor.predict([{"x": 1, "colour": "blue"}]) == [{"prediction": pytest.approx(5200, abs=25)}]


@pytest.mark.parametrize(("name", "hparams"), [("mlp", {"batch_norm": True}), ("text", {"width": 16})])
def test_a_rows_prediction_has_the_same_bits_in_any_batch(job, table, tmp_path, name, hparams):
    data = table(text=True)
    predictor, rows = load(job(data, name, **hparams).train(3).save(tmp_path / "run")), read(data["path"])
    whole = predictor.predict(data["path"])
    for part in slice(1), slice(299, None), slice(7, 136), slice(None, None, -1):
        assert predictor.predict(rows[part]) == whole[part]


def test_the_csv_keeps_the_inputs_rows_and_columns(job, table, tmp_path):
    predictor = load(job(table()).train(60).save(tmp_path / "run"))
    source, out = tmp_path / "new.csv", tmp_path / "deep" / "out.csv"
    source.write_text("id,prediction,colour,x\n007,=1+1,green,-0.50\n008,old,red,NA\n")
    assert predictor.write_predictions(source, out) == 2
    first, second = read(out)
    expected = {"id": "007", "input_prediction": "'=1+1", "colour": "green", "x": "-0.50", "prediction": "b"}
    assert list(first.items())[:5] == list(expected.items())
    assert list(first)[5:] == ["probability_a", "probability_b", "probability_c"]
    assert float(second["probability_a"]) == pytest.approx(predictor.predict(source)[1]["probabilities"]["a"])


def test_the_input_is_never_overwritten(job, table, tmp_path):
    data = table()
    predictor, source = load(job(data).save(tmp_path / "run")), Path(data["path"])
    before = source.read_bytes()
    (tmp_path / "link.csv").symlink_to(source)
    for out, message in (source, "also an input"), (tmp_path / "link.csv", "also an input"), (tmp_path, "a directory"):
        with pytest.raises(UsageError, match=message):
            predictor.write_predictions(source, out)
    with pytest.raises(RunError, match="Cannot write"):
        predictor.write_predictions(source, source / "out.csv")
    assert source.read_bytes() == before


def test_a_gpt_continues_each_prompt_whatever_the_others(job, text_data, tmp_path):
    predictor = load(job(text_data, "gpt", width=32, depth=1).train(120).save(tmp_path / "run"))
    (tmp_path / "prompts.txt").write_text("§ the\nthe quick br\n")
    predictor.write_predictions(tmp_path / "prompts.txt", tmp_path / "out.csv")
    [alone] = predictor.predict(["the quick br"])
    assert alone["prediction"].startswith("own")
    assert read(tmp_path / "out.csv")[1] == {"text": "the quick br", **alone}


def test_raw_integer_arrays_with_several_outputs_are_predicted(job, tmp_path):
    ids = np.random.default_rng(0).integers(9, size=(50, 4))
    np.savez(tmp_path / "data.npz", x=ids, y=ids[:, :2] + 0.5)
    np.save(tmp_path / "new.npy", ids[:3])
    data = {"kind": "arrays", "path": str(tmp_path / "data.npz"), "input": "x", "target": "y", "input_type": "raw"}
    layers = [{"layer": "Embedding", "num_embeddings": 9, "embedding_dim": 3}, "Flatten", "Linear"]
    predictor = load(job(data, layers).save(tmp_path / "run"))
    predictor.write_predictions(tmp_path / "new.npy", tmp_path / "out.csv")
    written = [[float(row[f"prediction_{index}"]) for index in (0, 1)] for row in read(tmp_path / "out.csv")]
    assert written == [row["prediction"] for row in predictor.predict(ids[:3])]


def test_nan_output_raises_instead_of_giving_a_label(job, table, tmp_path):
    broken = job(table())
    broken.module.layers.head.bias.data[0] = float("nan")
    with pytest.raises(RunError, match="NaN or infinity for 1 rows"):
        load(broken.save(tmp_path / "run")).predict([{"x": 1, "colour": "red"}])
