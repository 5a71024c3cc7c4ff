"""Two processes on one card under `share`. The other one is busy, and has data in a region that it offers."""

from multiprocessing.connection import Connection

import torch
from kit import MIB, block, load_kernels, report, require, shown, values, write, wrong_words

import moonpool

REGION_MIB, MARK = 1024, 7


def be_neighbour(pipe: Connection, cache_mib: int) -> None:
    load_kernels()
    with moonpool.region("weights"):
        weights = write(block(REGION_MIB), MARK)
    live = write(block(64), MARK + 1)
    write(block(cache_mib), 0)  # It may still be running at the ask.
    pipe.send(None)
    pipe.recv()
    moonpool.offer("weights")
    pipe.send(None)
    pipe.recv()
    asleep_bytes = moonpool.stats()["asleep_bytes"]
    moonpool.wake("weights")
    pipe.send((asleep_bytes, wrong_words(weights, MARK) + wrong_words(live, MARK + 1)))


def free_mib() -> int:
    return int(torch.cuda.mem_get_info()[0]) // MIB


def share() -> None:
    load_kernels()
    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    cache_mib = (free_mib() - REGION_MIB) // 2
    process = context.Process(target=be_neighbour, args=[theirs, cache_mib], daemon=True)
    process.start()
    theirs.close()
    pipe.recv()

    try:
        block(free_mib() + cache_mib + REGION_MIB // 2)
        message = ""
    except torch.OutOfMemoryError as error:
        message = str(error)
    require(message, "a request fitted that needs the neighbour's live memory")
    shown("an OOM names the other job", f"Process {process.pid} " in message, message)
    holders = moonpool.snapshot()["moonpool"]["devices"][0]["last_oom"]["holders"]
    if holders["outside"] or holders["unmatched"]:
        report("passed", "NVML lists the card's processes", str(holders))
    else:
        report("skipped", "NVML lists the card's processes", "it is missing, or hides them")

    most_mib = free_mib() + cache_mib + REGION_MIB // 2
    before_mib = free_mib()
    block(before_mib + cache_mib // 2)
    shown("a neighbour gives up its idle cache", torch.cuda.memory_reserved() > before_mib * MIB)

    pipe.send(None)
    pipe.recv()
    write(block(most_mib), 0)  # over the pages that the region had
    pipe.send(None)
    asleep_bytes, wrong = pipe.recv()
    shown("a region on offer sleeps for a neighbour", asleep_bytes >= REGION_MIB * MIB)
    shown("its wake gets the memory back", torch.cuda.memory_reserved() < (most_mib - REGION_MIB // 4) * MIB)
    values("it wakes with its data", wrong)
