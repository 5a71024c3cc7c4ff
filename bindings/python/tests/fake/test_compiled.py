"""Values through torch.compile and Triton, whose kernels do not run on the fake GPU."""

import torch
import triton
import triton.language as tl
from jobs import on_moonpool
from torch import nn


def masked(mask, layer, calls):
    calls += 1
    lengths, hidden = mask.sum(-1), layer(mask.float()).relu()
    if lengths.min() < mask.shape[1]:  # Dynamo breaks the graph here.
        hidden = hidden[:, : lengths.min()]
    return lengths * torch.tensor([1, 100], device="cuda"), hidden.argmax(-1), hidden.sum()


@on_moonpool()
def test_a_compiled_function_branches_on_its_data_and_changes_its_inputs():
    layer, calls = nn.Linear(64, 64, device="cuda"), torch.zeros((), device="cuda")
    for is_cached in False, True:
        torch.compiler.reset()
        function = torch.compile(masked)
        for length in 64, 5, 5, 64:
            mask = (torch.arange(64) < torch.tensor([[length], [64]])).cuda()
            lengths, choice, total = function(mask, layer, calls)
            assert lengths.tolist() == [length, 6400]
            assert choice.max() < length
            assert total.isfinite()
        assert calls.item() == 4 + 4 * is_cached


def selected(ids):
    places = (ids % 3 == 0).nonzero()
    return places * 2, torch.ones(ids.sum().item() + 1, device="cuda")


@on_moonpool()
def test_shapes_that_depend_on_values_within_a_graph_are_true():
    torch._dynamo.config.capture_dynamic_output_shape_ops = torch._dynamo.config.capture_scalar_outputs = True
    function = torch.compile(selected, fullgraph=True, dynamic=True)
    for count in 7, 20:
        torch.testing.assert_close(
            function(torch.arange(count, device="cuda")), selected(torch.arange(count)), check_device=False
        )


@on_moonpool()
def test_a_graph_that_is_replayed_gives_new_values():
    function = torch.compile(lambda position: position + 1, mode="reduce-overhead")
    position = torch.zeros(1, dtype=torch.long, device="cuda")
    for _ in range(6):
        position = function(position).clone()
    assert position.item() == 6
    assert torch.compile(lambda each: each + 1)(position.expand(2, 3)).tolist() == [[7] * 3] * 2


@on_moonpool()
def test_a_compiled_optimizer_counts_its_steps():
    layer = nn.Linear(64, 64, device="cuda")
    optimizer = torch.optim.Adam(layer.parameters())
    step = torch.compile(optimizer.step)
    for _ in range(3):
        layer(torch.ones(64, device="cuda")).sum().backward()
        step()
    assert optimizer.state[layer.bias]["step"].item() == 3


@triton.jit
def add_one(target):
    tl.atomic_add(target, 1)


@triton.jit
def count_kernel(ids, counts, size: tl.constexpr):
    target = counts + tl.load(ids + tl.arange(0, size))
    add_one(target)


@on_moonpool()
def test_what_a_triton_kernel_writes_is_a_guess_and_what_it_reads_stays_true():
    ids, counts = torch.arange(8, device="cuda"), torch.ones(8, dtype=torch.int32, device="cuda")
    count_kernel[(1,)](ids, counts, 8)
    assert torch.ops.moonpool_values.are_guesses([ids, counts]) == [False, True]
