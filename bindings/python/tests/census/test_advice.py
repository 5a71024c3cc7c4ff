"""Each change and each cure that `why` gives is made, and the job is run again on the same card."""

import functools
import multiprocessing
import re
import time

import pytest
import torch
from jobs import MIB, alloc, is_moonpool, run, why
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

WIDTH, LAYERS = 2048, 8
WEIGHTS_MIB = LAYERS * 2 * WIDTH * WIDTH * 4 // MIB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(2))

    def forward(self, x):
        return x + self.down(self.up(x).sigmoid() * x.tanh())


def train(
    batches, checkpoints=False, zeroes_late=False, leaks=False, optimizer="AdamW", table_mib=0, split=None, **settings
):
    """Batches are in MiB. Gives None if it fits."""
    if not is_moonpool():
        torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = [alloc(table_mib)]
        model = nn.Sequential(*(Block() for _ in range(LAYERS)))
        groups = [{"params": part.parameters()} for part in ((model[:1], model[1:]) if split else [model])]
        make = functools.partial(getattr(torch.optim, optimizer), **settings)
        optimizers = [make([group]) for group in groups] if split == "optimizers" else [make(groups)]
        for mib in batches:
            x = torch.empty(int(mib * MIB) // (4 * WIDTH), WIDTH, device="cuda")
            for block in model:
                x = checkpoint(block, x, use_reentrant=False) if checkpoints else block(x)
            if zeroes_late:
                model.zero_grad()
            x.sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            if not zeroes_late:
                model.zero_grad()
            kept += [x.detach()] * leaks
            del x
    except torch.OutOfMemoryError as error:
        return why() | {"message": str(error)}
    return None


def attempt(card_mib, policy="default", **options):
    return run(train, policy, card_mib, options, MOONPOOL_OUT="none")


def changes(answer):
    return {change["change"]: change["saves_bytes"] and change["saves_bytes"] / MIB for change in answer["changes"]}


def advice(answer, words):
    return next(sentence for sentence in answer["advice"] if words in sentence)


@pytest.mark.parametrize("policy", ["default", None])
def test_a_long_batch_is_cured_by_a_shorter_one_or_by_checkpoints(policy):
    answer = attempt(3000, policy, batches=[24, 24, 24, 96])
    assert (answer["cause"], answer["step"], answer["pattern"]) == ("live", 3, "spike")
    # Each layer keeps four tensors of the batch's size.
    assert changes(answer)["shorter_batch"] == pytest.approx(4 * LAYERS * (96 - 24), rel=0.1)
    assert changes(answer).keys() == {"shorter_batch", "checkpointing"}, "no optimiser or sharding saves 1 GiB"
    assert all(change["enough"] for change in answer["changes"])
    assert attempt(3000, policy, batches=[24] * 4) is None
    assert attempt(3000, policy, batches=[24, 24, 24, 96], checkpoints=True) is None


def test_a_steady_step_is_cured_by_the_batch_or_the_card_that_is_named():
    """The first step fits, since the optimiser's state comes after its passes."""
    answer = attempt(1800, batches=[36] * 3, fused=True)
    assert (answer["step"], answer["need_is_known"]) == (1, True)
    rows = next(change["batch"] for change in answer["changes"] if change["change"] == "smaller_batch")
    assert attempt(1800, batches=[rows * 4 * WIDTH / MIB] * 3, fused=True) is None
    more_mib = float(re.search(r"with ([\d.]+) MiB more", advice(answer, "use a card"))[1])
    assert attempt(1800 + more_mib, batches=[36] * 3, fused=True) is None
    assert attempt(0.99 * answer["needed_bytes"] / MIB, batches=[36] * 3, fused=True), "the need is overstated"


def test_no_smaller_batch_is_advised_where_the_optimisers_state_will_not_fit():
    answer = attempt(3.5 * WEIGHTS_MIB, batches=[32])
    assert answer["kinds"]["optimizer"] == 0 and answer["needed_bytes"] / MIB >= 5 * WEIGHTS_MIB + 32
    assert not changes(answer).keys() & {"smaller_batch", "checkpointing"}
    assert attempt(3.5 * WEIGHTS_MIB, batches=[1])


def test_an_optimiser_that_does_not_fit_is_cured_by_a_smaller_or_a_fused_one():
    card_mib = 4.5 * WEIGHTS_MIB
    answer = attempt(card_mib, batches=[1])
    assert "in the optimiser" in answer["message"] and changes(answer).keys() == {
        "fused_optimizer",
        "smaller_optimizer",
        "sharding",
    }
    assert changes(answer)["fused_optimizer"] == pytest.approx(WEIGHTS_MIB, rel=0.02)
    assert changes(answer)["smaller_optimizer"] == pytest.approx(3 * WEIGHTS_MIB, rel=0.05), "its temporaries go too"
    assert attempt(card_mib, batches=[1, 1], fused=True) is None
    assert attempt(card_mib, batches=[1, 1], optimizer="Adafactor") is None


def test_temporaries_that_are_yet_to_come_are_not_called_fragmentation():
    answer = attempt(4.5 * WEIGHTS_MIB + 10, batches=[1], split="groups")
    assert answer["cause"] == "live" and "The cause is live" in answer["message"]
    assert changes(answer)["fused_optimizer"] == pytest.approx(WEIGHTS_MIB * (LAYERS - 1) / LAYERS, rel=0.02)


@pytest.mark.parametrize("policy", ["default", None])
def test_a_second_optimisers_state_is_no_leak_and_its_step_no_step(policy):
    answer = attempt(2400, policy, batches=[40, 40, 56], split="optimizers")
    assert answer["step"] == 2 and answer["pattern"] != "growth" and "leak" not in changes(answer)


def test_gradients_that_outstay_their_step_are_cured_by_zeroing_first():
    card_mib = 3.7 * WEIGHTS_MIB + 4 * LAYERS * 48 + 4 * 48
    answer = attempt(card_mib - 64, batches=[48] * 3, zeroes_late=True)
    assert answer["step"] == 1 and changes(answer)["zero_grad"] == pytest.approx(WEIGHTS_MIB, rel=0.1)
    assert attempt(card_mib - 64, batches=[48] * 3) is None


def test_a_leak_is_given_no_change_that_only_puts_it_off():
    answer = attempt(2000, batches=[24] * 50, leaks=True)
    assert (answer["cause"], answer["pattern"]) == ("live", "growth") and "fragmentation" not in answer["message"]
    assert changes(answer) == {"leak": pytest.approx(24 * answer["step"], abs=24)}
    assert re.search(r"test_advice.py:\d+ forward", advice(answer, "from step to step"))
    assert attempt(2000, batches=[24] * 50) is None


def test_a_large_tensor_of_no_kind_is_named():
    answer = attempt(2000, batches=[24] * 2, table_mib=900)
    assert changes(answer)["free_tensors"] == 900 and re.search(r"jobs.py:\d+ alloc", advice(answer, "Free the"))
    assert attempt(2000, batches=[24] * 2) is None


def serve(dtype):
    try:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device="cuda", dtype=getattr(torch, dtype)) for _ in range(32)))
        with torch.no_grad():
            model(torch.empty(8192, WIDTH, device="cuda", dtype=getattr(torch, dtype)))
    except torch.OutOfMemoryError:
        return why()
    return None


