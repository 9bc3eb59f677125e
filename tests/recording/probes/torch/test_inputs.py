"""The shapes and types that a model is called with, which tell one kind of step from another."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import opscope


class Takes(nn.Linear):
    def forward(self, *inputs):
        return None


def inputs_of(tmp_path, *inputs):
    model = Takes(1, 1)
    with opscope.profile(tmp_path / "run"):
        model(*inputs)
    store = opscope.load(tmp_path / "run").store
    ((number,),) = store.rows("SELECT detail FROM phases WHERE detail > 0")
    return store.dimensions.details[number].read()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool", "float8_e4m3fn", "uint16"])
def test_types_have_pythons_names(dtype, tmp_path):
    found = inputs_of(tmp_path, torch.empty(3, 5, dtype=getattr(torch, dtype)), torch.ones(()))
    assert (found["dims"], found["types"]) == ([[3, 5], []], [dtype, "float32"])
    assert "input_wants_gradient" not in found


def test_a_view_has_its_own_shape_and_gradient(tmp_path):
    found = inputs_of(tmp_path, torch.ones(4, 6, requires_grad=True).t()[1:])
    assert found["dims"] == [[5, 4]] and found["input_wants_gradient"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_tensor_without_one_shape_is_left_out(tmp_path):
    ragged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    assert inputs_of(tmp_path, ragged, torch.ones(2, 2).to_sparse())["dims"] == [[2, 2]]


def test_a_default_device_hides_no_input(tmp_path):
    with torch.device("cpu"):
        assert inputs_of(tmp_path, torch.ones(2, 7))["dims"] == [[2, 7]]


def test_a_mode_of_the_programs_sees_nothing_of_it(tmp_path):
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    model, tokens, large = Takes(1, 1), torch.ones(2, 9, dtype=torch.long), torch.ones(1 << 19)
    with opscope.profile(tmp_path / "run"), Watch():
        for _ in range(3):
            model(tokens, large)
    assert not seen
