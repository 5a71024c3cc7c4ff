"""Running feed.cpp: one job's requests, given to one allocator on a card of some size."""

import json
import subprocess
import sys
from pathlib import Path

from bench_kit import FAKE, LARGE_CARD_BYTES, MIB, on_fake

from moonpool import Error
from moonpool._runtime import compiler, layout

HERE = Path(__file__).resolve().parent

# Whose allocator each column is, and its variables.
COLUMNS: dict[str, tuple[str, dict[str, str]]] = {
    "moonpool": ("moonpool", {}),
    "with lag": ("moonpool", {"MOONPOOL_FAKE_LAG": "200"}),
    "expandable": ("pytorch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "PyTorch": ("pytorch", {}),
}


def compile_feed(program: Path) -> None:
    inputs = [str(HERE / "feed.cpp"), str(FAKE / "libcuda.so.1"), str(layout.LIBRARY)]
    search = f"-Wl,-rpath,{layout.LIBRARY.parent}:{compiler.TORCH}/lib:{sys.prefix}/lib"
    includes = [f"-I{layout.INCLUDE}", f"-I{HERE.parents[1]}"]
    flags = ["-std=c++20", "-O2", "-pthread", *includes, search, *compiler.torch_flags()]
    subprocess.run([*compiler.compiler(), *inputs, *flags, "-o", str(program)], check=True)


class Job:
    def __init__(self, name: str, requests: bytes, live_bytes: int, feed: Path) -> None:
        self.name, self.requests, self.live_bytes, self.feed = name, requests, live_bytes, feed

    def run(self, column: str, what: str, card_bytes: int = LARGE_CARD_BYTES) -> dict[str, float]:
        allocator, variables = COLUMNS[column]
        result = subprocess.run(
            [self.feed, allocator, what], input=self.requests, env=on_fake(card_bytes, **variables), capture_output=True
        )
        if result.returncode:  # Otherwise it has only the OOMs of small cards to tell of.
            raise Error(f"{self.name}, {column}: status {result.returncode}\n{result.stderr.decode(errors='replace')}")
        figures: dict[str, float] = json.loads(result.stdout)
        return figures

    def fits(self, column: str, card_mib: int) -> bool:
        return bool(self.run(column, "memory", card_mib * MIB)["fits"])

    def smallest_card_mib(self, column: str, enough_mib: int) -> int:
        """By bisection, to 0.1%."""
        too_small_mib = self.live_bytes // MIB
        while enough_mib - too_small_mib > max(2, enough_mib // 1000):
            card_mib = (too_small_mib + enough_mib) // 2
            if self.fits(column, card_mib):
                enough_mib = card_mib
            else:
                too_small_mib = card_mib
        return enough_mib
