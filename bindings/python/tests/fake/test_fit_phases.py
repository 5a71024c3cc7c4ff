"""`moonpool fit` reaches a job's longest batch, evaluation, save and end. Blocks of known size mark them."""

import json
import sys

import pytest
from jobs import MIB, MOONPOOL, TORCHRUN, command

PRELUDE = """
import os, sys, time, torch
from torch.utils.data import DataLoader, IterableDataset
def block(mib):
    return torch.empty(int(mib * 2**18), device="cuda")
"""
MODEL = """
model = torch.nn.Linear(8, 8, device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
def loss_of(mib):
    held = block(mib)
    return model(held[:8]).sum()
def train(mib=1):
    loss_of(mib).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
WORKSPACES = 17  # cuBLAS's, for the forward and the backward pass


def fit(script, cwd, *options, card="1000GiB", status=0, through=(), text=False):
    (cwd / "train.py").write_text(PRELUDE + script)
    words = f"--card={card}", "--overhead=0", *options, *["--json"] * (not text), "--", sys.executable, *through
    result = command(MOONPOOL, "fit", *words, "train.py", cwd=cwd, status=status, TMPDIR=str(cwd))
    return result if text else json.loads(result.stdout)


def needs(answer):
    return {each["phase"]: each["needed_bytes"] / MIB for each in answer["phases"]}


def about(mib):
    """With room for the allocator's rounding."""
    return pytest.approx(mib + WORKSPACES, rel=0.01, abs=45)


def read(answer):
    return [(each["phase"], each["batches_read"], each["batches"]) for each in answer["data"]]


EPOCHS = """
rows = [[10] * 4] * 3000
rows[1200], rows[2400] = [10] * 200, [700]  # The first has the most in all, and the second has the longest item.
def collate(row):
    return {"items": [torch.zeros(length) for length in row]}
loader = DataLoader(rows, batch_size=None, collate_fn=collate)
validation = DataLoader(range(2000), batch_size=None)
shown = next(iter(DataLoader(range(70))))
for epoch in range(50):
    for at, batch in enumerate(loader):
        lengths = [len(item) for item in batch.pop("items")]
        loss_of(sum(lengths) + max(lengths) ** 2 / 200).backward()
        if at % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        outputs = [block(64) for _ in validation]
    torch.cat(outputs)
    del outputs
    best = block(1000) if epoch == 0 else best
    torch.save({"weights": best}, "best.pt")
assert torch.load("best.pt", mmap=True, map_location="cpu")["weights"].shape == best.shape
"""


def test_a_loop_over_epochs_has_each_phase_judged(tmp_path):
    answer = fit(MODEL + EPOCHS, tmp_path)
    found = needs(answer)
    assert found["train"] == about(1000 + 700 + 700**2 / 200)  # beside what the first evaluation has left
    assert found["eval"] == about(1000 + 2 * 2000 * 64) and found["save"] == about(1000)
    assert read(answer) == [("train", 3000, 3000), ("eval", 2000, 2000)] and answer["unreached"] == []
    assert answer["steps"] < 40 and answer["needed_bytes"] / MIB == found["eval"]


COUNTS = """
@torch.no_grad()
def evaluate():
    loss_of(3000)
kept = []
for it in range(600000):
    if it % 2000 == 0:
        evaluate()
        kept.append(block(100))
    train()
    if it == 700000:
        block(900000)
with torch.inference_mode():
    loss_of(5000)
@torch.jit.script
def scripted(x):
    with torch.no_grad():
        return x + 1
"""


def test_a_loop_that_counts_is_taken_to_its_evaluation_and_what_each_leaves_is_projected(tmp_path):
    answer = fit(MODEL + COUNTS, tmp_path)
    assert needs(answer)["eval"] == about(5000 + 300 * 100) and answer["unreached"] == []


