"""Software that hands tensors' addresses to the driver or the network, and so needs plain memory."""

import enum
import functools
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


def _saves_all_memory() -> bool:
    return os.environ.get("TMS_INIT_ENABLE", "").lower() in {"1", "true", "yes"}


def _settings(module: str, getter: str) -> Any:
    """An engine's settings in this process, whether they came from a command line, a file or Python; or None."""
    try:
        return getattr(sys.modules.get(module), getter, lambda: None)()
    except (ValueError, RuntimeError):  # They are not set yet, or this release has retired the function.
        return None


def _sglang_setting(name: str) -> Any:
    settings = _settings("sglang.srt.runtime_context", "get_server_args")
    return getattr(settings or _settings("sglang.srt.server_args", "get_global_server_args"), name, None)


def _vllm_setting(path: str) -> Any:
    config = _settings("vllm.config", "get_current_vllm_config_or_none")
    return functools.reduce(lambda group, name: getattr(group, name, None), path.split("."), config)


# Each of these four imports its transfer library only after it has made the tensors.


def _disaggregates() -> bool:
    is_named = "sglang" in sys.modules and any(
        word.startswith("--disaggregation-") for word in sys.orig_argv + sys.argv
    )
    return is_named or _sglang_setting("disaggregation_mode") in {"prefill", "decode"}


def _links_kv_cache() -> bool:
    return bool(_sglang_setting("enable_unified_cache_external_linker"))


def _connects_kv_cache() -> bool:
    return bool(_vllm_setting("kv_transfer_config.kv_connector"))


def _balances_experts() -> bool:
    uses_nixl = _vllm_setting("parallel_config.eplb_config.communicator") == "nixl"
    return bool(uses_nixl and _vllm_setting("parallel_config.enable_eplb"))


def _reduces_by_ipc() -> bool:
    """A graph's input to the all-reduce may be older than the capture, so plain graph pools are not enough."""
    ranks_and_refusals = [
        (
            _vllm_setting("parallel_config.tensor_parallel_size"),
            _vllm_setting("parallel_config.disable_custom_all_reduce"),
        ),
        (_sglang_setting("tp_size"), _sglang_setting("disable_custom_all_reduce")),
    ]
    return any((ranks or 1) > 1 and not is_disabled for ranks, is_disabled in ranks_and_refusals)


_RAW_IPC = "shares a graph's tensors by raw CUDA IPC"
_RDMA = "registers tensors for transfer"

# docs/compatibility.md has the same rows.
TABLE = [
    Neighbour("NIXL", Plain.EVERYTHING, _RDMA, ["nixl", "nixl_cu12", "nixl_cu13"]),
    Neighbour("Mooncake", Plain.EVERYTHING, _RDMA, ["mooncake"]),
    Neighbour("LMCache", Plain.EVERYTHING, "shares KV caches by raw CUDA IPC", ["lmcache"]),
    Neighbour("Disaggregated SGLang", Plain.EVERYTHING, _RDMA, is_on=_disaggregates),
    Neighbour("SGLang's external linker", Plain.EVERYTHING, "shares the KV cache", is_on=_links_kv_cache),
    Neighbour("vLLM's KV connector", Plain.EVERYTHING, _RDMA, is_on=_connects_kv_cache),
    Neighbour("vLLM's expert balancer", Plain.EVERYTHING, _RDMA, is_on=_balances_experts),
    Neighbour("An engine's own all-reduce", Plain.EVERYTHING, _RAW_IPC, is_on=_reduces_by_ipc),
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

    def check_engines(self, *_: object) -> None:
        """For each new parameter. An engine has its settings by then, and makes its experts and its KV cache later."""
        if "vllm.config" in sys.modules or "sglang.srt" in sys.modules:
            self.check()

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
