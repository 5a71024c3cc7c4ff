"""Each known mistake is named, its advice makes the job finish, and a job that has not made it is not accused."""

import functools
import json
import sys

import pytest
import torch
from jobs import CHECKOUT, MIB, MOONPOOL, command, is_moonpool, run, why
from torch import nn

from moonpool._census import calls

sys.path.append(str(CHECKOUT / "spec/bench"))
import cure_jobs
import cures


def gpt(model="gpt", **settings):
    cure_jobs.job(model, **{"length": 512, "steps": 3} | settings)


def layers(width=1024, count=8):
    return nn.Sequential(*(cure_jobs.Block(width, True) for _ in range(count))).cuda()


def retry(is_inside):
    model = nn.Conv2d(64, 64, 3, padding=1).cuda().requires_grad_(False)

    def decode(side):
        first = torch.empty(1, 64, side, side, device="cuda")
        second = model(first)
        return (first + model(second)).mean()

    try:
        return decode(1400)
    except torch.OutOfMemoryError:
        if is_inside:
            return decode(800)
    return decode(800)


def infer(has_graph, validates=False):
    model = layers(256)
    if validates:
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model(torch.empty(1, 64, 256, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    with torch.set_grad_enabled(has_graph):
        model.eval()(torch.empty(64, 512, 256, device="cuda"))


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


def decode(tiles):
    model = nn.Sequential(nn.Conv2d(4, 64, 1), nn.Upsample(scale_factor=2), nn.Conv2d(64, 64, 3), nn.Conv2d(64, 3, 1))
    with torch.no_grad():
        for _ in range(tiles**2):
            model.cuda()(torch.empty(1, 4, 1024 // tiles, 1024 // tiles, device="cuda"))


def distances(chunks):
    points = torch.empty(2048, 64, device="cuda")
    return [(rows[:, None] - points).norm(dim=-1).min(1) for rows in points.chunk(chunks)]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.cache = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(8)), {}
        self.norm = nn.LayerNorm(1024)

    def forward(self, x):
        x = self.norm(x)
        for number, layer in enumerate(self.layers):
            x = layer(x)
            self.cache[number] = torch.cat([self.cache.get(number, x[:, :0]), x], 1)
        return x


def generate(tokens):
    model, x = Decoder().cuda(), torch.empty(512, 1, 1024, device="cuda")
    with torch.no_grad():
        for _ in range(tokens):
            x = model(x)


def pipeline(offloads):
    encoder, decoder = (layers(1024, count).requires_grad_(False) for count in (8, 1))
    hidden = encoder(torch.empty(1, 64, 1024, device="cuda"))
    if offloads:
        encoder.to("meta")
    return decoder(hidden.repeat(1, 128, 1))


def adversaries():
    """The generator's graph outlives the first backward pass, and the second goes through it."""
    generator, critic = layers(256, 4), layers(256, 1)
    optimizers = [torch.optim.SGD(model.parameters()) for model in (generator, critic)]
    try:
        for samples in 4, 4, 64:
            made = generator(torch.empty(samples, 512, 256, device="cuda"))
            critic(made.detach()).sum().backward()
            critic(made).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    except torch.OutOfMemoryError:
        return why()


def test_a_graph_that_a_later_backward_pass_uses_is_no_mistake():
    found = changes(run(adversaries, "default", 1024, has_values=False, MOONPOOL_OUT="none"))
    assert found[0] == "shorter_batch" and not {"no_grad", "leak"} & set(found)


SHORT = {"batch": 1, "length": 64}
LLAMA = {"model": "llama", "dtype": "bfloat16", "checkpointing": True, "fused_optimizer": True}

# The change, some of its words, the card in MiB, the job, its settings, and what following the advice does to those.
CASES = {
    "traceback": ("traceback", "after the `except`", 1100, retry, {"is_inside": True}, {"is_inside": False}),
    "no_grad": ("no_grad", "under `with torch.no_grad", 1024, infer, {"has_graph": True}, {"has_graph": False}),
    "validation": ("no_grad", "no_grad()", 1024, infer, {"has_graph": True, "validates": True}, {"has_graph": False}),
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
    "tiling": ("tiling", "tiles", 1500, decode, {"tiles": 1}, {"tiles": 2}),
    "large_tensor": ("large_tensor", "1,024 MiB", 512, distances, {"chunks": 1}, {"chunks": 8}),
    "checkpointing": ("checkpointing", "each Block at cure_jobs.py", 1900, gpt, {}, {"checkpointing": True}),
    "kv_cache": ("kv_cache", "fewer tokens", 512, generate, {"tokens": 40}, {"tokens": 16}),
    "idle_models": ("idle_models", "384 MiB: Sequential", 750, pipeline, {"offloads": False}, {"offloads": True}),
    "mixed_precision": ("mixed_precision", "autocast", 4000, gpt, {"batch": 16}, {"autocast": True}),
    "shorter_inputs": ("shorter_inputs", "than 1 x 8192", 3000, gpt, {"batch": 1, "length": 8192}, {"length": 2048}),
}
# A smaller card would call for more of these.
MATTERS_OF_DEGREE = {"smaller_eval_batch", "tiling", "large_tensor", "kv_cache", "shorter_inputs"}
# Only a census shows these.
NEED_FACTS = {
    "no_grad",
    "gathered",
    "train_mode",
    "smaller_weights",
    "idle_models",
    "mixed_precision",
    "shorter_inputs",
}
# PyTorch's allocator loses more, so on these cards it runs out for another reason.
OTHER_CAUSE = {"fused_optimizer", "smaller_eval_batch"}
IN_CI = "traceback no_grad views loaded_copy fused_attention smaller_weights chunked_loss tiling checkpointing".split()


def be_case(name, is_mended):
    if not is_moonpool():
        torch.cuda.memory._record_memory_history(stacks="python")
    *_, job, settings, mend = CASES[name]
    try:
        job(**settings | (mend if is_mended else {}))
    except torch.OutOfMemoryError as error:
        return why() | {"message": str(error)}
    return {"peak_mib": torch.cuda.max_memory_allocated() // MIB}


@functools.cache
def attempt(name, card_mib, *, is_mended=False, policy="default"):
    options = {"name": name, "is_mended": is_mended}
    return run(be_case, policy, card_mib, options, has_values=False, MOONPOOL_OUT="none")


def changes(answer):
    return [change["change"] for change in answer["changes"]]


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_the_advice_works_and_is_not_given_to_a_healthy_job(name):
    change, words, card_mib, *_ = CASES[name]
    answer = attempt(name, card_mib)
    assert change in changes(answer) and words in " ".join(answer["advice"]), answer["advice"]
    peak_mib = attempt(name, card_mib, is_mended=True)["peak_mib"]
    if change not in MATTERS_OF_DEGREE:
        healthy = attempt(name, int((0.25 if name == "traceback" else 0.9) * peak_mib), is_mended=True)
        assert change not in changes(healthy), healthy["advice"]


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


def test_fit_foretells_each_change_and_the_cheapest_that_are_enough(tmp_path):
    """The table is freed before the job ends, and is no activation."""
    settings = {"batch": 4, "length": 512, "steps": 3, "table_mib": 500}
    job = [sys.executable, cure_jobs.__file__, "gpt", json.dumps(settings)]
    words = [MOONPOOL, "fit", "--json", "--card", "1900MiB", "--overhead", "0", "--", *job]
    answer = json.loads(command(*words, cwd=tmp_path, status=1).stdout)
    listed = {change["change"]: change for change in answer["changes"]}
    batch = listed["smaller_batch"]
    for change, mend in (listed["checkpointing"], {"checkpointing": True}), (batch, {"batch": batch["batch"]}):
        peak = run(peak_of, "default", 4096, settings | mend, has_values=False)
        assert change["needed_bytes"] == pytest.approx(peak, rel=0.05)
    cheapest = {key: value for change in answer["combination"]["changes"] for key, value in cures.made(change).items()}
    assert run(peak_of, "default", 1900, settings | cheapest, has_values=False)


def peak_of(**settings):
    cure_jobs.job("gpt", **settings)
    return torch.cuda.max_memory_allocated()


def run_out_in_a_cast_product():
    model = torch.nn.Sequential(torch.nn.Linear(4096, 64), torch.nn.Linear(64, 1 << 16)).cuda()
    with pytest.raises(torch.OutOfMemoryError), torch.autocast("cuda", torch.bfloat16):
        model(torch.empty(1 << 14, 4096, device="cuda"))
    return [call.get("has_autocast") for call in calls.seen.values()]


def test_autocast_is_not_taken_for_off_within_an_operator():
    [said] = run(run_out_in_a_cast_product, "default")
    assert said is not False
