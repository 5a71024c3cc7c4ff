"""Looking into a PyTorch job while it trains."""

import json
import os
import subprocess
import sys

import pexpect
from jobs import MOONPOOL, command, environment, on_moonpool

import moonpool

LEAKING = """
import os, select, sys, torch
model = torch.nn.Linear(1024, 1024, device="cuda")
optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
def remember(loss):
    kept.append(loss.detach().repeat(1024))
while not select.select([sys.stdin], [], [], 0.02)[0]:
    loss = model(torch.empty(8, 1024, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    remember(loss)
    if len(kept) == 8:
        print(flush=True)
"""


def test_the_repl_top_and_reload_reach_a_job_that_is_training(tmp_path):
    (tmp_path / "train.py").write_text(LEAKING)
    variables = {"MOONPOOL_SOCKETS": str(tmp_path / "s"), "XDG_STATE_HOME": str(tmp_path), "TERM": "xterm"}
    words = MOONPOOL, "run", "--fake", "1GiB", "--run-name", "leaky", "--", sys.executable, "train.py"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, cwd=tmp_path, env=environment(**variables), text=True, **pipes) as job:
        job.stdout.readline()
        (row,) = json.loads(command(MOONPOOL, "top", "--json", cwd=tmp_path, **variables).stdout)
        assert (row["pid"], row["run_name"], row["policy"]) == (job.pid, "leaky", "default") and row["step"] >= 8
        with pexpect.spawn(MOONPOOL, ["repl", str(job.pid)], env=environment(**variables), encoding="utf-8") as repl:
            for line, answer in (
                ("watch('#diff()', 0.3, 2)", r"\n[1-9]\r"),
                ("diff()", r"KiB .* train.py:6 remember"),
                ("reload('leak_watch')", "It now runs leak_watch"),
            ):
                repl.expect_exact("moonpool> ")
                repl.sendline(line)
                repl.expect(answer)
        assert any("may be leaking: train.py:6 remember" in line for line in job.stderr)
    assert job.returncode == 0 and not list((tmp_path / "s").iterdir())


def sockets():
    links = (os.readlink(entry) for entry in os.scandir("/proc/self/fd"))
    return sum(link.startswith("socket:") for link in links)


@on_moonpool()
def test_a_forked_child_has_no_socket():
    moonpool.stats()
    count = sockets()
    if not (child := os.fork()):
        os._exit(sockets())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == count - 1
