"""`moonpool fit` with several processes on a card, several cards, and a plot."""

import json
import sys
from xml.etree import ElementTree

import pytest
from jobs import MIB, MOONPOOL, TORCHRUN, command, probe_library

# Each process is forked before CUDA starts, so that PyTorch is imported once.
PROCESSES = """
import multiprocessing, sys, torch
from multiprocessing import Event, Process
multiprocessing.set_start_method("fork")
def hold(mib, has_it, may_end, gives_back=False):
    kept = torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    if gives_back:
        del kept
        torch.cuda.empty_cache()
    has_it.set()
    may_end.wait()
ready, done = Event(), Event()
engine = Process(target=hold, args=(1200, ready, done, "turns" in sys.argv))
engine.start()
ready.wait()
if "after" in sys.argv:
    done.set(), engine.join()
try:
    kept = torch.empty(1600 << 20, dtype=torch.uint8, device="cuda")
finally:
    done.set(), engine.join()
"""

TRAIN = """
import sys, torch
from torch import nn
open("runs", "a").write("x")
model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
rows = torch.cuda.get_device_properties(0).total_memory >> 18 if "adapts" in sys.argv else 20 * 2048
for step in range(5):
    model(torch.empty(rows, 2048, device="cuda")).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

# As TRL runs vLLM: the engine's pool sleeps while the trainer peaks.
COLOCATED = """
import ctypes, sys, torch
sys.modules["vllm.v1.worker.gpu_worker"] = sys
engine = ctypes.CDLL(sys.argv[1])
source = torch.cuda.memory.CUDAPluggableAllocator(sys.argv[1], "supply_sleeper", "keep")
pool = torch.cuda.MemPool(source.allocator())
with torch.cuda.use_mem_pool(pool):
    cache = torch.empty(1000 << 20, dtype=torch.uint8, device="cuda")
