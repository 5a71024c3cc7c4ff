"""Jobs for test_machines.py. The first argument names one, which each rank runs."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WIDTH, LAYERS, ROWS = 2048, 8, 1024
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAST = WORLD - 1


def block():
    return nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH, bias=False))


def network():
    with torch.device("cuda"):
        return nn.Sequential(*(block() for _ in range(LAYERS)))


def train(model, step=None):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for _ in range(4):
        rows = torch.randn(ROWS, WIDTH, device="cuda")
        step(rows) if step else model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def mesh_of(**sizes):
    return dist.device_mesh.init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    return model


def ddp():
    train(nn.parallel.DistributedDataParallel(network()))


def fsdp2():
    """It ends with both kinds of checkpoint, and rank 0 gathers the whole model on its card."""
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = shard(network(), mesh_of(dp=WORLD))
    train(model)
    checkpoint.save(get_model_state_dict(model), checkpoint_id="saved")
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert sum(tensor.numel() for tensor in whole.values()) == LAYERS * 6 * WIDTH * WIDTH


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = network(), mesh_of(dp=2, tp=WORLD // 2)
    for part in model:
        parallelize_module(part, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(shard(model, mesh["dp"]))


def pipeline():
    """Of three stages, the middle one has the most layers."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    mesh = mesh_of(pp=3, dp=WORLD // 3)
    at = mesh["pp"].get_local_rank()
    model = shard(network()[: (1, 6, 1)[at]], mesh["dp"])
    stage = PipelineStage(model, at, 3, torch.device("cuda"), group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    train(model, lambda rows: schedule.step(*[rows][: at == 0], target=rows if at == 2 else None))


def zero(stage):
    import deepspeed

    model = network().bfloat16()
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 2 * 10**7},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for _ in range(4):
        engine.backward(engine(torch.randn(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)).float().square().mean())
        engine.step()


def roles():
    """Ranks 4 and 5 are a group of their own, and hold 1 GiB."""
    dist.new_group([4, 5])
    held = torch.empty((RANK in (4, 5)) << 30, dtype=torch.uint8, device="cuda")
    dist.barrier()
    del held


def collectives(group, device):
    """Each rank gives 3, except that rank 0 gives 5."""
    own, everyone = (5 if RANK == 0 else 3), [5] + [3] * LAST

    def numbers(*values):
        return torch.tensor(values, device=device)

    for how, expected in ((dist.ReduceOp.SUM, sum(everyone)), (dist.ReduceOp.MAX, 5), (dist.ReduceOp.MIN, 3)):
        dist.all_reduce(total := numbers(own), how, group)
        assert total.item() == expected
    dist.reduce(total := numbers(own), 0, group=group)
    assert RANK or total.item() == sum(everyone)
    dist.all_gather_into_tensor(found := numbers(*[0] * WORLD), numbers(own), group)
    assert found.tolist() == everyone
    dist.reduce_scatter_tensor(total, numbers(*range(WORLD)) * own, group=group)
    assert total.item() == RANK * sum(everyone)
    dist.all_to_all_single(found, numbers(*[own] * WORLD), group=group)
    assert found.tolist() == everyone
    dist.all_to_all_single(
        sent := numbers(*[0] * sum(everyone)), numbers(*[7] * own * WORLD), everyone, [own] * WORLD, group
    )
    assert sent.tolist() == [7] * sum(everyone)

    dist.all_gather_object(found := [None] * WORLD, "x" * own, group)
    assert found == ["x" * count for count in everyone]
    dist.gather_object("x" * own, found := None if RANK else [None] * WORLD, group=group)
    assert RANK or found == ["x" * count for count in everyone]
    dist.scatter_object_list(found := [None], None if RANK else list(range(WORLD)), group=group)
    assert found == [RANK]
    for root in range(WORLD):
        dist.broadcast_object_list(found := [f"from {RANK:4}" if root == RANK else None], root, group)
        assert found == [f"from {root if root == LAST else 0:4}"]
    dist.barrier(group)


def played():
    """For a job of which only the first and the last rank run."""
    collectives(None, "cuda")
    collectives(gloo := dist.new_group(backend="gloo"), "cpu")
    dist.monitored_barrier(gloo)
    nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda(), process_group=gloo)(
        torch.ones(8).cuda()
    ).sum().backward()

    rows = mesh_of(across=2, along=WORLD // 2, alone=1)["along"].get_group()
    dist.all_reduce(count := torch.tensor([2], device="cuda"), group=rows)
    assert count.item() == WORLD
    dist.gather_object("alone", found := None if RANK else [None] * (WORLD // 2), group=rows, group_dst=0)
    assert RANK or found == ["alone"] * (WORLD // 2)

    passed, ring = torch.zeros(4, dtype=torch.long, device="cuda"), torch.arange(4, device="cuda")
    calls = dist.P2POp(dist.isend, ring, (RANK + 1) % WORLD), dist.P2POp(dist.irecv, passed, (RANK - 1) % WORLD)
    for work in dist.batch_isend_irecv(list(calls)):
        work.wait()
    assert passed.tolist() == [0, 1, 2, 3]

    store = dist.TCPStore("127.0.0.1", int(os.environ["NAMED_PORT"]) + 1, WORLD, RANK == 0)
    store.set(f"address/{RANK}", "here")
    store.add("arrived", 1)
    assert [store.get(f"address/{rank}") for rank in range(WORLD)] == [b"here"] * WORLD
    dist.barrier()
    assert store.add("arrived", 0) == WORLD
    dist.barrier()


def hello():
    dist.all_reduce(count := torch.tensor([1], device="cuda"))
    assert count.item() == WORLD


if __name__ == "__main__":
    name, *words = (word for word in sys.argv[1:] if not word.startswith("--"))
    torch.cuda.set_device(card := int(os.environ["LOCAL_RANK"]))
    bound = torch.device("cuda", card) if "--bound" in sys.argv else None
    address = f"tcp://127.0.0.1:{os.environ['NAMED_PORT']}" if "--tcp" in sys.argv else None
    dist.init_process_group("nccl", address, rank=RANK, world_size=WORLD, device_id=bound)
    globals()[name](*words)
    dist.destroy_process_group()
