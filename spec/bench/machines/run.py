"""What `moonpool fit` takes to judge jobs of many machines, and its figures beside torchtitan's published ones."""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import titan

HERE = Path(__file__).resolve().parent
DEMO = HERE.parents[2] / "docs/demo"
GIB = 1 << 30
LIMIT_S, LIMIT_GIB, SAMPLE_S = 120, 6, 0.25
LLAMAS = {"70B": 8, "405B": 128}  # and their machines


def resident_bytes(top: psutil.Process) -> int:
    """Pages that processes share, such as PyTorch's code, count for each."""
    total = 0
    for process in [top, *top.children(recursive=True)]:
        try:
            total += process.memory_info().rss
        except psutil.NoSuchProcess:
            continue
    return total


def cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def fit(build: Path, options: list[str], python: Path, machines: int, job: list[str], cwd: Path, **more: str) -> Any:
    """The answer, with what it took."""
    torchrun = [python, "-m", "torch.distributed.run", f"--nnodes={machines}", "--nproc-per-node=8"]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MOONPOOL_", "PYTORCH_"))}
    variables |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"} | more
    words = [build / "bin/moonpool", "fit", "--json", *options, "--", *torchrun, *job]
    began_s, began_cpu_s, most_bytes = time.monotonic(), cpu_s(), 0
    with tempfile.TemporaryFile() as out:
        with subprocess.Popen(words, cwd=cwd, env=variables, stdout=out) as running:
            while running.poll() is None:
                most_bytes = max(most_bytes, resident_bytes(psutil.Process(running.pid)))
                time.sleep(SAMPLE_S)
        out.seek(0)
        took = {"wall_s": time.monotonic() - began_s, "cpu_s": cpu_s() - began_cpu_s, "host_gib": most_bytes / GIB}
        return json.load(out) | took


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def time_llamas(build: Path, sizes: list[str]) -> bool:
    print_head("Model", "Ranks", "Need, GiB", "Time, s", "Processor time, s", "Host memory, GiB")
    is_within = True
    for size in sizes:
        answer = fit(build, ["--card=h100"], Path(sys.executable), LLAMAS[size], ["llama.py", size], DEMO)
        need = answer["reason"] if answer["fits"] is None else f"{answer['needed_bytes'] / GIB:.1f}"
        took = f"{answer['wall_s']:.0f}", f"{answer['cpu_s']:.0f}", f"{answer['host_gib']:.1f}"
        print_row(f"Llama 3.1 {size}", f"{8 * LLAMAS[size]:,}", need, *took)
        is_within &= answer["fits"] is not None and answer["wall_s"] < LIMIT_S and answer["host_gib"] < LIMIT_GIB
    print(f"\n{'Each is' if is_within else 'Not all are'} within {LIMIT_S} s and {LIMIT_GIB} GiB.")
    return is_within


def compare_titan(build: Path, clone: Path, rows: list[titan.Row]) -> None:
    sys.path.insert(0, str(HERE.parent / "accuracy"))
    accuracy = importlib.import_module("run")
    accuracy.PACKAGES["torchtitan"] = titan.PACKAGES
    python = accuracy.python_with("torchtitan", build / "accuracy")
    print_head("Run", "Ranks", "Published, GiB", "Reserved, GiB", "Error", "Least, GiB", "Processor time, s")
    for row in rows:
        with tempfile.TemporaryDirectory() as folder:
            titan.check_out(clone, row.commit, Path(folder))
            options = [f"--card={titan.CARD}", *["--ranks=0"] * (row.machines == 1)]
            job = [*row.command.split(), "--training.dataset=c4_test"]
            settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if row.machines == 1 else {}
            answer = fit(build, options, python, row.machines, job, Path(folder), **titan.VARIABLES, **settings)
        if answer["fits"] is None or not answer["pytorch"]["fits"]:
            print_row(row.name, 8 * row.machines, row.gib, answer.get("reason", "does not fit"))
            continue
        reserved = answer["pytorch"]["reserved_bytes"] / GIB
        least = (answer["pytorch"]["needed_bytes"] - answer["overhead_bytes"]) / GIB
        figures = f"{reserved:.2f}", f"{reserved / row.gib - 1:+.1%}", f"{least:.2f}", f"{answer['cpu_s']:.0f}"
        print_row(row.name, 8 * row.machines, row.gib, *figures)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("words", nargs="*", help="run only the rows with one of these in their names")
    parser.add_argument(
        "--torchtitan", type=Path, metavar="CLONE", help="a clone of pytorch/torchtitan, with its history"
    )
    args = parser.parse_intermixed_args()
    build, words = args.build.resolve(), args.words or [""]
    sizes = [size for size in LLAMAS if any(word in size for word in words)]
    rows = [row for row in titan.ROWS if args.torchtitan and any(word in row.name for word in words)]
    if not sizes and not rows:
        parser.error("no row has such a name")
    is_within = not sizes or time_llamas(build, sizes)
    if rows:
        compare_titan(build, args.torchtitan, rows)
    return not is_within


if __name__ == "__main__":
    sys.exit(main())
