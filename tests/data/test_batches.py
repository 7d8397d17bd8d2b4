import pytest
import torch

from runner.data.batches import BatchBuilder, LabelField, RawField, TokenField
from runner.errors import UsageError

ROWS = [{"ids": [5, 6, 2]}, {"ids": [7, 2]}]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[5, 6, 2], [7, 2, 0]]),
        ({"left_pad": True}, [[5, 6, 2], [0, 7, 2]]),
        ({"eos": 2, "move_eos_to_front": True}, [[2, 5, 6], [2, 7, 0]]),
        ({"eos": 2, "move_eos_to_front": True, "left_pad": True}, [[2, 5, 6], [0, 2, 7]]),
    ],
)
def test_tokens_are_padded_to_the_longest_row(options, expected):
    assert BatchBuilder({"ids": TokenField(**options)})(ROWS)["ids"].tolist() == expected


def test_a_mask_covers_real_tokens_that_equal_the_pad():
    batch = BatchBuilder({"ids": TokenField(left_pad=True, mask=True, lengths=True)})([{"ids": [0, 3]}, {"ids": [0]}])
    assert batch["ids_mask"].tolist() == [[True, True], [False, True]]
    assert batch["ids_lengths"].tolist() == [2, 1]


def test_empty_rows_keep_the_integer_dtype():
    assert TokenField().batch([[], []]).dtype == torch.int64
    assert TokenField(eos=2, move_eos_to_front=True).batch([[], [4, 2]]).tolist() == [[0, 0], [2, 4]]


def test_labels_are_int64_or_float32_and_other_keys_stay_lists():
    build = BatchBuilder({"a": LabelField(), "b": LabelField(), "c": RawField()})
    batch = build([{"a": 1, "b": 1, "c": 1, "d": "x"}, {"a": 0, "b": 0.5, "c": 2, "d": "y"}])
    assert (batch["a"].dtype, batch["b"].dtype) == (torch.int64, torch.float32)
    assert (batch["b"].tolist(), batch["c"], batch["d"]) == ([1, 0.5], [1, 2], ["x", "y"])


def test_a_bad_example_is_named_by_key_and_row():
    with pytest.raises(UsageError, match=r"Row 1 .* 'ids'"):
        BatchBuilder({"ids": TokenField()})([{"ids": [1]}, {}])
    with pytest.raises(UsageError, match=r"'ids'.* row 0 ends in 3"):
        BatchBuilder({"ids": TokenField(eos=2, move_eos_to_front=True)})([{"ids": [3]}])


def test_a_fields_class_in_place_of_a_field_is_refused():
    with pytest.raises(TypeError, match="'ids' needs a field"):
        BatchBuilder({"ids": TokenField})
