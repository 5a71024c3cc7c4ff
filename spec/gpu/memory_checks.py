"""Checks of backing memory: stitches, a full card and releases."""

import os
from pathlib import Path

import torch
from kit import (
    MIB,
    Busy,
    block,
    load_kernels,
    read,
    require,
    segment_of,
    shown,
    stitched_block,
    stitches_in_history,
    values,
    write,
    wrong_words,
)


def stitching() -> None:
    load_kernels()
    stitched, others = stitched_block()
    address = stitched.data_ptr()
    shown("200 MiB is stitched from two holes of 110, with no growth", stitches_in_history() == 1)
    marks = stitched.cpu() >> 32
    values("its pages are the freed blocks' own", int(torch.count_nonzero((marks != 1) & (marks != 3))))

    others |= {mark: write(block(10), mark) for mark in (5, 6)}  # What is left of the second hole.
    write(stitched, 7)
    values("it and its neighbours keep their data", sum(wrong_words(t, m) for m, t in {**others, 7: stitched}.items()))

    # Nothing waits between a write through one address and the next through the other.
    reserved, busy = torch.cuda.memory_reserved(), Busy(torch.cuda.current_stream())
    write(stitched, 8)
    del stitched
    homes = {mark: write(block(mib), mark) for mark, mib in ((9, 110), (10, 90))}
    apart = all(abs(tensor.data_ptr() - address) >= 200 * MIB for tensor in homes.values())
    reused = apart and torch.cuda.memory_reserved() == reserved
    shown("its pages are reused at their first address while its write is queued", reused and busy.lasts())
    busy.end()
    values("the later write wins", sum(wrong_words(tensor, mark) for mark, tensor in homes.items()))

    del homes
    others[11] = write(block(120), 11)
    torch.cuda.empty_cache()
    trimmed = others[11].data_ptr() == address and torch.cuda.memory_reserved() < reserved
    shown("a smaller block reuses the stitch, and its unused tail is released", trimmed)
    read(others[11], others[11])
    values("all blocks keep their data", sum(wrong_words(tensor, mark) for mark, tensor in others.items()))


def out_of_memory() -> None:
    def is_spoilt(tensor: torch.Tensor, mark: int) -> bool:
        """It compares on the GPU, since these are too large for the host."""
        return {int(end) for part in tensor.split(1024 * MIB // 8) for end in torch.aminmax(part)} != {mark}

    is_spoilt(block(64).fill_(0), 0)  # Loading a kernel takes memory too.
    torch.cuda.empty_cache()
    share_mib = int(torch.cuda.mem_get_info()[0] / MIB / 16.5)
    blocks: dict[int, torch.Tensor] = {}
    message = ""
    try:
        for mark in range(1, 20):
            blocks[mark] = block(share_mib).fill_(mark)
    except torch.OutOfMemoryError as error:
        message = str(error)
    refused = len(blocks) == 16 and message.startswith("CUDA out of memory.")
    shown("the driver refuses the block that does not fit", refused, f"after {len(blocks)} of {share_mib:,} MiB")
    shown("the OOM leaves a snapshot", any(Path(os.environ["MOONPOOL_OUT"]).rglob("*.pickle")))

    for mark in 2, 5, 8, 11:
        del blocks[mark]
    blocks[20] = block(3 * share_mib).fill_(20)
    shown("after frees, a block of three times any hole fits", stitches_in_history() == 1)
    values("all blocks keep their data", sum(is_spoilt(tensor, mark) for mark, tensor in blocks.items()))

    blocks.clear()
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        whole = block(16 * share_mib).fill_(21)
        shown("another stream then gets the whole card in one block", segment_of(whole)["stream"] == stream.cuda_stream)
        values("it holds its data", is_spoilt(whole, 21))


def empty_cache() -> None:
    def taken_mib() -> int:
        return (free_at_first - torch.cuda.mem_get_info()[0]) // MIB

    load_kernels()
    free_at_first = torch.cuda.mem_get_info()[0]
    stitched, others = stitched_block()
    others[5], seen = block(1024), block(200)
    held_mib = taken_mib()

    write(stitched, 6)
    busy = Busy(torch.cuda.current_stream())
    read(stitched, seen)
    del stitched, others
    require(busy.lasts(), "the stream was not busy")
    busy.end_soon()
    torch.cuda.empty_cache()
    released = torch.cuda.memory_reserved() <= 240 * MIB  # `seen`, and the pages at its ends
    shown("empty_cache waits for a kernel that reads what it releases", released and not busy.lasts())
    values("that kernel saw the data", wrong_words(seen, 6))

    del seen
    torch.cuda.empty_cache()
    # The margin is for the driver's own page tables.
    returned = held_mib >= 1600 and taken_mib() <= 64 and torch.cuda.memory_reserved() == 0
    shown("the driver gets all memory back", returned, f"by its count, {held_mib:,} MiB and then {taken_mib()}")
