"""Packages that hand tensors' addresses to the driver or the network, and so need plain memory.

`doctor` reads the table without PyTorch.
"""

import functools
import sys
from typing import TYPE_CHECKING, Any

from moonpool._runtime import imports
from moonpool._runtime.plain import BY_VARIABLE, Neighbour, Plain

if TYPE_CHECKING:
    from moonpool._runtime.session import Session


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

# docs/compatibility.md has the same rows. A new package also needs its name in _runtime/on_demand.py.
TABLE = [
    Neighbour("NIXL", Plain.EVERYTHING, _RDMA, ["nixl", "nixl_cu12", "nixl_cu13"]),
    Neighbour("Mooncake", Plain.EVERYTHING, _RDMA, ["mooncake"]),
    Neighbour("LMCache", Plain.EVERYTHING, "shares KV caches by raw CUDA IPC", ["lmcache"]),
    Neighbour("Disaggregated SGLang", Plain.EVERYTHING, _RDMA, is_on=_disaggregates),
    Neighbour("SGLang's external linker", Plain.EVERYTHING, "shares the KV cache", is_on=_links_kv_cache),
    Neighbour("vLLM's KV connector", Plain.EVERYTHING, _RDMA, is_on=_connects_kv_cache),
    Neighbour("vLLM's expert balancer", Plain.EVERYTHING, _RDMA, is_on=_balances_experts),
    Neighbour("An engine's own all-reduce", Plain.EVERYTHING, _RAW_IPC, is_on=_reduces_by_ipc),
    *BY_VARIABLE,
    Neighbour("vLLM", Plain.GRAPH_POOLS, _RAW_IPC, ["vllm"]),
    Neighbour("SGLang", Plain.GRAPH_POOLS, _RAW_IPC, ["sglang"]),
    Neighbour("torch_memory_saver", Plain.GRAPH_POOLS, "hooks cudaMalloc", ["torch_memory_saver"]),
]


def attach(session: "Session") -> None:
    import torch

    watcher = session.plain

    def check_engines(*_: object) -> None:
        """For each new parameter. An engine has its settings by then, and makes its experts and its KV cache later."""
        if "vllm.config" in sys.modules or "sglang.srt" in sys.modules:
            watcher.check()

    def attach_to_sleep_mode(cumem: object) -> None:
        from moonpool._integrations import engines

        engines.make_room_for_wakes(cumem)

    imports.after("vllm.device_allocator.cumem", attach_to_sleep_mode)
    watcher.neighbours = TABLE
    torch.nn.modules.module.register_module_parameter_registration_hook(check_engines)
    for neighbour in TABLE:
        for module in neighbour.modules if neighbour.needs == Plain.EVERYTHING else ():
            imports.after(module, lambda _: watcher.check())
