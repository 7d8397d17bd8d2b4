import pytest
import torch

from runner.data.schema import UNSEEN
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, read_inputs
from runner.errors import UsageError

TEXT = "".join(map(chr, range(0x400, 0x400 + 90))) * 2 + "ЀЁЂЃЄЅІЇЈЉ" + "ЀЁ!ЃЄЅІЇЈЉ"


def load(tmp_path, context=4):
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    options = parse_data({"kind": "text", "path": str(tmp_path / "a.txt"), "context": context})
    return load_data(options), options


def batch(split, bits=0):
    windows = torch.as_tensor(split.rows["text"])
    return split.transform({"text": windows}, torch.full((len(windows),), bits))


def test_training_windows_start_at_any_offset_and_predict_the_next_character(tmp_path):
    data, _ = load(tmp_path)
    ids = data.schema.encode_text(TEXT)
    for bits in range(8):
        rows, start = batch(data.train, bits), 4 + bits % 4
        assert rows["text"][1].tolist() == ids[start : start + 4]
        assert rows["target"][1].tolist() == ids[start + 1 : start + 5]


def test_the_files_end_is_held_out_and_not_fitted(tmp_path):
    data, _ = load(tmp_path)
    assert batch(data.val, 3)["text"].flatten().tolist() == data.schema.encode_text(TEXT[180:188])
    assert batch(data.test)["target"][0].tolist() == [2, UNSEEN, 4, 5]
    assert "(!)" in data.warnings[0]


def test_a_prompt_is_its_last_characters(tmp_path):
    data, options = load(tmp_path)
    assert read_inputs([TEXT[:6]], data.schema, options)[0].rows["text"].tolist() == [[3, 4, 5, 6]]


def test_a_text_too_short_for_the_context_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"data.context: The val part .* 10 characters, and needs 33"):
        load(tmp_path, context=32)