def test_what_was_not_reached_stands_in_the_verdict(tmp_path):
    endless = """
class Endless(IterableDataset):
    def __iter__(self):
        for at in range(10**12):
            yield torch.zeros(900 if at == 60 else 1)
batches = iter(DataLoader(Endless(), batch_size=None))
while True:
    train(len(next(batches)))
"""
    words = " ".join(fit(MODEL + endless, tmp_path, "--scan=2", card="8GiB", text=True).stdout.split())
    verdict = words.partition(". ")[0]
    assert verdict.startswith("It fits on 8,192 MiB so far: fit read only ") and "moonpool 9" in words
    assert verdict.endswith("batches of its training data, and did not reach an evaluation, a save or the job's end")


TRAINER = """
import transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(8))
    def forward(self, ids, labels):
        held = block(ids.shape[1])
        return {"loss": (held[:8] * self.weight).sum(), "logits": block(32).view(1, -1)}
def rows(lengths):
    return [{"ids": torch.zeros(length), "labels": torch.zeros(1)} for length in lengths]
lengths = [10] * 3000
lengths[2000] = 2500
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=1, per_device_eval_batch_size=1, report_to=[], **OPTIONS
)
trainer = transformers.Trainer(
    Model(), arguments, train_dataset=rows(lengths), eval_dataset=rows([10] * 500), compute_metrics=lambda _: {}
)
trainer.train()
"""


def test_a_trainer_is_taken_to_its_evaluation_and_its_save(tmp_path):
    options = "OPTIONS = dict(eval_strategy='steps', eval_steps=500, save_steps=1000, gradient_accumulation_steps=2)"
    answer = fit(options + TRAINER, tmp_path)
    found = needs(answer)
    assert found["train"] == about(2500 + 32) and "save" in found and answer["unreached"] == []
    assert found["eval"] == about(2 * 500 * 32)  # It joins each batch's logits to all the earlier ones.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "after", "evaluation_mib"),
    [
        ("save_strategy='no'", "", None),
        ("save_strategy='no'", "trainer.evaluate()", 2 * 500 * 32),
        ("eval_strategy='epoch', save_strategy='epoch', eval_accumulation_steps=20", "", 2 * 20 * 32),
    ],
)
def test_a_trainer_evaluates_only_as_it_would(tmp_path, options, after, evaluation_mib):
    answer = fit(f"OPTIONS = dict({options}){TRAINER}{after}", tmp_path)
    assert needs(answer).get("eval") == (evaluation_mib and about(evaluation_mib)) and answer["unreached"] == []


LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.outputs = torch.nn.Parameter(torch.zeros(8)), []
    def training_step(self, batch, _):
        return (block(len(batch))[:8] * self.weight).sum()
    def validation_step(self, batch, _):
        self.outputs.append(block(64))
        self.log("loss", 0.5, batch_size=1)
    def on_validation_epoch_end(self):
        self.outputs.clear()
    def test_step(self, batch, _):
        block(9000)
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
def loader(lengths):
    return DataLoader(lengths, batch_size=None, collate_fn=torch.zeros)
model, trainer = Model(), lightning.Trainer(logger=False, enable_progress_bar=False, **OPTIONS)
trainer.fit(model, loader([10] * 2000 + [2500] + [10] * 999), loader([1] * 1000))
"""


def test_lightning_is_taken_to_its_validation_and_its_checkpoint(tmp_path):
    answer = fit("OPTIONS = dict(max_epochs=30, limit_val_batches=500)" + LIGHTNING, tmp_path)
    found = needs(answer)
    assert (found["train"], found["eval"]) == (about(2500), about(500 * 64)) and "save" in found
    assert read(answer) == [("train", 3000, 3000), ("eval", 500, 500)] and answer["unreached"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "after", "mib"),
    [
        ("max_steps=1500", "", (10, None)),  # It ends before its longest batch and its validation.
        ("max_steps=1500", "trainer.test(model, loader([1] * 50))", (10, 9000)),
        ("max_epochs=1, val_check_interval=700, accumulate_grad_batches=4", "", (2500, 64000)),
        ("max_epochs=20, check_val_every_n_epoch=10", "", (2500, 64000)),
    ],
)
def test_lightning_validates_only_as_it_would(tmp_path, options, after, mib):
    found = needs(fit(f"OPTIONS = dict(num_sanity_val_steps=0, {options}){LIGHTNING}{after}", tmp_path))
    assert (found["train"], found.get("eval")) == (about(mib[0]), mib[1] and about(mib[1]))


RANKS = """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=2)
model = torch.nn.Linear(8, 8)
def loader(lengths):
    return DataLoader(lengths, collate_fn=lambda each: torch.zeros(1, each[0]), num_workers=1, persistent_workers=True)