for _ in range(2):
    assert not engine.fall_asleep()
    torch.empty(1600 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert not engine.wake_up()
"""

# As vLLM reads its sampler's kernel, and passes the tokens on.
SCHEDULER = """
import torch, types
class Scheduler:
    vllm_config = types.SimpleNamespace(model_config=types.SimpleNamespace(get_vocab_size=lambda: 1000))
    def update_from_output(self, scheduled, output):
        return output.sampled_token_ids
    def step(self):
        count = torch.ones(1, dtype=torch.long, device="cuda")
        torch.ops.moonpool_values.stand_in_for([count])
        tokens = torch.zeros(count.item(), dtype=torch.long, device="cuda")
        return self.update_from_output(None, types.SimpleNamespace(sampled_token_ids=[tokens.tolist(), []]))
"""


def fit(script, options, *arguments, cwd, status=0, through=()):
    (cwd / "train.py").write_text(script)
    words = MOONPOOL, "fit", *options.split(), "--", sys.executable, *through, "train.py", *arguments
    return command(*words, cwd=cwd, status=status).stdout


def test_processes_on_one_card_add_up(tmp_path):
    answer = json.loads(fit(PROCESSES, "--card 2400MiB --overhead 100MiB --json", cwd=tmp_path, status=1))
    assert answer["needed_bytes"] == answer["pytorch"]["needed_bytes"] == (1200 + 1600 + 2 * 100) * MIB
    assert [process["bytes"] // MIB for process in answer["processes"]] == [1700, 1300]


def test_processes_that_follow_each_other_do_not_add_up(tmp_path):
    answer = json.loads(fit(PROCESSES, "--card 2400MiB --overhead 100MiB --json", "after", cwd=tmp_path))
    assert answer["needed_bytes"] == 1700 * MIB and not answer["processes"]


def test_a_verdict_that_rests_on_taking_turns_says_so(tmp_path):
    printed = " ".join(fit(PROCESSES, "--card 2400MiB --overhead 100MiB", "turns", cwd=tmp_path).split())
    assert "It fits on 2,400 MiB, as long as its processes take turns." in printed
    assert "moonpool 1,800 MiB" in printed and "it needs 3,000 MiB" in printed


def test_a_pool_that_its_library_puts_to_sleep_does_not_count_meanwhile(tmp_path):
    answer = json.loads(fit(COLOCATED, "--card 2GiB --overhead 100MiB --json", probe_library(), cwd=tmp_path))
    assert answer["needed_bytes"] == answer["pytorch"]["needed_bytes"] == 1700 * MIB and answer["pytorch"]["fits"]
    assert answer["overhead"] == [{"name": "context", "bytes": 100 * MIB}] and answer["overhead_bytes"] == 100 * MIB
    assert "vLLM sizes its KV cache by the card" in " ".join(answer["notes"])


def test_an_engine_that_runs_out_has_no_need_from_a_larger_card(tmp_path):
    printed = fit(COLOCATED, "--card 1500MiB --overhead 100MiB", probe_library(), cwd=tmp_path, status=1)
    assert "Its need is unknown: on a larger card, vLLM would take more" in printed


def test_vllms_tokens_are_a_choice_from_the_middle_of_the_vocabulary(tmp_path):
    (folder := tmp_path / "site-packages/vllm/v1/core/sched").mkdir(parents=True)
    (tmp_path / "site-packages/vllm/__init__.py").touch()
    (folder / "scheduler.py").write_text(SCHEDULER)
    script = f"""import sys
sys.path.insert(0, "{tmp_path}/site-packages")
from vllm.v1.core.sched.scheduler import Scheduler
assert Scheduler().step() == [[500], []]"""
    answer = json.loads(fit(script, "--card 1GiB --json", cwd=tmp_path))
    assert answer["fits"] and {guess["basis"] for guess in answer["guesses"]} == {"choice"}


def test_an_engine_that_vllm_has_to_kill_still_gives_its_need(tmp_path):
    (tmp_path / "vllm.py").touch()
    script = """import multiprocessing, signal, time, torch, vllm
def serve():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    kept = torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
    ready.set(), time.sleep(600)
context = multiprocessing.get_context("fork")
ready, engine = context.Event(), context.Process(target=serve)
engine.start(), ready.wait(), engine.terminate(), engine.join(1), engine.kill(), engine.join()"""
    assert json.loads(fit(script, "--card 1GiB --overhead 0 --json", cwd=tmp_path))["needed_bytes"] == 600 * MIB


def test_a_rank_that_strays_is_named_with_its_line(tmp_path):
    script = """import os, torch
pretrained = torch.empty(500 << 18, device="cuda")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("gloo")
weights = torch.empty(100 << 18, device="cuda")
torch.distributed.barrier()
"""
    through = *TORCHRUN, "--nproc-per-node=2"
    answer = json.loads(fit(script, "--card 2GiB --overhead 20MiB --json", cwd=tmp_path, through=through))
    assert answer["needed_bytes"] == (2 * 520 + 100) * MIB
    assert any(
        "Rank 1 strays onto card 0, which is rank 0's, with 520 MiB, mostly from train.py:2" in note
        for note in answer["notes"]
    )


def test_cards_that_differ_only_in_size_share_two_runs(tmp_path):
    options = "--card 1GiB,8GiB,2GiB,6GiB,3GiB --overhead 0 --write --json"
    answer = json.loads(fit(TRAIN, options, cwd=tmp_path, status=1))
    verdicts = [(card["card"], card["fits"]) for card in answer["cards"]]
    assert verdicts == [("1GiB", False), ("8GiB", True), ("2GiB", False), ("6GiB", True), ("3GiB", False)]
    for card in answer["cards"]:  # Weights and their state, and 160 MiB for each unit of batch.
        assert card["needed_bytes"] / MIB == pytest.approx(384 + 20 * 160, rel=0.03)
    assert answer["fits"] is False
    assert (
        tmp_path / "runs"
    ).read_text() == "xx" + "x"  # One more measures mixed precision, for all three small cards.


@pytest.mark.slow
def test_a_job_that_sizes_itself_by_its_card_is_run_on_each(tmp_path):
    printed = fit(TRAIN, "--card 2GiB,32GiB --overhead 0", "adapts", cwd=tmp_path)
    assert printed.startswith("It fits on 2GiB and 32GiB.")


def test_the_plot_has_the_runs_kinds_and_phases(tmp_path):
    script = TRAIN.replace("for step in", "import moonpool\nmoonpool.phase('<warm & up>')\nfor step in")
    fit(script, "--card 8GiB --plot run.svg", cwd=tmp_path)
    titles = {title.text for title in ElementTree.parse(tmp_path / "run.svg").findall(".//{*}title")}
    assert {"parameters", "gradients", "optimiser state", "activations", "<warm & up>"} <= titles


POOL = """import multiprocessing, torch
def train(_):
    layer, held = torch.nn.Linear(8, 8, device="cuda"), torch.empty(5 << 30, dtype=torch.uint8, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(10**6):
        layer(held[:8].float()).sum().backward()
        optimizer.step()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(train, range(2))
"""


@pytest.mark.slow
def test_the_workers_of_a_pool_add_up(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    words = "fit", "--json", "--card=8GiB", "--overhead=0", "--", sys.executable, "pool.py"
    answer = json.loads(command(MOONPOOL, *words, cwd=tmp_path, status=1).stdout)
    assert 0 <= answer["needed_bytes"] / MIB - 2 * 5 * 1024 < 128


@pytest.mark.slow
def test_a_process_that_a_script_starts_after_a_sleep_is_waited_for(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    run = f"{sys.executable} -c 'import pool; pool.train(0)'"
    words = "fit", "--json", "--card=16GiB", "--overhead=0", "--", "sh", "-c", f"{run} & sleep 40; {run}; wait"
    answer = json.loads(command(MOONPOOL, *words, cwd=tmp_path).stdout)
    assert 0 <= answer["needed_bytes"] / MIB - 2 * 5 * 1024 < 128
