"""The manual's examples that need PyTorch. spec/manual_spec.lua runs the others."""

import os
import re
import sys
from pathlib import Path

import torch
from jobs import BUILD, TESTS, alloc, command, is_moonpool, run

CHECKOUT = TESTS.parents[2]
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
    Path(folder, "job.lua").write_text(examples("lua")[0])


def run_example():
    """It gives the example the names that the text takes for granted."""
    source, names = os.environ["EXAMPLE"], {"torch": torch, "train_for_a_few_steps": lambda: alloc(10)}
    names["model"] = torch.nn.Linear(8, 2)
    write_policy(".")
    if "composer" in source:
        from composer.models import ComposerClassifier

        names["model"] = ComposerClassifier(torch.nn.Linear(8, 2), num_classes=2)
    exec(source, names)
    alloc(1)
    return is_moonpool(), Path("job.pickle").exists(), "trainer" in names


def test_each_python_example_does_what_its_page_says():
    for source in examples("python"):
        expected = "moonpool" in source, "job.pickle" in source, "Trainer" in source
        assert run(run_example, "default" if "Callback" in source else None, EXAMPLE=source) == expected, source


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
    lines = {line for text in examples("sh") for line in text.splitlines() if line.startswith("moonpool fit")}
    assert lines
    for line in sorted(lines):
        path = f"{BUILD}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        assert (
            " fits on " in command("sh", "-c", line.replace("per-node 8", "per-node 2"), cwd=tmp_path, PATH=path).stdout
        )