lengths = [10] * 600
lengths[401] = 2500
model, optimizer, training, validation = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), loader(lengths), loader([1] * 301 + [50] + [1] * 298)
)
done = 0
for epoch in range(40):
    for batch in training:
        with accelerator.accumulate(model):
            accelerator.backward(model(block(batch.shape[1])[:8]).sum())
            optimizer.step()
            optimizer.zero_grad()
        done += accelerator.sync_gradients
        if done % 1000 == 999 and accelerator.sync_gradients:
            accelerator.save_state("state")
    outputs = []
    for batch in validation:
        with torch.no_grad():
            outputs.append(accelerator.gather(block(16)))
    del outputs
"""


@pytest.mark.slow
def test_ranks_stay_in_step_though_only_one_has_the_longest_batch(tmp_path):
    answer = fit(RANKS, tmp_path, card="2x80GiB", through=[*TORCHRUN, "--nproc-per-node=2"])
    found = needs(answer)
    assert (found["train"], found["eval"]) == (about(2500), about(300 * 32)) and answer["unreached"] == []
    assert read(answer) == [("train", 600, 600), ("eval", 600, 600)]


@pytest.mark.slow
def test_the_shards_of_ranks_that_are_only_played_are_read_too(tmp_path):
    script = """
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
exec(%r)
lengths = [10] * 6400
lengths[64 * 50 + 37] = 2500
sampler = torch.utils.data.DistributedSampler(lengths, shuffle=False)
for batch in DataLoader(lengths, sampler=sampler, collate_fn=lambda each: torch.zeros(each[0])):
    train(len(batch))
"""
    launcher = "-m torch.distributed.run --nnodes=8 --nproc-per-node=8".split()
    answer = fit(script % MODEL, tmp_path, card="h100", through=launcher)
    assert needs(answer)["train"] == pytest.approx(2500, abs=150) and read(answer) == [("train", 6400, 6400)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "mib"),
    [
        (  # It gathers for an epoch, and no longer.
            "for epoch in range(90):\n  kept = []\n  for _ in DataLoader(range(3000)):\n"
            "    train(); kept.append(block(2))",
            3000 * 2,
        ),
        ("kept = []\nfor it in range(40000):\n  train(); kept.append(block(0.125))", 40000 / 8),
        (  # It moves its results away every 20 batches.
            "for it in range(10**6): \n  train()\nkept = []\nfor at, _ in enumerate(DataLoader(range(10**5))):\n"
            "  kept.append(block(16))\n  if at % 20 == 19:\n    kept = []",
            20 * 16,
        ),
        (  # It evaluates on a part of its data.
            "for it in range(10**6): \n  train()\nkept = []\nfor at, _ in enumerate(DataLoader(range(10**5))):\n"
            "  if at == 5000:\n    break\n  kept.append(block(16))",
            5000 * 16,
        ),
        (  # Its evaluation has no loader.
            "for it in range(10**6): \n  train()\nkept = []\nfor at in range(50000):\n"
            "  kept.append(block(2))\n  time.sleep(0.01)",
            50000 * 2,
        ),
    ],
    ids=["epoch", "slow leak", "emptied", "part", "no loader"],
)
def test_growth_is_projected_as_far_as_it_would_go(tmp_path, script, mib):
    answer = fit(MODEL + script, tmp_path)
    assert answer["fits"] and answer["needed_bytes"] / MIB == pytest.approx(mib + WORKSPACES, rel=0.03, abs=45)


@pytest.mark.slow
def test_a_job_that_needs_its_whole_evaluation_is_run_again_with_that(tmp_path):
    script = """
