"""Jobs that share a fake card: whether four that each peak at 60% of it finish, and what an ask and an OOM cost."""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from bench_kit import MIB, on_fake, print_table

import moonpool

CARD_MIB, JOBS, ROUNDS, TENSORS, PEAK_S = 24 << 10, 4, 50, 64, 0.02
TENSOR_MIB = int(0.6 * CARD_MIB) // TENSORS
PAGE_MIB, ASKS, OOMS = 20, 1000, 1000
EXACT = 'return { use = { require("moonpool").use("share") }, give = function() return "trim" end }'

FORK = get_context("fork")


def alloc(mib: int) -> torch.Tensor:
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def start(work: Callable[[Connection], None]) -> tuple[int, Connection]:
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=work, args=[theirs], daemon=True)
    process.start()
    theirs.close()
    return process.pid or 0, ours


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def peaks(in_turn: bool, empties: bool = False) -> dict[str, Any]:
    """A job that runs out ends, as a real one does. Those that do not take turns ask for their peak in one piece."""

    def job(pipe: Connection) -> None:
        alloc(1)
        pipe.send(None)
        times = []
        for turn in range(ROUNDS):
            if in_turn or not turn:
                pipe.recv()
            began = time.perf_counter()
            try:
                held = [alloc(TENSOR_MIB) for _ in range(TENSORS)] if in_turn else [alloc(TENSOR_MIB * TENSORS)]
            except torch.OutOfMemoryError:
                return
            time.sleep(0 if in_turn else PEAK_S)
            del held
            torch.cuda.empty_cache() if empties else moonpool.step()
            times.append(time.perf_counter() - began)
            if in_turn or turn == ROUNDS - 1:
                pipe.send(times)
        pipe.recv()

    pipes = [start(job)[1] for _ in range(JOBS)]
    results = {pipe: pipe.recv() for pipe in pipes}
    for pipe in [] if in_turn else pipes:
        pipe.send(None)
    for _ in range(ROUNDS if in_turn else 1):
        for pipe in list(results):
            try:
                if in_turn:
                    pipe.send(None)
                results[pipe] = pipe.recv()
            except EOFError:
                del results[pipe]
    times = [seconds for job_times in results.values() for seconds in job_times]
    return {"finished": len(results), "times": times if len(results) == JOBS else []}


def beside_a_cache(mib: int) -> int:
    def cache(pipe: Connection) -> None:
        alloc(mib)
        pipe.send(None)
        time.sleep(600)

    pid, pipe = start(cache)
    pipe.recv()
    return pid


def pages(must_ask: bool) -> dict[str, Any]:
    beside_a_cache(CARD_MIB if must_ask else 2)
    alloc(1)
    held: list[torch.Tensor] = []
    return {"times": [timed(lambda: held.append(alloc(PAGE_MIB))) for _ in range(ASKS)]}


def ooms(neighbours: int, stopped: bool = False) -> dict[str, Any]:
    def run_out() -> None:
        with contextlib.suppress(torch.OutOfMemoryError):
            alloc(CARD_MIB - 2)

    pids = [beside_a_cache(2) for _ in range(neighbours)]
    held = alloc(100)
    if stopped:
        os.kill(pids[0], signal.SIGSTOP)
    try:
        return {"times": [timed(run_out) for _ in range(10 + OOMS)][10:], "held": held.nbytes}
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)


def measure(policy: str | None, function: Callable[..., object], *arguments: object) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "exact.lua").write_text(EXACT)
        fake = {"MOONPOOL_FAKE_JOB": str(time.time_ns()), "MOONPOOL_FAKE_KERNEL_BYTES": "0"}
        environment = on_fake(CARD_MIB * MIB, MOONPOOL_SOCKETS=f"{folder}/sockets", **fake)
        order = json.dumps([policy and policy.replace("FOLDER", folder), function.__name__, arguments])
        result: dict[str, Any] = json.loads(subprocess.check_output([sys.executable, __file__, order], env=environment))
        return result


def milliseconds(result: dict[str, Any]) -> list[str]:
    return [f"{1000 * of(result['times']):.2f}" if result["times"] else "" for of in (statistics.mean, max)]


def main() -> None:
    rows = []
    for name, policy, *arguments in (
        ("In turn: PyTorch", None, True),
        ("In turn: PyTorch, with `empty_cache()` after each peak", None, True, True),
        ("In turn: `default`", "default", True),
        ("In turn: `default`, with `empty_cache()` after each peak", "default", True, True),
        ("In turn: `share`", "share", True),
        ("At will: PyTorch, with `empty_cache()` after each peak", None, False, True),
        ("At will: `share:wait=30`", "share:wait=30", False),
    ):
        result = measure(policy, peaks, *arguments)
        rows.append([name, f"{result['finished']} of {JOBS}", *milliseconds(result)])
    print_table(f"{JOBS} jobs, {ROUNDS} peaks each", ["Jobs", "Finish", "A peak, mean ms", "Worst ms"], rows)
    rows = [
        ["20 MiB of new pages", *milliseconds(measure("share", pages, False))],
        ["The same, with an ask for it", *milliseconds(measure("FOLDER/exact.lua", pages, True))],
        ["A caught OOM, alone on the card", *milliseconds(measure("default", ooms, 0))],
        ["The same, beside three jobs", *milliseconds(measure("default", ooms, 3))],
        ["The same, with one of them stopped", *milliseconds(measure("default", ooms, 3, True))],
    ]
    print_table("Costs", ["Request", "Mean ms", "Worst ms"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        chosen, name, given = json.loads(sys.argv[1])
        if chosen:
            moonpool.install(chosen)
        print(json.dumps(globals()[name](*given)))
