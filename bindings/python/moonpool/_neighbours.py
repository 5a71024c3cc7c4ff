"""Software that hands tensors' addresses to the driver or the network, and so needs plain memory."""

import enum
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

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


def _disaggregates() -> bool:
    """SGLang imports its transfer library only after it has made the KV cache."""
    arguments = sys.orig_argv + sys.argv
    return "sglang" in sys.modules and any(word.startswith("--disaggregation-") for word in arguments)


_RAW_IPC = "shares a graph's tensors by raw CUDA IPC"
_RDMA = "registers tensors for transfer"

# docs/compatibility.md has the same rows.
TABLE = [
    Neighbour("NIXL", Plain.EVERYTHING, _RDMA, ["nixl", "nixl_cu12", "nixl_cu13"]),
    Neighbour("Mooncake", Plain.EVERYTHING, _RDMA, ["mooncake"]),
    Neighbour("LMCache", Plain.EVERYTHING, "shares KV caches by raw CUDA IPC", ["lmcache"]),
    Neighbour("Disaggregated SGLang", Plain.EVERYTHING, _RDMA, is_on=_disaggregates),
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
    Neighbour("vLLM", Plain.GRAPH_POOLS, _RAW_IPC, ["vllm"]),
    Neighbour("SGLang", Plain.GRAPH_POOLS, _RAW_IPC, ["sglang"]),
    Neighbour("torch_memory_saver", Plain.GRAPH_POOLS, "hooks cudaMalloc", ["torch_memory_saver"]),
]


class Watcher:
    """Applies the table. It is also a finder, so that it hears of a neighbour which is imported late."""

    def __init__(self, need: Callable[[int], object]) -> None:
        self._need, self._plain = need, Plain.NOTHING

    def check(self, at_least: Plain = Plain.EVERYTHING) -> None:
        """What only graph pools need can wait for a capture, so that a job which has none is not told."""
        if os.environ.get(OVERRULE) == "1":
            return
        for neighbour in TABLE:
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

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Looking for a module is not using it, so the check comes when it runs."""
        package = name.partition(".")[0]  # A namespace package runs nothing itself.
        if not any(package in neighbour.modules for neighbour in TABLE if neighbour.needs == Plain.EVERYTHING):
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_check(module: ModuleType) -> None:
                execute(module)
                self.check()

            loader.exec_module = execute_and_check
        return spec