def test_a_model_that_does_not_train_is_cured_by_smaller_weights():
    answer = run(serve, "default", 600, {"dtype": "float32"}, MOONPOOL_OUT="none")
    assert "In 32 they hold 512 MiB" in advice(answer, "16 bits") and "smaller_optimizer" not in changes(answer)
    assert run(serve, "default", 600, {"dtype": "bfloat16"}) is None


# Each batch is a little longer than the last, so what is cached never serves the next.
GROWING = list(range(20, 45, 2))


def test_fragmentation_is_cured_by_each_allocator_that_is_listed():
    answer = attempt(2400, None, batches=GROWING)
    assert answer["cause"] == "fragmentation" and answer["step"] == len(GROWING) - 1, answer["step"]
    assert answer["cures"] == ["default", "pytorch:expandable_segments=true"]
    assert attempt(2400, batches=GROWING) is None
    assert run(train, None, 2400, {"batches": GROWING}, PYTORCH_ALLOC_CONF="expandable_segments:True") is None


def be_rank(rank, ranks, how):
    torch.cuda.set_device(rank)
    store = torch.distributed.FileStore("store", ranks)
    torch.distributed.init_process_group("nccl", store=store, rank=rank, world_size=ranks)
    try:
        model = nn.Sequential(*(Block() for _ in range(LAYERS)))
        for module in (*model, model) if how == "shards" else ():
            fully_shard(module)
        if how != "shards":
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=how == "views")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            model(torch.empty(8, WIDTH, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.3)  # NCCL's watchdog holds the first buckets until it has looked.
    except torch.OutOfMemoryError:
        return why(f"rank{rank}.pickle")
    finally:
        torch.distributed.destroy_process_group()
    return None


def train_on_ranks(how, ranks):
    others = [
        multiprocessing.get_context("fork").Process(target=be_rank, args=(r, ranks, how)) for r in range(1, ranks)
    ]
    for other in others:
        other.start()
    return be_rank(0, ranks, how), [other.join() or other.exitcode for other in others]


def test_ddp_is_cured_by_views_of_its_buckets_or_by_sharding():
    def attempt_on(ranks, how):
        settings = {"MOONPOOL_OUT": "none", "MOONPOOL_FAKE_DEVICES": str(ranks)}
        answer, statuses = run(train_on_ranks, "default", 4.6 * WEIGHTS_MIB, {"how": how, "ranks": ranks}, **settings)
        assert not any(statuses)
        return answer

    answer = attempt_on(1, "copies")
    assert changes(answer)["bucket_views"] == pytest.approx(WEIGHTS_MIB, rel=0.1) and "sharding" in changes(answer)
    assert attempt_on(1, "views") is None and attempt_on(2, "shards") is None


def crowd(fraction=1.0, keeps_graph=False):
    torch.cuda.set_per_process_memory_fraction(fraction)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        alloc(600).zero_()
    if not keeps_graph:
        del graph
    try:
        alloc(700)
    except torch.OutOfMemoryError:
        return why()
    return None


def test_a_limit_and_an_idle_graph_are_cured_as_advised():
    answer = run(crowd, "default", 1000, {"keeps_graph": True}, MOONPOOL_OUT="none")
    assert answer["cause"] == "private_pools" and "saves up to 600 MiB" in advice(answer, "Delete the graphs")
    answer = run(crowd, "default", 1000, {"fraction": 0.65}, MOONPOOL_OUT="none")
    assert answer["cause"] == "limit" and "by at least 50 MiB" in advice(answer, "Raise the limit")
    assert run(crowd, "default", 1000, {"fraction": 0.71}) is None
