import pytest
import torch
from torch import nn

from runner.errors import UsageError
from runner.spec.losses import LossSpec

OUTPUT, TARGET = torch.tensor([[1.0, 2.0], [0.5, 0.1]]), torch.tensor([1, 0])


@pytest.mark.parametrize(
    "raw",
    [
        {"loss_fn": "CrossEntropyLoss", "size_average": None},
        {"_target_": "torch.nn.CrossEntropyLoss"},
        {"_target_": "torch.nn.modules.loss.CrossEntropyLoss"},
        {"_target_": "torch.nn.functional.cross_entropy"},
    ],
)
def test_each_spelling_builds_the_loss_with_weights_that_follow_the_module(raw):
    spec = LossSpec.from_dict(raw | {"weight": [1, 3]})
    expected = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 3.0]))(OUTPUT, TARGET)
    assert spec.build()(OUTPUT, TARGET) == expected
    torch.testing.assert_close(spec.build().double()(OUTPUT.double(), TARGET).float(), expected)
    assert LossSpec.from_json(spec.to_json()) == LossSpec.from_fate(spec.to_fate()) == spec


def test_a_name_is_enough_and_one_number_can_be_a_weight():
    assert isinstance(LossSpec.from_dict("MSELoss").build(), nn.MSELoss)
    assert LossSpec.from_dict({"loss_fn": "BCEWithLogitsLoss", "pos_weight": 3}).build().pos_weight == 3


@pytest.mark.parametrize("key", ["module_name", "loss_module_name"])
def test_a_custom_fate_loss_is_user_code(key):
    spec = LossSpec.from_fate({"loss_fn": "CustLoss", key: "focal.py", "class_name": "Focal", "param": {"gamma": 2}})
    assert spec.to_dict() == {"_target_": "focal.Focal", "gamma": 2}
    assert spec.named_code() == ["focal.Focal"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("CrossEntropy", "Did you mean 'CrossEntropyLoss'"),
        ("Linear", "no loss 'Linear'"),
        ({"reduction": "mean"}, "needs either"),
        ({"loss_fn": "MSELoss", "reduction": "average"}, r"loss\.reduction"),
        ({"loss_fn": "CrossEntropyLoss", "label_smoothing": 2}, r"loss\.label_smoothing: must be from 0 to 1"),
        ({"loss_fn": "CrossEntropyLoss", "weights": [1]}, "Did you mean 'weight'"),
        ({"loss_fn": "CrossEntropyLoss", "weight": "balanced"}, r"loss\.weight: expected a number"),
    ],
)
def test_a_mistake_gives_its_key(raw, message):
    with pytest.raises(UsageError, match=message):
        LossSpec.from_dict(raw)


def test_arguments_without_a_name_are_for_the_default_loss():
    assert LossSpec.from_dict({"delta": 2}, default="HuberLoss") == LossSpec("HuberLoss", {"delta": 2})
    assert LossSpec.from_dict("torch.nn.L1Loss", default="HuberLoss") == LossSpec("L1Loss")
