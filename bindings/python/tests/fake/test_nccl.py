"""Jobs of several ranks over the fake NCCL, under torchrun."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import MIB, MOONPOOL, TESTS, TORCHRUN, command, on_moonpool, why
from torch import nn

RANKS, WIDTH, LAYERS = 3, 1536, 6
LAYER_BYTES = WIDTH * WIDTH * 4


def network():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(LAYERS)))


def live(which="current"):
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"]


def objects_arrive(rank):
    def of(sender):
        return {"rank": sender, "text": "x" * (50_000 * sender)}  # The last is more than moves of floats.

    everyone, found = [of(sender) for sender in range(RANKS)], [None] * RANKS
    dist.all_gather_object(found, of(rank))
    assert found == everyone
    found = [None] * RANKS if rank == 1 else None
    dist.gather_object(of(rank), found, dst=1)
    assert found == (everyone if rank == 1 else None)
    found = list(everyone) if rank == 2 else [None] * RANKS
    dist.broadcast_object_list(found, src=2)
    assert found == everyone
    found = [None]
    dist.scatter_object_list(found, everyone if rank == 0 else None)
    assert found == [of(rank)]
    found = [None] * RANKS
    if rank == 0:
        dist.send_object_list(everyone, dst=2)
    if rank == 2:
        dist.recv_object_list(found, src=0)
        assert found == everyone
    ends, found = dist.new_group([0, 2]), [None] * 2
    if rank != 1:
        dist.all_gather_object(found, rank, group=ends)
        assert found == [0, 2]


def barrier_waits_and_counts_add_up(rank):
    if rank == 1:
        time.sleep(0.3)
        Path("prepared").touch()
    dist.barrier()
    assert Path("prepared").exists()
    count = torch.tensor([10**rank], device="cuda")
    dist.all_reduce(count)
    assert count.item() == 111


def tokens_reach_their_experts(rank):
    """Rank r sends r + 1 shares to each, of more integers than move of floats."""
    share = 10_000
    sent, counts = torch.full((RANKS,), (rank + 1) * share, device="cuda"), torch.empty(RANKS, dtype=torch.long).cuda()
    dist.all_to_all_single(counts, sent)
    assert counts.tolist() == [share, 2 * share, 3 * share]
    ids = torch.empty(counts.sum(), dtype=torch.long, device="cuda")
    dist.all_to_all_single(ids, torch.full((sent.sum(),), rank, device="cuda"), counts.tolist(), sent.tolist())
    assert ids.bincount().tolist() == counts.tolist()


def ranks_agree_on_guesses(rank):
    for rows in 4, 4096:
        logits = nn.Linear(64, 50, device="cuda")(torch.randn(rows, 64, device="cuda")).detach()
        dist.all_reduce(logits)
        found = [None] * RANKS
        dist.all_gather_object(found, (logits.argmax(-1).tolist(), logits.isfinite().all().item()))
        assert found == [(found[0][0], True)] * RANKS


def routes_arrive():
    routes = nn.Linear(64, 64, device="cuda")(torch.ones(2048, 64, device="cuda")) > 0.5
    gathered = torch.empty(RANKS * 2048, 64, dtype=torch.bool, device="cuda")
    dist.all_gather_into_tensor(gathered, routes)
    assert gathered.sum().item() == RANKS * routes.sum().item() > 0


def distributed_tensors_have_values(rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    ids = distribute_tensor(torch.arange(12, device="cuda"), init_device_mesh("cuda", (RANKS,)), [Shard(0)])
    assert (ids * 2).to_local().tolist() == [8 * rank + 2 * at for at in range(4)]
    assert (ids > 4).sum().full_tensor().item() == 7


def ddp_has_its_buckets():
    model = network()
    before = live()
    model = nn.parallel.DistributedDataParallel(model)
    assert live() - before == pytest.approx(LAYERS * LAYER_BYTES, abs=MIB)
    for _ in range(3):  # The second step sends the buckets' new order through the device.
        model(torch.empty(1, WIDTH, device="cuda")).sum().backward()
        time.sleep(0.3)  # NCCL's watchdog holds the first buckets until it has looked.
    return model


def kinds_at_an_oom(model):
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    kinds = why(path=f"rank{dist.get_rank()}.pickle")["kinds"]
    return [kinds[kind] / (LAYERS * LAYER_BYTES) for kind in ("parameters", "gradients", "optimizer", "communication")]


def fsdp_gathers_one_layer_at_a_time():
    from torch.distributed.fsdp import fully_shard

    network()(torch.empty(1, WIDTH, device="cuda")).sum().backward()  # for cuBLAS's workspaces
    before, model, seen = live(), network(), []
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    sharded = live()
    assert sharded - before == LAYERS * LAYER_BYTES // RANKS
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: seen.append(live() - sharded))
    model(torch.empty(1, WIDTH, device="cuda")).sum().backward()
    # A layer has its whole weight, and the buffer into which that was gathered.
    assert seen == pytest.approx([2 * LAYER_BYTES] * LAYERS, abs=MIB), seen
    assert live() - sharded == pytest.approx(LAYERS * LAYER_BYTES // RANKS, abs=MIB)
    return model


def be_rank():
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    assert torch.cuda.device_count() == RANKS + 1 and torch.cuda.get_allocator_backend() == "moonpool"
    objects_arrive(rank)
    barrier_waits_and_counts_add_up(rank)
    tokens_reach_their_experts(rank)
    ranks_agree_on_guesses(rank)
    routes_arrive()
    distributed_tensors_have_values(rank)
    sharded = fsdp_gathers_one_layer_at_a_time()
    share = 1 / RANKS
    assert kinds_at_an_oom(sharded) == pytest.approx([share, share, 2 * share, 0], abs=0.001)
    assert kinds_at_an_oom(ddp_has_its_buckets()) == pytest.approx([1 + share, 1 + share, 2, 1], abs=0.001)
    dist.destroy_process_group()
    os.write(1, b"done\n")


def test_three_ranks_exchange_objects_and_train_under_ddp_and_fsdp(tmp_path):
    words = MOONPOOL, "run", "--fake", f"{RANKS + 1}x2GiB", "--", sys.executable, *TORCHRUN, f"--nproc-per-node={RANKS}"
    result = command(*words, __file__, cwd=tmp_path, MOONPOOL_OUT="none", PYTHONPATH=str(TESTS))
    assert result.stdout == "done\n" * RANKS and "lacks" not in result.stderr


@on_moonpool(has_values=False, MOONPOOL_STARTUP="moonpool._fake.start")
def test_objects_arrive_on_a_fake_that_is_preloaded_by_hand_if_its_startup_is_named():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    found = [None]
    dist.all_gather_object(found, {"words": "many" * 100})
    assert found == [{"words": "many" * 100}]
    dist.destroy_process_group()


if __name__ == "__main__":
    be_rank()
