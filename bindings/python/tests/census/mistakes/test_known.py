"""Each known mistake is named, its advice makes the job finish, and a job that has not made it is not accused."""

import functools
import sys
import time

import pytest
import torch
from advised import changes, layers
from jobs import CHECKOUT, MIB, is_moonpool, run, why
from torch import nn

sys.path.append(str(CHECKOUT / "spec/bench"))
import cure_jobs
from cure_programs import distances, folds, generate, infer, pipeline, retry, train, upscale


def gpt(model="gpt", **settings):
    cure_jobs.job(model, **{"length": 512, "steps": 3} | settings)


def embed(copies):
    model, found = layers(256, 2).eval(), []
    with torch.no_grad():
        for _ in range(100):
            first = model(torch.empty(32, 512, 256, device="cuda"))[:, 0]
            found.append(first.clone() if copies else first)


def gather(on_cpu):
    """As the Trainer's evaluation does."""
    model, found = nn.Linear(64, 4096).cuda(), torch.empty(0, 4096, device="cpu" if on_cpu else "cuda")
    with torch.no_grad():
        for _ in range(12):
            output = model(torch.empty(1024, 64, device="cuda"))
            found = torch.cat([found, output.to(found.device)])


def varying(lengths):
    model = layers(256, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for length in lengths:
        model(torch.empty(8, length, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def parallel(views, shards=1, batch=1, count=8):
    """One rank, whose peers are PyTorch's stand-ins."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    torch.distributed.init_process_group(
        "fake" if shards > 1 else "nccl", rank=0, world_size=shards, store=torch.distributed.HashStore()
    )
    model = layers(768, count)
    if shards > 1:
        mesh = torch.distributed.init_device_mesh("cuda", (shards,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        model(torch.empty(batch, 64, 768, device="cuda")).sum().backward()
        time.sleep(0.5)  # NCCL's watchdog holds the first step's buckets until it next looks.
        optimizer.step()
        optimizer.zero_grad()


SHORT = {"batch": 1, "length": 64}
LLAMA = {"model": "llama", "dtype": "bfloat16", "checkpointing": True, "fused_optimizer": True}
# The change, some of its words, the card in MiB, the job, its settings, and what following the advice does to those.
CASES = {
    "traceback": ("traceback", "after the `except`", 1100, retry, {}, {"traceback": True}),
    "no_grad": ("no_grad", "under `with torch.no_grad", 1024, infer, {}, {"no_grad": True}),
    "validation": ("no_grad", "no_grad()", 1024, infer, {"validates": True}, {"no_grad": True}),
    "views": (
        "leak",
        "each slice of 32 KiB keeps its whole tensor of 16 MiB",
        700,
        embed,
        {"copies": False},
        {"copies": True},
    ),
    "gathered": ("leak", ".cpu()", 256, gather, {"on_cpu": False}, {"on_cpu": True}),
    "evaluation": (
        "leak",
        ".cpu()",
        1900,
        gpt,
        SHORT | {"length": 512, "eval_batch": 8, "keeps_results": True},
        {"keeps_results": False},
    ),
    "loaded_copy": (
        "loaded_copy",
        'map_location="cpu"',
        1500,
        gpt,
        SHORT | {"keeps_checkpoint": True},
        {"keeps_checkpoint": False},
    ),
    "old_models": ("old_models", "builds the next", 1500, folds, {}, {"old_models": True}),
    "retained_graph": (
        "retained_graph",
        "retain_graph=True",
        1100,
        train,
        {"retained_graph": False},
        {"retained_graph": True},
    ),
    "unused_gradients": (
        "unused_gradients",
        "requires_grad_(False)",
        1400,
        train,
        {"teaches": True, "unused_gradients": False},
        {"unused_gradients": True},
    ),
    "summed_losses": (
        "summed_losses",
        "backward() on each",
        2200,
        train,
        {"parts": 4, "summed_losses": False},
        {"summed_losses": True},
    ),
    "smaller_batch": ("smaller_batch", "which is 8", 1900, gpt, {}, {"batch": 1}),
    "smaller_optimizer": (
        "smaller_optimizer",
        "Adafactor",
        900,
        gpt,
        SHORT | {"fused_optimizer": True},
        {"smaller_optimizer": True},
    ),
    "free_tensors": ("free_tensors", "1,000 MiB", 1900, gpt, SHORT | {"table_mib": 1000}, {"table_mib": 0}),
    "shorter_batch": ("shorter_batch", "Shorten", 600, varying, {"lengths": [64, 64, 2048]}, {"lengths": [64] * 3}),
    "bucket_views": ("bucket_views", "bucket_view=True", 1000, parallel, {"views": False}, {"views": True}),
    "sharding": ("sharding", "FSDP", 700, parallel, {"views": True}, {"shards": 8}),
    "train_mode": ("train_mode", "model.train()", 1500, gpt, LLAMA | {"train_mode": False}, {"train_mode": True}),
    "old_outputs": (
        "old_outputs",
        "`del`",
        5700,
        gpt,
        {"vocabulary": 50000, "keeps_outputs": True},
        {"keeps_outputs": False},
    ),
    "zero_grad": ("zero_grad", "set_to_none", 2850, gpt, {"zero_grad": False}, {"zero_grad": True}),
    "fused_attention": (
        "fused_attention",
        "scaled_dot",
        3000,
        gpt,
        {"fused_attention": False, "batch": 2, "length": 2048},
        {"fused_attention": True},
    ),
    "smaller_weights": (
        "smaller_weights",
        "frozen weights in 16",
        5200,
        gpt,
        SHORT | {"model": "wide", "frozen": True, "autocast": True},
        {"smaller_weights": True},
    ),
    "chunked_loss": (
        "chunked_loss",
        "16 chunks",
        4000,
        gpt,
        {"vocabulary": 128000, "dtype": "bfloat16"},
        {"chunked_loss": True},
    ),
    "fused_optimizer": ("fused_optimizer", "fused=True", 1250, gpt, SHORT, {"fused_optimizer": True}),
    "smaller_eval_batch": (
        "smaller_eval_batch",
        "which is 64",
        2400,
        gpt,
        {"batch": 2, "eval_batch": 64},
        {"eval_batch": 16},
    ),
    "tiling": ("tiling", "tiles", 1500, upscale, {}, {"tile": 512}),
    "large_tensor": ("large_tensor", "8,192 MiB", 512, distances, {}, {"chunks": 32}),
    "checkpointing": ("checkpointing", "each Block at cure_jobs.py", 1900, gpt, {}, {"checkpointing": True}),
    "kv_cache": ("kv_cache", "fewer tokens", 512, generate, {"tokens": 40}, {"tokens": 16}),
    "idle_models": ("idle_models", "384 MiB: Sequential", 750, pipeline, {}, {"idle_models": True}),
    "mixed_precision": ("mixed_precision", "autocast", 4000, gpt, {"batch": 16}, {"autocast": True}),
    "shorter_inputs": ("shorter_inputs", "than 1 x 8192", 3000, gpt, {"batch": 1, "length": 8192}, {"length": 2048}),
}
# A smaller card would call for more of these. So the healthy job is one that runs out on the same card for another
# reason, with these settings.
HEALTHY = {
    "smaller_eval_batch": {"batch": 16, "eval_batch": 2},
    "tiling": {"side": 64, "batch": 256},
    "large_tensor": {"chunks": 256, "table_mib": 512},
    "kv_cache": {"tokens": 4, "batch": 2, "table_mib": 512},
    "shorter_inputs": {"model": "wide", "length": 64},
    "shorter_batch": {"lengths": [2048] * 3},
    "smaller_batch": SHORT | {"model": "wide"},
    "sharding": {"batch": 1024, "count": 1},
    "bucket_views": {"views": True, "batch": 1024},
}
# Only a census shows these.
NEED_FACTS = {
    "no_grad",
    "gathered",
    "unused_gradients",
    "train_mode",
    "smaller_weights",
    "idle_models",
    "mixed_precision",
    "shorter_inputs",
}
# PyTorch's allocator loses more, so on these cards it runs out for another reason.
OTHER_CAUSE = {"fused_optimizer", "smaller_eval_batch"}
IN_CI = "traceback no_grad views loaded_copy fused_attention smaller_weights chunked_loss tiling checkpointing".split()


def be_case(name, is_mended, is_healthy):
    if not is_moonpool():
        torch.cuda.memory._record_memory_history(stacks="python")
    *_, job, settings, mend = CASES[name]
    try:
        job(**settings | (mend if is_mended else HEALTHY[name] if is_healthy else {}))
    except torch.OutOfMemoryError as error:
        return why() | {"message": str(error)}
    return {"peak_mib": torch.cuda.max_memory_allocated() // MIB}


@functools.cache
def attempt(name, card_mib, *, is_mended=False, is_healthy=False, policy="default"):
    options = {"name": name, "is_mended": is_mended, "is_healthy": is_healthy}
    return run(be_case, policy, card_mib, options, has_values=CASES[name][3] is parallel, MOONPOOL_OUT="none")


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_the_advice_works_and_is_not_given_to_a_healthy_job(name):
    change, words, card_mib, *_ = CASES[name]
    answer = attempt(name, card_mib)
    assert change in changes(answer) and words in " ".join(answer["advice"]), answer["advice"]
    peak_mib = attempt(name, card_mib, is_mended=True)["peak_mib"]
    if name in HEALTHY:
        healthy = attempt(name, card_mib, is_healthy=True)
    else:
        healthy = attempt(name, int((0.25 if name == "traceback" else 0.9) * peak_mib), is_mended=True)
    assert change not in changes(healthy), healthy["advice"]


def test_every_known_mistake_has_a_case():
    files = {path.stem for path in (CHECKOUT / "lua/moonpool/why/mistakes").glob("*.lua")}
    assert {case[0] for case in CASES.values()} == files - {"init"}


@pytest.mark.parametrize("policy", ["default", None])
def test_a_job_that_is_only_too_large_is_told_of_no_fault(policy):
    """It runs out in its first step, so nothing is promised."""
    answer = attempt("checkpointing", 1900, policy=policy)
    assert set(changes(answer)) <= {"checkpointing", "smaller_batch", "mixed_precision", "smaller_optimizer"}
    assert "moonpool fit" in answer["advice"][0] and not answer["need_is_known"] and not answer["spill_bytes"]
    assert not any(change["enough"] for change in answer["changes"]) and "a card with" not in str(answer["advice"])


@pytest.mark.parametrize("name", ["fused_attention", "chunked_loss", "views"])
def test_the_commonest_are_named_in_a_file_of_pytorchs(name):
    assert changes(attempt(name, CASES[name][2], policy=None))[0] == CASES[name][0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in NEED_FACTS | OTHER_CAUSE])
def test_all_that_need_no_census_are_named_in_a_file_of_pytorchs(name):
    assert CASES[name][0] in changes(attempt(name, CASES[name][2], policy=None))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("traceback", "inside the `except`"),
        ("no_grad", "no_grad() is missing"),
        pytest.param("train_mode", "idle", marks=pytest.mark.slow),
    ],
)
def test_the_message_names_what_needs_no_trace(name, words):
    assert words in attempt(name, CASES[name][2])["message"].partition("The cause is")[2]


def test_evaluation_gets_no_remedy_for_training_and_a_batch_of_one_is_not_cut():
    assert set(changes(attempt("smaller_eval_batch", 2400))) <= {"smaller_eval_batch", "chunked_loss"}
    assert "smaller_batch" not in changes(attempt("shorter_inputs", 3000))