for it in range(10**6):
    train()
with torch.no_grad():
    outputs = [block(16) for _ in DataLoader(range(1000))]
assert len(outputs) == 1000
block(30000)
"""
    assert fit(MODEL + script, tmp_path)["needed_bytes"] / MIB == about(16000 + 30000)


@pytest.mark.slow
def test_a_job_that_fails_for_its_skipped_steps_keeps_the_verdict_on_what_it_did(tmp_path):
    script = "losses = []\nfor it in range(10**7):\n    train(700)\n    losses.append(0)\nlosses[5000]"
    answer = fit(MODEL + script, tmp_path)
    assert answer["needed_bytes"] / MIB == about(700) and "end" in answer["unreached"]
    assert "IndexError" in answer["notes"][0]


@pytest.mark.slow
def test_a_job_that_samples_its_loader_anew_in_each_step_gets_its_longest_batch(tmp_path):
    script = """
loader = DataLoader([10] * 999 + [2500], batch_size=None, shuffle=True)
for it in range(10**6):
    train(next(iter(loader)))
"""
    assert fit(MODEL + script, tmp_path)["needed_bytes"] / MIB == about(2500)


@pytest.mark.slow
def test_steps_that_are_asked_for_run_as_they_come(tmp_path):
    answer = fit(MODEL + COUNTS, tmp_path, "--steps=7")
    assert answer["steps"] == 7 and answer["unreached"] == ["eval", "save", "end"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "loop",
    [
        "for it in range(10**6):\n    train(2000)\n    if it == 5000:\n        start()",
        "for it in range(3):\n    if it == 0:\n        start()\n    train(2000)",
    ],
)
def test_an_engine_that_has_only_just_been_started_is_waited_for(tmp_path, loop):
    engine = PRELUDE + "kept = block(8000)\ntime.sleep(1e6)"
    started = f"subprocess.Popen([sys.executable, '-c', {engine!r}])"
    script = f"import subprocess\nkept = []\nstart = lambda: kept.append({started})"
    answer = fit(f"{script}{MODEL}{loop}\nkept[0].terminate()", tmp_path)
    assert answer["needed_bytes"] / MIB == pytest.approx(10000, abs=100)


ENGINES = {
    "script": "import subprocess\nengine = subprocess.Popen([sys.executable, 'engine.py'])",
    "function": "import multiprocessing\nfrom serving import serve\n"
    "(engine := multiprocessing.Process(target=serve, daemon=True)).start()",
}


def beside_a_sleeper(folder, kind, seconds, work="torch.empty(8000 << 18, device='cuda')", **options):
    serving = f"import time\ndef load():\n    import torch\n    return {work}\n"
    serving += f"def serve():\n    time.sleep({seconds})\n    kept = load()\n    time.sleep(1e6)"
    (folder / "serving.py").write_text(serving)
    (folder / "engine.py").write_text("import serving\nserving.serve()")
    return fit(f"{ENGINES[kind]}{MODEL}for it in range(10**6):\n    train(2000)\nengine.terminate()", folder, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENGINES)
def test_an_engine_that_sleeps_before_it_starts_cuda_is_waited_for(tmp_path, kind):
    assert beside_a_sleeper(tmp_path, kind, 40)["needed_bytes"] / MIB == pytest.approx(10000, abs=100)


@pytest.mark.slow
def test_an_engine_that_sleeps_for_too_long_leaves_no_verdict(tmp_path):
    assert "had not started CUDA" in beside_a_sleeper(tmp_path, "script", 1000, status=2)["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ENGINES)
def test_a_sleeper_without_code_for_the_gpu_does_not_cost_the_verdict(tmp_path, kind):
    assert beside_a_sleeper(tmp_path, kind, 1000, work="torch.ones(1)")["fits"]


@pytest.mark.slow
def test_an_engine_that_never_loads_stands_in_the_verdict(tmp_path):
    (tmp_path / "engine.py").write_text(PRELUDE + "kept = block(1)\ntime.sleep(1e6)")
    script = f"import subprocess\nengine = subprocess.Popen([sys.executable, 'engine.py']){MODEL}"
    printed = fit(script + "for it in range(10**6):\n    train()\nengine.kill()", tmp_path, text=True).stdout
    assert "so far: fit saw another process (engine.py) load next to nothing." in " ".join(printed.split())


@pytest.mark.slow
def test_each_trial_of_a_sweep_is_run(tmp_path):
    script = """
