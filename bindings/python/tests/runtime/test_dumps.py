"""The dump and the message of the OOM that a job dies of, however and wherever the job ends."""

import os
import pickle
import posix
import re
import signal
import threading
from pathlib import Path

import pytest
import torch
from jobs import MIB, alloc, as_native, launch, on_moonpool

PROBING = """
import contextlib, os, signal, sys, time, torch

def alloc(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")

def probe_and_fail():
    for _ in range(70000):  # It fills the ring.
        alloc(1)
    for mib in range(5000, 5020):
        with contextlib.suppress(torch.OutOfMemoryError):
            alloc(mib)
"""


def failed_mib(path):
    trace = pickle.loads(path.read_bytes())["device_traces"][0]
    return [event for event in trace if event["action"] == "oom"][-1]["size"] // MIB


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("probe_and_fail()", 0),
        ("probe_and_fail(); os._exit(3)", 3),
        ("probe_and_fail(); os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("probe_and_fail(); os.kill(os.getpid(), signal.SIGTERM); time.sleep(100)", -signal.SIGTERM),
        ("worker = torch.multiprocessing.get_context('fork').Process(target=probe_and_fail); worker.start()", 0),
    ],
    ids=["exit", "os._exit", "sigkill", "sigterm", "forked_worker"],
)
def test_the_first_ooms_and_the_last_are_on_disk(tmp_path, ending, status):
    launch(PROBING + ending, "--policy", "oom_observer:reports=", cwd=tmp_path, status=status)
    assert sorted(map(failed_mib, tmp_path.rglob("*_snapshot.pickle"))) == [5000, 5001, 5002, 5019]


def signals():
    """Those that are blocked, ignored and caught."""
    return re.findall(r"Sig(?:Blk|Ign|Cgt):\s*(\w+)", Path("/proc/self/status").read_text())


@on_moonpool("oom_observer:reports=")
def test_an_oom_that_is_dumped_leaves_signals_and_os_exit_as_they_were():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A package that another test imported may have set it.
    alloc(1)
    threading.Thread().start()  # The C library takes a signal for itself with the first thread.
    before = signals()
    assert len(before) == 3 and not int(before[2], 16) >> (signal.SIGTERM - 1) & 1
    for mib in range(2000, 2005):
        pytest.raises(torch.OutOfMemoryError, alloc, mib)
        assert mib in map(failed_mib, Path().rglob("*_snapshot.pickle"))
        assert signals() == before and os._exit is posix._exit


@as_native(card_mib=1024, MOONPOOL_OUT="none")
def test_the_message_has_the_words_and_sizes_that_programs_match():
    kept = [alloc(200)]
    torch.cuda.set_per_process_memory_fraction(0.5)
    message = str(pytest.raises(torch.OutOfMemoryError, alloc, 2000).value)
    patterns = (
        r"^CUDA out of memory\. Tried to allocate (\S+ \w+)\. GPU 0 has a total capacity of (\S+ \w+) of which ",
        r"of which (\S+ \w+) is free\. ",
        r" (\S+ \w+) allowed; Of the allocated memory (\S+ \w+) is allocated by PyTorch, and (\S+ \w+) is reserved by "
        r"PyTorch but unallocated\.",
    )
    return len(kept), [re.search(pattern, message).groups() for pattern in patterns]


IN_LATIN_1 = r"""
import glob, os, pickle, torch, moonpool

class Net(torch.nn.Linear):
    def forward(self, x):
        kept = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        return kept, torch.empty(2 << 30, device="cuda")

def message_of(kind, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        return str(error), moonpool.why(), moonpool.report()

odd = os.fsdecode(b"caf\xe9")
moonpool.phase(odd), moonpool.tag(odd)
torch.cuda.memory._set_memory_metadata("x" + "\u00e9" * 200)  # It is cut within a character.
with moonpool.region(odd):
    net = Net(8, 8, device="cuda")
message, why, page = message_of(torch.OutOfMemoryError, net, None)
[path] = glob.glob(message.partition("`moonpool why` on ")[2])  # A shell, too, takes "?" for any byte.
tree = pickle.load(open(path, "rb"))
oom = [entry for entry in tree["device_traces"][0] if entry["action"] == "oom"][0]
assert oom["frames"][0]["filename"].endswith("donn?es/train.py") and tree["moonpool"]["run"]["run_name"] == "r?n"
assert "Net" in why.partition("Modules that hold the most")[2], why
assert "donn?es/none.lua" in message_of(moonpool.Error, moonpool.install, "none.lua")[0]
"""


def test_bytes_that_are_not_utf8_spoil_no_error_and_no_snapshot(tmp_path):
    folder = tmp_path / os.fsdecode(b"donn\xe9es")
    folder.mkdir()
    launch(IN_LATIN_1, cwd=folder, MOONPOOL_RUN_NAME=os.fsdecode(b"r\xe9n"))


def test_a_policy_that_fails_in_such_a_folder_says_so(tmp_path):
    folder = tmp_path / os.fsdecode(b"donn\xe9es")
    folder.mkdir()
    script = "import moonpool, torch\nmoonpool.install('none.lua')\ntorch.cuda.init()"
    assert re.search(r"RuntimeError: moonpool cannot start: .*donn\?es", launch(script, cwd=folder, status=1).stderr)
