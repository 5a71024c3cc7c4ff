"""`moonpool fit` gives no verdict where it cannot tell, and keeps the one that it has seen."""

import json
import sys
from pathlib import Path

import pytest
from jobs import MIB, MOONPOOL, command

STARTS = "import os, sys, threading, time, torch\nx = torch.empty(1 << 20, device='cuda')\n"
TRAINS = """
def train(steps):
    weight = torch.nn.Parameter(torch.zeros(8, device="cuda"))
    optimizer = torch.optim.AdamW([weight])
    for _ in range(steps):
        weight.sum().backward()
        optimizer.step()
"""


def fit(script, cwd, status, shell="{} | tee log"):
    (cwd / "train.py").write_text(script)
    words = "--card=8GiB", "--overhead=0", "--json", "--", "sh", "-c", shell.format(f"{sys.executable} train.py 2>&1")
    result = command(MOONPOOL, "fit", *words, cwd=cwd, status=status, TMPDIR=str(cwd))
    return json.loads(result.stdout), result.stderr


@pytest.mark.parametrize(
    ("script", "reason", "shown"),
    [
        (STARTS + "open('absent.csv')", "failed", 'train.py", line 3'),
        (STARTS + "sys.exit(3)", "ended with status 3", ""),
        (STARTS + "os.kill(os.getpid(), 9)", "was killed", ""),
        (STARTS + "threading.Thread(target=open, args=['absent.csv']).start()", "failed", "absent.csv"),
        (STARTS + TRAINS + "train(0)", "never stepped", ""),
        (
            STARTS + TRAINS + "spare = torch.optim.Adam([x.requires_grad_()])\ntrain(10**9)",
            "not stepped after 10",
            "",
        ),
    ],
    ids=["error", "status", "signal", "thread", "no step", "second optimiser"],
)
def test_a_job_that_did_not_do_its_work_has_no_verdict_even_behind_a_pipe(tmp_path, script, reason, shown):
    answer, errors = fit(script, tmp_path, 2)
    assert answer["fits"] is None and reason in answer["reason"] and "no verdict" in errors and shown in errors


@pytest.mark.parametrize("failure", ["import torch; open('absent.csv')", "raise SystemExit('absent.csv')"])
def test_a_later_script_that_fails_before_cuda_spoils_the_verdict_of_an_earlier(tmp_path, failure):
    script = f"import os\nif os.environ['PASS'] == '2':\n    {failure}\n{STARTS}"
    assert "absent.csv" in fit(script, tmp_path, 2, "for n in 1 2; do PASS=$n {} | cat; done")[1]


def test_a_dead_worker_that_nobody_reaps_is_noticed(tmp_path):
    script = f"import os, time, torch\n{TRAINS}\nif os.fork():\n    time.sleep(1e6)\ntrain(1)\nos.abort()"
    assert "was killed by signal 6" in fit(script, tmp_path, 2)[0]["reason"]


def test_an_oom_stays_a_verdict_when_the_larger_run_fails(tmp_path):
    answer, errors = fit(STARTS + "torch.empty(1 << 32, device='cuda')\nopen('absent.csv')", tmp_path, 1)
    assert answer["fits"] is False and answer["needed_bytes"] > 8192 * MIB
    assert "need is unknown" in answer["notes"][0] and "absent.csv" in errors


def test_an_oom_that_was_caught_is_no_verdict_on_a_job_that_fails_anyway(tmp_path):
    script = "try:\n    torch.empty(1 << 32, device='cuda')\nexcept torch.OutOfMemoryError:\n    pass\nopen('absent')"
    assert fit(STARTS + script, tmp_path, 2)[0]["fits"] is None


def test_an_early_peak_outlasts_the_ring_and_a_reset_of_the_statistics(tmp_path):
    script = """
torch.empty(6 << 30, dtype=torch.uint8, device="cuda")
torch.cuda.reset_peak_memory_stats()
for _ in range(550000):
    torch.empty(1024, device="cuda")
"""
    answer = fit(STARTS + script, tmp_path, 0)[0]
    for verdict in answer, answer["pytorch"]:
        assert 6148 <= verdict["needed_bytes"] / MIB <= 6148 + 40


def test_a_full_disk_is_named(tmp_path):
    answer = fit(STARTS + "open('/dev/full', 'wb', 0).write(b'weights')", tmp_path, 2)[0]
    assert "disk is full" in answer["reason"] and "TMPDIR" in answer["reason"]


@pytest.mark.parametrize("options", [[], ["--write"]])
def test_nothing_is_left_in_shared_memory(tmp_path, options):
    name = f"moonpool-test-{tmp_path.parent.name}-{tmp_path.name}"
    script = f"from multiprocessing.shared_memory import SharedMemory\nkept = SharedMemory({name!r}, True, 8)\n"
    (tmp_path / "train.py").write_text(STARTS + TRAINS + script + "open('best.pt', 'w')\ntrain(10**9)")
    words = "fit", "--card=8GiB", *options, "--json", "--", sys.executable, "train.py"
    answer = json.loads(command(MOONPOOL, *words, cwd=tmp_path).stdout)
    assert not Path("/dev/shm", name).exists() and (tmp_path / "best.pt").exists() == bool(options)
    assert (str(tmp_path / "best.pt") in answer["files"]["made"]) == (not options)


@pytest.mark.slow
def test_a_job_that_hangs_is_given_up_with_its_line(tmp_path):
    answer = fit(STARTS + "threading.Event().wait()", tmp_path, 2)[0]
    assert "has done nothing for 90 s" in answer["reason"] and "train.py:3" in answer["reason"]
