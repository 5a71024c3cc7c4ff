"""`moonpool fit` on real jobs. spec/lua/fit has its search and its command line."""

import json
import os
import subprocess
import sys
import time

import pytest
from jobs import FOREVER, MIB, MOONPOOL, TORCHRUN, command, environment

# 128 MiB of weights. A unit of batch keeps 16 MiB for each of 8 layers, and the backward pass adds one more.
TRAIN = """
import os, subprocess, sys, torch
from torch import nn
helper = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("pids", "a").write(f"{os.getpid()} {helper.pid} ")
model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(int(sys.argv[2])):
    model(torch.empty(int(sys.argv[1]) * 2048, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model.state_dict(), "checkpoint")
"""
RARE = """rare = nn.Parameter(torch.empty(1 << 28, device="cuda"))
rare.grad, second = torch.empty_like(rare), torch.optim.Adam([rare], fused=True)
"""
RARELY = "    optimizer.zero_grad(); step % 8 == 7 and second.step()"


def fit(script, *words, cwd, status=0):
    (cwd / "train.py").write_text(script)
    return command(MOONPOOL, "fit", *words, cwd=cwd, status=status, TMPDIR=str(cwd))


def survivors(folder):
    return [pid for pid in (folder / "pids").read_text().split() if os.path.exists(f"/proc/{pid}")]


def test_a_job_is_taken_to_its_end_once_it_has_settled_and_leaves_nothing(tmp_path):
    result = fit(TRAIN, "--card=h100", "--write", "--json", "--", sys.executable, "train.py", 10, FOREVER, cwd=tmp_path)
    answer = json.loads(result.stdout)
    assert answer["fits"] and answer["settled"] and 3 <= answer["steps"] <= 7 and answer["pytorch"]["fits"]
    kinds = [answer["kinds_after_step"][kind] / MIB for kind in ("parameters", "gradients", "optimizer")]
    assert kinds == [128, 128, 256] and answer["kinds"]["activations"] / MIB == pytest.approx(10 * 160, rel=0.02)
    # At the peak there is one gradient, and cuBLAS has its workspaces.
    assert (answer["needed_bytes"] - answer["overhead_bytes"]) / MIB == pytest.approx(
        384 + 16 + 2 * 32 + 10 * 160, rel=0.03
    )
    assert "made-up weights" in result.stderr.splitlines()[0] and not survivors(tmp_path)
    assert (tmp_path / "checkpoint").exists() and not [*tmp_path.glob("moonpool-fit-*")]


def test_the_largest_batch_is_found_in_a_few_runs(tmp_path):
    words = (
        "--card",
        "4GiB",
        "--overhead",
        "1GiB",
        "--write",
        "--largest",
        "1..256",
        "--",
        sys.executable,
        "train.py",
        "{}",
        FOREVER,
    )
    result = fit(TRAIN, *words, cwd=tmp_path)
    assert f"The largest that fits on 4,096 MiB is {(3072 - 384 - 32) // 160}." in result.stdout
    assert "256 does not fit" in result.stderr and len((tmp_path / "pids").read_text().split()) <= 2 * 5


def test_an_optimiser_that_steps_seldom_is_waited_for(tmp_path):
    script = TRAIN.replace("for step in", RARE + "for step in").replace("    optimizer.zero_grad()", RARELY)
    result = fit(script, "--card", "h100", "--json", "--", sys.executable, "train.py", 1, FOREVER, cwd=tmp_path)
    assert json.loads(result.stdout)["kinds_after_step"]["optimizer"] // MIB == 256 + 2 * 1024


def test_caught_ooms_and_the_jobs_own_settings_count(tmp_path):
    script = """
import os
os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
import torch
try:
    torch.empty(1 << 40, device="cuda")
except torch.OutOfMemoryError:
    torch.empty(800 << 18, device="cuda")
    kept = torch.empty(2 << 18, device="cuda"), torch.empty(900 << 18, device="cuda")
"""
    words = "--card", "1GiB", "--overhead", "0", "--json", "--", sys.executable, "train.py"
    answer = json.loads(fit(script, *words, cwd=tmp_path).stdout)
    assert answer["fits"] and answer["pytorch"]["fits"] and "caught 1 OOM" in answer["notes"][0]


BESIDE = """
import ctypes, torch
assert torch.cuda.get_device_name() == "Tesla T4"
kept = torch.empty(600 << 18, device="cuda")
assert not ctypes.CDLL("libcuda.so.1").cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1000 << 20))
"""


def test_a_librarys_own_memory_counts_under_its_name_on_a_card_that_keeps_its_own(tmp_path):
    words = "--card=t4:1GiB", "--json", "--", sys.executable, "train.py"
    answer = json.loads(fit(BESIDE, *words, cwd=tmp_path, status=1).stdout)
    assert answer["overhead"] == [{"name": "context", "bytes": 141 * MIB}, {"name": "ctypes", "bytes": 1000 * MIB}]
    assert answer["needed_bytes"] == (141 + 1000 + 600) * MIB and not answer["pytorch"]["fits"]
    assert "ctypes was refused memory" in answer["notes"][0]


def test_memory_that_a_library_has_given_back_is_not_added_to_a_later_peak(tmp_path):
    script = """
import ctypes, torch
driver, block, first = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), torch.empty(100 << 18, device="cuda")
assert not driver.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(700 << 20)) and not driver.cudaFree(block)
second = torch.empty(600 << 18, device="cuda")
"""
    words = "--card=t4:1GiB", "--overhead=20MiB", "--json", "--", sys.executable, "train.py"
    answer = json.loads(fit(script, *words, cwd=tmp_path).stdout)
    assert answer["needed_bytes"] == answer["pytorch"]["needed_bytes"] == (20 + 100 + 700) * MIB


def test_a_fit_that_is_killed_takes_its_job_with_it(tmp_path):
    words = [
        MOONPOOL,
        "fit",
        "--card",
        "8GiB",
        "--write",
        "--",
        "sh",
        "-c",
        "setsid sleep 600 & echo $$ $! >next; mv next pids; wait",
    ]
    with subprocess.Popen(words, cwd=tmp_path, env=environment(TMPDIR=str(tmp_path))) as process:
        while not (tmp_path / "pids").exists():
            time.sleep(0.02)
        process.kill()
    deadline = time.monotonic() + 30
    while list(tmp_path.glob("moonpool-fit-*")) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not survivors(tmp_path) and not list(tmp_path.glob("moonpool-fit-*"))


ACCELERATE = """
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
accelerator = Accelerator(mixed_precision="bf16")
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(8)))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
assert gather_object([accelerator.process_index]) == [0, 1]
accelerator.wait_for_everyone()
while True:
    rows = 2048 * (10 if accelerator.process_index else 1)
    accelerator.backward(model(torch.empty(rows, 2048, device=accelerator.device)).sum())
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_worst_rank_of_an_accelerate_job_is_reported(tmp_path):
    launcher = sys.executable, *TORCHRUN, "--nproc-per-node=2"
    result = fit(ACCELERATE, "--card", "2x2560MiB", "--json", "--", *launcher, "train.py", cwd=tmp_path, status=1)
    answer = json.loads(result.stdout)
    assert (answer["fits"], answer["rank"], answer["overhead_bytes"]) == (False, 1, (510 + 213 + 544) * MIB)
    assert [part["name"] for part in answer["overhead"]] == ["context", "NCCL"]
    kinds = [answer["kinds_after_step"][k] / MIB for k in ("parameters", "gradients", "optimizer", "communication")]
    assert kinds == pytest.approx([128, 128, 256, 128], rel=0.001)
