"""Falls back on plain memory beside software that needs it. _integrations/neighbours.py knows such packages."""

import enum
import os
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

OVERRULE = "MOONPOOL_KEEP_MAPPED"
_HOOK = "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"


class Plain(enum.IntEnum):
    """As in _shim/settings.hpp."""

    NOTHING = 0
    GRAPH_POOLS = 1
    EVERYTHING = 2


class Neighbour(NamedTuple):
    name: str
    needs: Plain
    reason: str
    modules: Sequence[str] = ()
    is_on: Callable[[], bool] = lambda: False
    variable: str = ""  # Setting it to 0 turns the neighbour off.

    @property
    def what(self) -> str:
        return "all memory" if self.needs == Plain.EVERYTHING else "the memory of graph pools"


def _registers_all_tensors() -> bool:
    return os.environ.get(f"TORCH_{_HOOK}", os.environ.get(_HOOK, "")).lower() in {"1", "y", "yes", "t", "true"}


def _registers_graph_buffers() -> bool:
    return os.environ.get("NCCL_GRAPH_REGISTER", "0") not in {"0", ""}


def _saves_all_memory() -> bool:
    return os.environ.get("TMS_INIT_ENABLE", "").lower() in {"1", "true", "yes"}


# Any job may have these, whatever it imports.
BY_VARIABLE = [
    Neighbour(
        "TMS_INIT_ENABLE",
        Plain.EVERYTHING,
        "has torch_memory_saver pause what comes from cudaMalloc",
        is_on=_saves_all_memory,
        variable="TMS_INIT_ENABLE",
    ),
    Neighbour(
        "NCCL_GRAPH_REGISTER",
        Plain.EVERYTHING,
        "registers a graph's tensors",
        is_on=_registers_graph_buffers,
        variable="NCCL_GRAPH_REGISTER",
    ),
    Neighbour(
        "NCCL's allocator hook",
        Plain.EVERYTHING,
        "registers every segment",
        is_on=_registers_all_tensors,
        variable=f"TORCH_{_HOOK}",
    ),
]


class Watcher:
    """Makes memory plain once one of its neighbours needs that."""

    def __init__(self, need: Callable[[int], object]) -> None:
        self._need, self._plain = need, Plain.NOTHING
        self.neighbours = BY_VARIABLE

    def check(self, at_least: Plain = Plain.EVERYTHING) -> None:
        """What only graph pools need can wait for a capture, so that a job which has none is not told."""
        if os.environ.get(OVERRULE) == "1":
            return
        for neighbour in self.neighbours:
            if neighbour.needs < at_least or neighbour.needs <= self._plain:
                continue
            if neighbour.is_on() or any(sys.modules.get(module) for module in neighbour.modules):
                self._plain = neighbour.needs
                self._need(self._plain)
                message = (
                    f"{neighbour.name} {neighbour.reason}, so from now on {neighbour.what} is plain. "
                    f"Tensors that exist stay as they are. {OVERRULE}=1 overrules that."
                )
                print(f"moonpool: {message}", file=sys.stderr, flush=True)
