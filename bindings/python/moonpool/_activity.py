"""What a process under `moonpool fit` has been doing, for when it ends no steps."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Literal

import torch

_LEAST_CPU_SHARE = 0.2
_SESSION, _USER_TICKS, _SYSTEM_TICKS = 3, 11, 12  # in /proc/PID/stat, after the name


def _cpu_seconds() -> float:
    """Of this session, which has the workers that prepare data."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if int(fields[_SESSION]) == os.getsid(0):
                ticks += int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])
    return ticks / os.sysconf("SC_CLK_TCK")


class Activity:
    def __init__(self) -> None:
        self._replays = 0
        self._work, self._cpu_s = (0, 0), _cpu_seconds()
        replay = torch.cuda.CUDAGraph.replay

        @functools.wraps(replay)
        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self._replays += 1
            replay(graph)

        torch.cuda.CUDAGraph.replay = counted  # type: ignore[assignment]

    def since(self, seconds: float, allocated_bytes: int) -> Literal["gpu", "host", "none"]:
        """Since the last call, which was that long ago."""
        work, cpu_s = self._work, self._cpu_s
        self._work, self._cpu_s = (allocated_bytes, self._replays), _cpu_seconds()
        if self._work != work:
            return "gpu"
        return "host" if abs(self._cpu_s - cpu_s) >= _LEAST_CPU_SHARE * seconds else "none"
