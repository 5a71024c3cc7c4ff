"""Weights, casts, caches and data: what a job holds beside its activations gets the advice that suits it."""

import copy

import pytest
import torch
from advised import changes, layers, nested
from jobs import is_moonpool, run, why
from torch import nn

from moonpool._census import calls, weights


def train_beside(is_average, keeps_in):
    """The frozen model is a copy of the trained one, or else a teacher of another depth."""
    model = layers(count=4)
    frozen = (copy.deepcopy(model) if is_average else layers(count=5)).requires_grad_(False)
    owner = nn.ModuleDict({"model": model, "frozen": frozen}) if keeps_in else None
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(torch.OutOfMemoryError):
        model(torch.empty(2, 64, 1024, device="cuda")).sum().backward()
    return why() if optimizer or owner else None


@pytest.mark.parametrize(("is_average", "keeps_in"), [(True, False), (True, True), (False, False)])
def test_a_teacher_is_told_to_go_to_16_bits_and_a_moving_average_is_not(is_average, keeps_in):
    options = {"is_average": is_average, "keeps_in": keeps_in}
    answer = run(train_beside, "default", 560, options, has_values=False, MOONPOOL_OUT="none")
    assert ("smaller_weights" in changes(answer)) != is_average, answer["advice"]


def freeze_all_but_the_last_layer():
    model = layers(256, 3)
    model[:2].requires_grad_(False)
    return sum(size * count for size, count in weights.describe()["frozen"]), sum(w.nbytes for w in model.parameters())


def test_frozen_layers_are_no_average_of_the_one_that_trains():
    frozen_bytes, all_bytes = run(freeze_all_but_the_last_layer, "default", has_values=False)
    assert frozen_bytes == all_bytes * 2 / 3


def run_out_in_a_cast_product():
    model = torch.nn.Sequential(torch.nn.Linear(4096, 64), torch.nn.Linear(64, 1 << 16)).cuda()
    with pytest.raises(torch.OutOfMemoryError), torch.autocast("cuda", torch.bfloat16):
        model(torch.empty(1 << 14, 4096, device="cuda"))
    return [call.get("has_autocast") for call in calls.seen.values()]


def test_autocast_is_not_taken_for_off_within_an_operator():
    [said] = run(run_out_in_a_cast_product, "default")
    assert said is not False


def shuffle():
    model, data = nested(), torch.empty(100_000, 1024, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(torch.OutOfMemoryError):
        data = data.flip(0)
    return optimizer and why()


def test_a_job_that_has_not_called_its_model_gets_no_remedy_for_activations():
    answer = run(shuffle, "default", 700, has_values=False, MOONPOOL_OUT="none")
    assert not {"checkpointing", "smaller_batch"} & set(changes(answer)), answer["advice"]


def generate_with_transformers():
    import transformers

    if not is_moonpool():
        torch.cuda.memory._record_memory_history(stacks="python")
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 100}
    model, cache = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).cuda(), None
    with pytest.raises(torch.OutOfMemoryError), torch.no_grad():
        for _ in range(100):
            tokens = torch.ones(512, 1, dtype=torch.long, device="cuda")
            cache = model(tokens, past_key_values=cache).past_key_values
    return why()


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["default", None])
def test_a_growing_cache_is_taken_for_neither_scores_nor_fragmentation(policy):
    answer = run(generate_with_transformers, policy, 600, has_values=False, MOONPOOL_OUT="none")
    assert answer["cause"] == "live" and "kv_cache" in changes(answer) and "fused_attention" not in changes(answer)
