"""A model on the fake GPU calls the operators that it calls on the CPU, with the same shapes and the same data.

`make test-torch` tries a sample of the architectures, and `make test-slow` the rest.
"""

import copy
import random

import pytest
import torch
from architectures import FIXED, VARYING
from jobs import run
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moonpool._fake.guesses import reads

# Code may do these on one device alone, without taking another path.
MOVES = {"to", "cpu", "cuda", "contiguous", "__get__", "detach", "as_tensor", "tensor"}
MATCHED_ON_HOST = {"detr"}  # What the host computes from a guess comes back as data.
SLOW_IMPORTS = ["transformers.modeling_utils", "torchvision"]
SAMPLE = {*random.Random(0).sample(sorted(FIXED), 6), *random.Random(0).sample(sorted(VARYING), 1)}


class Log(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls, self.results = [], []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if tensors and function.__name__ not in MOVES:
            self.calls.append((function.__name__, [tuple(each.shape) for each in tensors]))
            self.results.append([] if "empty" in function.__name__ else [each.detach().clone() for each in tensors])
        return result


def logged(model, method, inputs, device):
    model = copy.deepcopy(model).to(device).eval()
    arguments, keywords = tree_map_only(torch.Tensor, lambda each: each.to(device), inputs)
    with Log() as log:
        output = getattr(model, method)(*arguments, **keywords)
    output = output.to_tuple() if hasattr(output, "to_tuple") else output
    ends = [each.sum() for each in tree_leaves(output) if isinstance(each, torch.Tensor) and each.requires_grad]
    if ends:
        sum(ends).backward()
    return log, [parameter.grad is not None for parameter in model.parameters()]


def compare(name):
    torch.manual_seed(0)
    torch.cuda.init()
    guessed = []
    reads.watch(guessed.append)
    model, method, *inputs = (FIXED | VARYING)[name]()
    (cpu, cpu_gradients), (fake, fake_gradients) = (logged(model, method, inputs, each) for each in ("cpu", "cuda"))
    shapes = [guess for guess in guessed if guess["decides"] in ("shape", "selection", "part")]
    if name in VARYING:
        assert shapes
        assert {call for call, _ in fake.calls} >= {call for call, _ in cpu.calls}
        return
    for at, (ours, theirs) in enumerate(zip(fake.calls, cpu.calls, strict=False)):
        assert ours == theirs, f"{fake.calls[at - 3 : at + 2]} is not {cpu.calls[at - 3 : at + 2]}"
    assert (len(fake.calls), fake_gradients) == (len(cpu.calls), cpu_gradients)
    is_past_guess = False
    for call, ours, theirs in zip(fake.calls, fake.results, cpu.results, strict=True):
        for our, their in zip(ours, theirs, strict=False):
            if our.is_cuda and torch.ops.moonpool_values.are_guesses([our])[0]:
                assert not our.isnan().any(), call
                is_past_guess = True
            elif not (is_past_guess and name in MATCHED_ON_HOST):
                torch.testing.assert_close(our.cpu(), their, equal_nan=True, atol=1e-3, rtol=1e-3, msg=str(call))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in FIXED | VARYING]
)
def test_a_model_takes_the_path_that_it_takes_on_the_cpu(name):
    run(compare, "default", card_mib=8192, options={"name": name})
