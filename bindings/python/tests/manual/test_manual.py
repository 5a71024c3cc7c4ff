"""The manual's examples that need PyTorch. spec/manual_spec.lua runs the others."""

import json
import os
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from jobs import BUILD, CHECKOUT, MIB, alloc, command, is_moonpool, run

import moonpool

SLOW_IMPORTS = ["composer", "lightning", "transformers.trainer"]
TRAIN = """
import os, torch
torch.empty(1, device="cuda")
os.write(1, f"[{torch.cuda.get_allocator_backend()}]".encode())
"""


def examples(language):
    pages = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
    return [text for page in pages for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


def write_policy(folder):
    Path(folder, "job.lua").write_text("return { round = function(request) return request.size + 4096 end }")


# ---- What an example in Python must have done, by words that it has. Each gets the example's names. ----


def has_saved_the_trace(names):
    trace = pickle.loads(Path("job.pickle").read_bytes())["device_traces"][0]
    [event] = [event for event in trace if event["action"] == "alloc" and event["size"] == 10 * MIB]
    assert "train_for_a_few_steps" in [frame["name"] for frame in event["frames"]]


def has_loaded_the_policy(names):
    before, tensor = torch.cuda.memory_allocated(), alloc(0.5)
    assert torch.cuda.memory_allocated() - before == tensor.nbytes + 4096


def has_only_the_optimisers_state_on_the_host(names):
    assert moonpool.stats()["host_live_bytes"] == 2 * names["weights"].nbytes  # Adam's two moments


def has_slept_and_woken(names):
    needed = names["engine"].weight.nbytes + names["cache"].nbytes
    assert needed <= names["while_training"]["asleep_bytes"] <= 1.1 * needed
    assert moonpool.stats()["asleep_bytes"] == 0


def has_given_its_trainer_the_callback(names):
    trainer = names["trainer"]
    holder = getattr(trainer, "callback_handler", trainer if hasattr(trainer, "callbacks") else trainer.state)
    assert sum(isinstance(callback, names["MoonpoolCallback"]) for callback in holder.callbacks) == 1


def has_named_the_run(names):
    assert moonpool.snapshot()["moonpool"]["run"]["run_name"] == names["trainer"].args.run_name


EFFECTS = {
    '_dump_snapshot("job.pickle")': has_saved_the_trace,
    '"job.lua"': has_loaded_the_policy,
    '"on_host"': has_only_the_optimisers_state_on_the_host,
    "moonpool.sleep(": has_slept_and_woken,
    "MoonpoolCallback()": has_given_its_trainer_the_callback,
    "run_name=": has_named_the_run,
}


def run_example(source):
    """It gives the example the names that the text takes for granted."""

    def train_for_a_few_steps():
        alloc(10)
        names["while_training"] = is_moonpool() and moonpool.stats()

    names = {"torch": torch, "train_for_a_few_steps": train_for_a_few_steps, "model": torch.nn.Linear(8, 2)}
    write_policy(".")
    if "composer" in source:
        from composer.models import ComposerClassifier

        names["model"] = ComposerClassifier(torch.nn.Linear(8, 2), num_classes=2)
    exec(source, names)
    alloc(1)
    assert is_moonpool() == ("moonpool" in source)
    for words, check in EFFECTS.items():
        if words in source:
            check(names)


@pytest.mark.parametrize("source", examples("python"), ids=lambda source: source.splitlines()[-1].strip()[:40])
def test_each_python_example_does_what_its_page_says(source):
    assert any(words in source for words in EFFECTS), "Add to EFFECTS what this example must do."
    run(run_example, "default" if "Callback" in source else None, options={"source": source})


# ---- Commands ----


def test_each_way_to_start_a_job_works(tmp_path):
    """Here there is no GPU, and two ranks stand for eight."""
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "build").symlink_to(BUILD)
    write_policy(tmp_path)
    scripts = set()
    for text in examples("sh"):
        lines = {line for line in text.splitlines() if line.startswith("moonpool run")}
        scripts |= lines or ({text} if "python train.py" in text and "moonpool fit" not in text else set())
    assert len(scripts) >= 2
    for script in sorted(scripts):
        here = script.replace("run --policy", "run --fake 1GiB --policy").replace("per-node 8", "per-node 2")
        path = f"{BUILD}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        backend = "[moonpool]" if "moonpool run" in script else "[native]"
        assert command("sh", "-c", here, cwd=tmp_path, PATH=path).stdout == backend * (1 + ("torchrun" in script))


def test_each_fit_example_gives_a_verdict(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "train.sbatch").write_text("srun python train.py\n")
    commands = [line for text in examples("sh") for line in text.replace("&&\n", "&&").splitlines()]
    lines = {line for line in commands if line.startswith("moonpool fit")}
    assert lines
    for line in sorted(lines):
        path = f"{BUILD}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        printed = command("sh", "-c", line.replace("per-node 8", "per-node 2"), cwd=tmp_path, PATH=path).stdout
        assert (
            json.loads((tmp_path / "fit.json").read_text())["fits"] if ">fit.json" in line else " fits on " in printed
        )
