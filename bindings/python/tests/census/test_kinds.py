"""Live bytes by kind and by owner, against arithmetic."""

import gc
import sys
import weakref
from pathlib import Path

import pytest
import torch
from jobs import MIB, alloc, is_moonpool, on_moonpool, run, why
from torch import nn

SLOW_IMPORTS = ("transformers.models.gpt2.modeling_gpt2",)

WIDTH, LAYERS, BATCH_MIB = 2048, 8, 40
LAYER_MIB = WIDTH * WIDTH * 4 / MIB


def in_mib(answer, *kinds):
    return [answer["kinds"][kind] / MIB for kind in kinds]


def run_out():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        alloc(1 << 20)
    return why() | {"message": str(caught.value)}


def stop_after_forward(frozen=0, dtype="float32", masters=False, autocast=False):
    """The second step's activations are live, beside the first one's gradients."""
    if not is_moonpool():
        torch.cuda.memory._record_memory_history(stacks="python")
    dtype = getattr(torch, dtype)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="cuda", dtype=dtype) for _ in range(LAYERS)))
    model[:frozen].requires_grad_(False)
    trained = [p for p in model.parameters() if p.requires_grad]
    updated = [p.detach().float().requires_grad_() for p in trained] if masters else trained
    optimizer = torch.optim.AdamW(updated)

    def forward():
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            return model(torch.empty(BATCH_MIB * MIB // (4 * WIDTH), WIDTH, device="cuda", dtype=dtype))

    forward().sum().backward()
    for master, parameter in zip(updated, trained, strict=True) if masters else ():
        master.grad, parameter.grad = parameter.grad.float(), None
    optimizer.step()
    return forward(), run_out()


def kinds_after_forward(**options):
    return stop_after_forward(**options)[1]


WEIGHTS = LAYERS * LAYER_MIB
SET_UPS = {
    "full precision": ({}, [WEIGHTS, WEIGHTS, 2 * WEIGHTS, (LAYERS + 1) * BATCH_MIB]),
    "frozen weights": ({"frozen": 6}, [WEIGHTS, 2 * LAYER_MIB, 4 * LAYER_MIB, 3 * BATCH_MIB]),
    # Each layer but the first keeps a copy of its weight, for its input's gradient.
    "autocast": (
        {"autocast": True},
        [WEIGHTS, WEIGHTS, 2 * WEIGHTS, ((LAYERS + 1) * BATCH_MIB + (LAYERS - 1) * LAYER_MIB) / 2],
    ),
    "master weights": (
        {"dtype": "bfloat16", "masters": True},
        [WEIGHTS / 2, WEIGHTS, 3 * WEIGHTS, (LAYERS + 1) * BATCH_MIB / 2],
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_kinds_agree_with_arithmetic(name):
    options, expected = SET_UPS[name]
    answer = run(kinds_after_forward, "default", 4096, options, MOONPOOL_OUT="none")
    assert in_mib(answer, "parameters", "gradients", "optimizer", "activations") == pytest.approx(expected, rel=0.02)
    assert sum(answer["kinds"].values()) == answer["parts"]["live_bytes"] and not answer["kinds_inferred"]
    assert f"parameters {expected[0]:.2f} MiB" in answer["message"] and "in step 2" in answer["message"]


@pytest.mark.parametrize("name", ["full precision", "frozen weights", "autocast"])
def test_kinds_are_inferred_from_a_file_of_pytorchs(name):
    options, expected = SET_UPS[name]
    answer = run(kinds_after_forward, None, 4096, options)
    assert in_mib(answer, "parameters", "gradients", "optimizer", "activations") == pytest.approx(expected, rel=0.02)
    assert answer["kinds_inferred"] and answer["step"] == 1


@on_moonpool(card_mib=8192, MOONPOOL_OUT="none")
def test_bytes_are_given_by_module_and_package_down_to_the_users_line():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=4, vocab_size=1000, use_cache=False))
    output = model(torch.zeros(8, 1024, dtype=torch.long, device="cuda"))
    answer = run_out()
    # The four layers' GELUs keep five tensors of four times the width, and a product keeps its input.
    modules = {module["name"]: module["bytes"] for module in answer["modules"]}
    assert modules["NewGELUActivation"] == 4 * 4 * (8 * 1024 * 4 * 768 * 4) and "GPT2Attention" in modules
    assert answer["packages"][0]["name"] == "transformers" and answer["packages"][0]["site"].startswith(
        "test_kinds.py:"
    )
    assert answer["kinds"]["parameters"] == sum(p.nbytes for p in model.parameters()), "the tied weight counts once"
    del output


@on_moonpool(MOONPOOL_OUT="none")
def test_a_package_that_was_installed_with_target_is_not_the_users_code():
    Path("libs/helper-1.0.dist-info").mkdir(parents=True)
    Path("libs/helper-1.0.dist-info/RECORD").write_text("helper/__init__.py,,\n")
    Path("libs/helper").mkdir()
    for path in "libs/helper/__init__.py", "libs/mine.py":
        Path(path).write_text("import torch\ndef make(count): return torch.empty(count, device='cuda')\n")
    sys.path.append(str(Path("libs").absolute()))
    kept = [__import__(name).make(count * MIB) for name, count in (("helper", 8), ("mine", 4))]
    first, second = why()["sites"]
    assert first["site"].startswith("test_kinds.py:") and first["site"].endswith("> __init__.py:2 make")
    assert second["site"] == "mine.py:2 make" and len(kept) == 2


@on_moonpool(MOONPOOL_OUT="none")
def test_backward_blocks_name_their_node_and_labelled_ones_their_label():
    torch.cuda.memory._set_memory_metadata("rollout-cache")
    cache = alloc(64)
    torch.cuda.memory._set_memory_metadata("")
    x = torch.empty(32 * MIB, device="cuda", requires_grad=True)
    x.sigmoid().sum().backward()
    answer = run_out()
    assert [(label["name"], label["bytes"]) for label in answer["labels"]] == [("rollout-cache", cache.nbytes)]
    assert {site["site"]: site["bytes"] for site in answer["sites"]}["SigmoidBackward0 (backward pass)"] == x.nbytes


@on_moonpool(MOONPOOL_OUT="none")
def test_the_census_keeps_nothing_alive_and_allocates_nothing():
    model = nn.Linear(WIDTH, WIDTH, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert run_out()["kinds"]["parameters"] == model.weight.nbytes + model.bias.nbytes
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    gone = weakref.ref(model), weakref.ref(optimizer)
    del model, optimizer
    gc.collect()
    assert [reference() for reference in gone] == [None, None] and torch.cuda.memory_allocated() == 0
    kept = alloc(LAYER_MIB)  # at the weight's address
    assert run_out()["kinds"]["other"] == kept.nbytes


@on_moonpool(MOONPOOL_OUT="none")
def test_the_state_of_a_compiled_optimiser_is_no_buffer():
    model = nn.Linear(2048, 2048, bias=False, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.empty(1, 2048, device="cuda")).sum().backward()
    torch.compile(optimizer.step, backend="eager")()
    run_out()
    assert in_mib(why(), "optimizer", "buffers") == [pytest.approx(2 * 16, abs=0.1), 0]
