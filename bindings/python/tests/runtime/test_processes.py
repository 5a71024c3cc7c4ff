"""Workers, ranks, shared tensors and the end of a job."""

import ctypes
import json
import os
import pickle
import socket

import pytest
import torch
from jobs import MIB, alloc, launch, on_moonpool

import moonpool

SHARING = """
import os, torch, torch.multiprocessing as mp

def receive(there, back):
    tensor = there.get()
    tensor.record_stream(torch.cuda.Stream())
    back.put((torch.cuda.get_allocator_backend(), tensor.cpu().tolist()))
    tensor.copy_(torch.tensor([7, 8, 9]))
    del tensor

if __name__ == "__main__":
    context = mp.get_context("spawn")
    there, back = context.SimpleQueue(), context.SimpleQueue()
    before, shared = torch.empty(1000, device="cuda"), torch.tensor([1, 2, 3]).cuda()
    there.put(shared)
    if os.environ["RECEIVER"] == "native":
        del os.environ["PYTHONPATH"]
    child = context.Process(target=receive, args=(there, back))
    child.start()
    child.join()
    print(child.exitcode, child.exitcode or back.get(), shared.cpu().tolist())
"""


@pytest.mark.parametrize("receiver", ["moonpool", "native"])
def test_a_tensor_on_plain_backing_is_shared_with_another_process(tmp_path, receiver):
    (tmp_path / "job.lua").write_text("return { split = function() return { plain = true } end }")
    result = launch(SHARING, "--policy", "job.lua", cwd=tmp_path, MOONPOOL_FAKE_BACKED="1", RECEIVER=receiver)
    assert result.stdout == f"0 ('{receiver}', [1, 2, 3]) [7, 8, 9]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_and_a_clean_exit(tmp_path, method):
    script = f"""
import moonpool, torch

kept = []

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        kept.clear()  # In a forked worker, this frees the parent's tensor.
        with moonpool.phase("decode"):
            moonpool.step()
        return torch.full((4,), index)

if __name__ == "__main__":
    kept.append(torch.empty(1 << 20, device="cuda"))
    loader = torch.utils.data.DataLoader(
        Rows(), batch_size=2, num_workers=2, pin_memory=True, multiprocessing_context="{method}")
    print(sum(batch.cuda(non_blocking=True).numel() for batch in loader), torch.cuda.memory_allocated())
"""
    (tmp_path / "job.lua").write_text(
        'local mp = require "moonpool" return { on_exit = function() mp.metrics { bye = 1 } mp.log "bye" end }'
    )
    result = launch(script, "--policy", "job.lua", cwd=tmp_path)
    assert result.stdout == f"32 {4 * MIB}\n"
    assert result.stderr.endswith("moonpool: bye\n") and result.stderr.count("bye") == 1


@on_moonpool()
def test_a_child_forked_before_cuda_starts_has_an_allocator_of_its_own():
    if not (child := os.fork()):
        os._exit(0 if alloc(20).is_cuda and moonpool.stats()["allocation.all.allocated"] == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0 and moonpool.stats()["allocation.all.allocated"] == 0


@on_moonpool()
def test_a_tag_does_nothing_in_a_child_that_cannot_start_cuda() -> None:
    assert torch.cuda.is_available()
    if not (child := os.fork()):
        moonpool.tag("decode")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def graph_and_pool() -> list[object]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.graph(graph):
        alloc(1).fill_(0)
    with torch.cuda.use_mem_pool(pool):
        alloc(30)
    return [graph, pool]


@on_moonpool()
def test_a_forked_child_may_drop_its_parents_graphs_and_pools() -> None:
    kept = graph_and_pool()
    if not (child := os.fork()):
        kept.clear()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@on_moonpool()
def test_graphs_and_pools_can_be_dropped_after_the_context_is_lost() -> None:
    kept = graph_and_pool()
    ctypes.CDLL("libcuda.so.1").fake_cuda_fail(b"cuMemCreate", 700, 1)
    with pytest.raises(RuntimeError, match="^CUDA error"):
        alloc(100)
    kept.clear()


def test_each_rank_has_its_own_files_and_one_that_is_killed_loses_none(tmp_path):
    (tmp_path / "job.lua").write_text("""
local mp = require "moonpool"
return {
  use = { mp.use("memory_monitor") },
  on_step = function(run) mp.snapshot():save("{run_name}/rank{rank}_step{step}.pickle") end,
}""")
    script = """
import glob, os, time, torch, torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).cuda())
optimizer = torch.optim.SGD(model.parameters())
own = torch.empty((100 + rank) << 20, dtype=torch.uint8, device="cuda")
for _ in range(2):
    model(torch.ones(8, 64, device="cuda")).sum().backward()
    optimizer.step()
while len(glob.glob("*/rank?_step2.pickle")) < 2:
    time.sleep(0.05)
if rank == 0:
    torch.empty(5 << 30, dtype=torch.uint8, device="cuda")
time.sleep(300)
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr=127.0.0.1", f"--master-port={port}"
    settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}
    result = launch(script, "--policy", "job.lua", cwd=tmp_path, through=torchrun, status=1, **settings)
    assert "OutOfMemoryError: CUDA out of memory." in result.stderr and "SIGTERM" in result.stderr
    assert result.stderr.count("the policy ignores max_split_size_mb") == 1

    [run] = tmp_path.glob("train-*")
    assert [path.name for path in run.glob("torch_traces/*.pickle")] == ["rank0_oom_snapshot.pickle"]
    assert not [path for path in run.rglob("*") if path.name.startswith(".") or path.suffix == ".tmp"]
    for rank in 0, 1:
        snapshot = pickle.loads((run / f"rank{rank}_step2.pickle").read_bytes())
        assert {segment["device"] for segment in snapshot["segments"]} == {rank}
        assert (100 + rank) * MIB in [block["size"] for s in snapshot["segments"] for block in s["blocks"]]
        [lines] = run.rglob(f"*rank{rank}*.jsonl")
        assert [json.loads(line)["step"] for line in lines.read_text().splitlines()] == [1, 2]