def run(trial):
    optimizer, kept = torch.optim.SGD(model.parameters()), block(3000 if trial == 2 else 100)
    for it in range(10**5):
        loss_of(1).backward()
        optimizer.step()
        if it == 5000:
            with torch.set_grad_enabled(False):
                block(500)
for trial in range(5):
    run(trial)
"""
    found = needs(fit(MODEL.replace("optimizer = ", "# ") + script, tmp_path))
    assert (found["train"], found["eval"]) == (about(3000), about(3500))


@pytest.mark.slow
def test_a_long_sweep_is_not_skipped_and_the_verdict_says_that_it_was_cut_short(tmp_path):
    script = """
for trial in range(50):
    optimizer, kept = torch.optim.SGD(model.parameters()), block(3000 if trial == 3 else 100)
    for it in range(10**5):
        loss_of(1).backward()
        optimizer.step()
    del kept
"""
    answer = fit(MODEL.replace("optimizer = ", "# ") + script, tmp_path)
    assert needs(answer)["train"] == about(3000) and "end" in answer["unreached"]


@pytest.mark.slow
def test_an_engine_that_is_still_loading_is_waited_for(tmp_path):
    engine = "kept = []\nfor _ in range(8):\n    time.sleep(3)\n    kept.append(block(1000))\ntime.sleep(1e6)"
    script = f"import subprocess\nsubprocess.Popen([sys.executable, '-c', {PRELUDE + engine!r}])\n"
    answer = fit(script + MODEL + "for it in range(10**6):\n    train(2000)", tmp_path)
    assert answer["needed_bytes"] / MIB == pytest.approx(10000, abs=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("optimizer = torch.optim.SGD([torch.zeros(1)])\nwhile True: optimizer.step()", "trained on the CPU"),
        ("while True: pass", "has not started CUDA"),
    ],
)
def test_a_job_that_never_starts_cuda_is_given_up(tmp_path, script, reason):
    assert reason in fit(script, tmp_path, status=2)["reason"]


REPLAY = """
import collections
class Memory:
    def __init__(self):
        self.items = collections.deque(maxlen=200_000)
    def push(self):
        self.items.append({"state": block(1), "done": False})
memory, leaked = Memory(), []
for _ in range(1_000_000):
    memory.push()
    memory.push()
    leaked += [block(LEAK)]
    train()
"""


@pytest.mark.parametrize("leak_mib", [0, pytest.param(0.25, marks=pytest.mark.slow)])
def test_a_queue_that_takes_long_to_fill_grows_to_its_limit_and_no_further(tmp_path, leak_mib):
    answer = fit(MODEL + REPLAY.replace("LEAK", str(leak_mib)), tmp_path)
    assert answer["needed_bytes"] / MIB == about(200_000 + leak_mib * 1_000_000)
