"""Checks of host pages and of regions that sleep, with what each costs."""

import ctypes
import statistics
import time
from collections.abc import Callable

import torch
from kit import (
    FAKE,
    MIB,
    QUICK,
    Busy,
    block,
    keep,
    load_kernels,
    read,
    require,
    shown,
    stitched_block,
    values,
    write,
    wrong_words,
)
from models import Gpt
from training import scale

import moonpool

SPILLED_SHARE = 0.1


def seconds(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def limit_to(size_bytes: float) -> None:
    """A limit makes a spill as a full card does, and leaves room for the libraries."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, size_bytes / torch.cuda.mem_get_info()[1]))


def seam() -> None:
    load_kernels()
    moonpool.install("spill")
    limit_to(200 * MIB)
    both = write(block(300), 1)
    shown(
        "the driver maps host pages after device pages", 100 * MIB <= moonpool.stats()["host_live_bytes"] <= 104 * MIB
    )
    values("kernels and copies see the data on both sides", wrong_words(both, 1))
    flags, host_numa = ctypes.c_ulonglong(), (ctypes.c_int * 2)(3, 0)
    last_word = both[-1:].data_ptr()
    failed = ctypes.CDLL("libcuda.so.1").cuMemGetAccess(ctypes.byref(flags), host_numa, ctypes.c_void_p(last_word))
    shown("the CPU has access to the host pages", not failed and flags.value)
    if FAKE or flags.value:
        values("it reads them", FAKE or ctypes.c_int64.from_address(last_word).value != (1 << 32) + len(both) - 1)
    tail = both[-1024:].zero_()
    tail.index_add_(
        0, torch.zeros(4096, dtype=torch.long, device="cuda"), torch.ones(4096, dtype=torch.long, device="cuda")
    )
    values("atomic sums in host pages are right", int(tail[0] != 4096))
    del both, tail
    torch.cuda.empty_cache()
    shown("the host pages go back", moonpool.stats()["host_reserved_bytes"] == 0)


def full_card() -> None:
    """No kernel has run and no library has a handle until the card is full. No limit leaves them room."""
    moonpool.install("spill")
    card_mib = torch.cuda.mem_get_info()[1] // MIB
    ballast = [block(torch.cuda.mem_get_info()[0] // MIB - 1024)]
    while not moonpool.stats()["host_live_bytes"]:
        ballast.append(block(64))
    free_mib, headroom_mib = torch.cuda.mem_get_info()[0] // MIB, min(card_mib // 1024 * 32, 512)
    shown("a card that spills has its headroom free", free_mib >= 0.9 * headroom_mib, f"{free_mib} MiB")

    def work(x: torch.Tensor) -> list[torch.Tensor]:
        image, weight = x.view(1, 4, 32, 32), x[:9].reshape(16, 4, 3, 3)
        kinds = x.sin(), x.softmax(1), x.cumsum(0), x.sort().values, torch.layer_norm(x, [64]), x @ x
        return [*kinds, torch.addmm(x[0], x, x), torch.conv2d(image, weight)]

    given = torch.rand(64, 64)
    found = [result.cpu() for result in work(given.cuda())]
    taken_mib = free_mib - torch.cuda.mem_get_info()[0] // MIB
    shown("cold kernels, cuBLAS and cuDNN start there", taken_mib < free_mib, f"they took {taken_mib} MiB")
    pairs = zip(found, work(given), strict=True)
    values("their results are the CPU's", sum(not torch.allclose(a, b, rtol=0.01, atol=0.01) for a, b in pairs))


def train(lengths: list[int]) -> tuple[list[str], list[float]]:
    """Gives the bits of each loss and of the weights' sum, and each step's milliseconds."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt()
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4), []

    def step(length: int) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(*Gpt.batch(scale(), length))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    times = [1000 * seconds(lambda length=length: step(length)) for length in lengths]  # type: ignore[misc]
    weights = sum(parameter.detach().double().sum().item() for parameter in model.parameters())
    return [float(value).hex() for value in (*losses, weights)], times


def spill() -> None:
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    moonpool.install("spill")
    lengths = [256, 256, 1024, 1024, 256, 256]
    train(lengths[2:3])  # It loads the kernels.
    roomy_bits, roomy_ms = train(lengths)
    peak = torch.cuda.max_memory_allocated()
    limit_to((1 - SPILLED_SHARE) * peak)
    bits, ms = train(lengths)
    stats = moonpool.stats()
    share = stats["peak_host_live_bytes"] / peak
    shown(
        "it trains with a tenth of its peak in host pages",
        0.9 * SPILLED_SHARE < share < 2 * SPILLED_SHARE,
        f"{share:.1%}",
    )
    shown("the later steps leave no host page", stats["host_reserved_bytes"] == 0)
    values("its losses equal those without a spill", sum(a != b for a, b in zip(bits, roomy_bits, strict=True)))
    names = {2: "First long step", 3: "Second long step", 4: "The short step after"}
    rows = {
        name: {"roomy": roomy_ms[at], "spilled": ms[at], "ratio": ms[at] / roomy_ms[at]} for at, name in names.items()
    }
    keep({"tables": {"A tenth spilled, ms": rows}})


def sleep() -> None:
    load_kernels()
    graph = torch.cuda.CUDAGraph()
    with moonpool.region("engine"):
        stitched, others = stitched_block()
        with torch.cuda.graph(graph):
            copy = stitched * 1
    free_before = torch.cuda.mem_get_info()[0]
    busy = Busy(torch.cuda.current_stream())
    write(stitched, 5)
    require(busy.lasts(), "the stream was not busy")
    busy.end_soon()
    moonpool.sleep("engine")
    gained_mib = (torch.cuda.mem_get_info()[0] - free_before) // MIB
    shown(
        "a sleep waits for kernels, and the driver gets the pages",
        gained_mib >= 600 and not busy.lasts(),
        f"{gained_mib} MiB",
    )
    write(block(1024), 6)  # It is likely to get the same physical pages.
    moonpool.wake("engine")
    values("all blocks have their data again", sum(wrong_words(t, m) for m, t in {**others, 5: stitched}.items()))
    graph.replay()
    values("the graph gives the right data", wrong_words(copy, 5))
    moonpool.sleep("engine", keep=False)
    moonpool.wake("engine")
    read(write(others[2], 7), others[4])
    values("a region that was dropped takes new data", wrong_words(others[4], 7))


def sleep_speed() -> None:
    mib = 256 if QUICK else min(8192, torch.cuda.mem_get_info()[0] // MIB // 2)
    with moonpool.region("engine"):
        weights = block(mib)
    pinned = torch.empty(weights.shape, dtype=weights.dtype, pin_memory=True)
    ways: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "A plain pinned copy": (lambda: pinned.copy_(weights), lambda: weights.copy_(pinned)),
        "Kept": (lambda: moonpool.sleep("engine"), lambda: moonpool.wake("engine")),
        "Dropped": (lambda: moonpool.sleep("engine", keep=False), lambda: moonpool.wake("engine")),
    }
    rows = {}
    for name, pair in ways.items():
        out, back = map(statistics.median, zip(*([seconds(way) for way in pair] for _ in range(3)), strict=True))
        rows[name] = {"sleep": mib * MIB / out / 1e9, "wake": mib * MIB / back / 1e9}
    shown("sleeping and waking can be timed", moonpool.stats()["asleep_bytes"] == 0, f"{mib:,} MiB")
    keep({"tables": {"Sleep and wake, GB/s": rows}})
