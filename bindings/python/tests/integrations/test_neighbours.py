"""Living beside other software: settings, plain memory, contexts, and what NCCL is told."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import threading
import types
import warnings
from pathlib import Path

import pytest
import torch
from jobs import CHECKOUT, MIB, alloc, as_native, driver, launch, on_moonpool, printed, probe, run, segment_of

from moonpool._integrations import neighbours
from moonpool._runtime import on_demand

set_settings = torch._C._accelerator_setAllocatorSettings


def is_mapped(tensor):
    return segment_of(tensor)["is_expandable"]


def says_mapped():
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    text = next(value for key, value in settings.items() if key.endswith("ALLOC_CONF"))
    assert settings["expandable_segments"] == ("expandable_segments:True" in text)
    return settings["expandable_segments"]


# ---- Settings ----


def settings_and_memory():
    tensor = alloc(30)
    return says_mapped(), is_mapped(tensor)


@pytest.mark.parametrize(
    ("policy", "variables", "mapped"),
    [
        ("default", {}, True),
        ("default", {"PYTORCH_ALLOC_CONF": "pinned_num_register_threads:2"}, True),
        ("default", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, False),
        ("default", {"MOONPOOL_FAKE_NO_MAPPING": "1"}, False),
        ("pytorch", {}, False),
        ("pytorch:expandable_segments=true", {}, True),
        ("return mp.policy { split = function() return { plain = true } end }", {}, False),
        ("default", {"NCCL_GRAPH_REGISTER": "1"}, False),
        ("default", {"NCCL_GRAPH_REGISTER": "0"}, True),
        ("default", {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "True"}, False),
        ("default", {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "0"}, True),
        ("default", {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1", "MOONPOOL_KEEP_MAPPED": "1"}, True),
    ],
)
def test_the_settings_say_whether_memory_is_mapped(policy, variables, mapped):
    assert run(settings_and_memory, policy, **variables) == (mapped, mapped)


@on_moonpool()
def test_a_change_at_run_time_is_obeyed_for_cached_blocks_too():
    alloc(30)
    assert not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    for mapped in False, True, False:
        set_settings(f"expandable_segments:{mapped}")
        assert settings_and_memory() == (mapped, mapped)


@on_moonpool(PYTORCH_ALLOC_CONF="expandable_segments:False")
def test_a_change_at_run_time_outranks_the_environment():
    assert settings_and_memory() == (False, False)
    set_settings("expandable_segments:True")
    assert settings_and_memory() == (True, True)


@on_moonpool()
def test_a_change_before_cuda_starts_is_obeyed():
    set_settings("expandable_segments:False")
    assert settings_and_memory() == (False, False)


@on_moonpool()
def test_another_key_is_named_as_ignored_and_leaves_memory_mapped():
    alloc(1)
    with warnings.catch_warnings(record=True) as caught:
        set_settings("garbage_collection_threshold:0.5")
    assert settings_and_memory() == (True, True)
    assert "ignores garbage_collection_threshold" in printed() + str([warning.message for warning in caught])


@as_native()
def test_max_split_size_mb_keeps_weights_out_of_a_freed_temporary_until_it_is_lifted():
    """As vLLM loads a model that it quantises, into a pool whose idle segments it then releases."""
    pool = torch.cuda.MemPool()
    with warnings.catch_warnings(record=True) as caught, torch.cuda.use_mem_pool(pool):
        set_settings("max_split_size_mb:20")
        temporary = alloc(200).data_ptr()
        weights = [alloc(12), alloc(100)]
        assert [s["total_size"] for s in pool.snapshot() if not s["allocated_size"]] == [200 * MIB]
        assert segment_of(nearly := alloc(190))["allocated_size"] == 200 * MIB
        del nearly
        set_settings(f"max_split_size_mb:{(2**64 - 1) >> 20}")
        assert alloc(12).data_ptr() == temporary and weights
    assert not caught and "ignores" not in printed()


# ---- The table ----


@on_moonpool()
def test_a_transfer_library_makes_all_plain_when_it_is_imported_and_not_when_it_is_looked_for():
    Path("nixl.py").touch()
    sys.path.insert(0, os.getcwd())
    alloc(30)
    assert importlib.util.find_spec("nixl") and is_mapped(alloc(30))
    importlib.import_module("nixl")
    set_settings("expandable_segments:True")
    assert settings_and_memory() == (False, False)
    assert len(re.findall("NIXL.*MOONPOOL_KEEP_MAPPED=1", printed())) == 1


@on_moonpool()
def test_a_transfer_library_that_is_a_namespace_package_counts_once_a_module_of_it_has_run():
    Path("mooncake").mkdir()
    Path("mooncake/engine.py").touch()
    sys.path.insert(0, os.getcwd())
    assert is_mapped(alloc(30))
    importlib.import_module("mooncake.engine")
    assert not is_mapped(alloc(100))


def test_each_package_of_the_table_has_the_table_loaded():
    assert {module for row in neighbours.TABLE for module in row.modules} == set(on_demand.PACKAGES["neighbours"])


def graphs_beside_an_engine():
    name = os.environ["ENGINE"]
    sys.modules[name.lower()] = types.ModuleType(name.lower())
    assert is_mapped(alloc(30)) and name not in printed()
    for graph in torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph():
        with torch.cuda.graph(graph):
            tensor = alloc(64)
        assert not driver().cuIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_void_p(tensor.data_ptr()))
    return printed().count(name)


@pytest.mark.parametrize("engine", ["SGLang", "vLLM"])
def test_beside_an_inference_engine_only_graph_pools_are_plain(engine):
    assert run(graphs_beside_an_engine, "default", ENGINE=engine) == 1


@on_moonpool()
def test_disaggregated_sglang_gets_plain_memory_before_it_imports_a_transfer_library():
    sys.modules["sglang"] = types.ModuleType("sglang")
    sys.argv += ["--disaggregation-mode", "decode"]
    assert settings_and_memory() == (False, False)
    assert "Disaggregated SGLang" in printed()


def engine_module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def configure_vllm(enable_eplb=False, communicator="nixl", connector=None, **more):
    eplb = types.SimpleNamespace(communicator=communicator)
    parallel = types.SimpleNamespace(enable_eplb=enable_eplb, eplb_config=eplb, **more)
    transfer = connector and types.SimpleNamespace(kv_connector=connector)
    config = types.SimpleNamespace(parallel_config=parallel, kv_transfer_config=transfer)
    engine_module("vllm.config", get_current_vllm_config_or_none=lambda: config)


def configure_sglang(is_old=False, **settings):
    arguments = types.SimpleNamespace(**{"disaggregation_mode": "null", **settings})
    if is_old:
        engine_module("sglang.srt.server_args", get_global_server_args=lambda: arguments)
    else:
        engine_module("sglang.srt.runtime_context", get_server_args=lambda: arguments)


def engine_made_from_python(engine, settings, after_cuda_starts):
    """No argument names the settings. A trainer that makes an engine in its own process has started CUDA already."""

    def refuse():
        raise ValueError("not set yet")

    Path(f"{engine}.py").touch()
    sys.path.insert(0, os.getcwd())
    importlib.import_module(engine)
    if engine == "vllm":
        engine_module("vllm.config", get_current_vllm_config_or_none=lambda: None)
    else:
        engine_module("sglang.srt")
        engine_module("sglang.srt.runtime_context", get_server_args=refuse)
    if after_cuda_starts:
        assert is_mapped(torch.nn.Linear(4096, 4096, device="cuda").weight)
    {"vllm": configure_vllm, "sglang": configure_sglang}[engine](**settings)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(2)))
    return is_mapped(model[after_cuda_starts].weight), is_mapped(alloc(100))


@pytest.mark.parametrize("after_cuda_starts", [False, True])
@pytest.mark.parametrize(
    ("engine", "settings", "mapped"),
    [
        ("vllm", {}, True),
        ("vllm", {"enable_eplb": True}, False),
        ("vllm", {"enable_eplb": True, "communicator": "torch_gloo"}, True),
        ("vllm", {"connector": "NixlConnector"}, False),
        ("vllm", {"tensor_parallel_size": 2}, False),
        ("vllm", {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}, True),
        ("sglang", {"tp_size": 1}, True),
        ("sglang", {"tp_size": 2}, False),
        ("sglang", {"enable_unified_cache_external_linker": True}, False),
        ("sglang", {"disaggregation_mode": "decode"}, False),
        ("sglang", {"disaggregation_mode": "decode", "is_old": True}, False),
    ],
)
def test_an_engines_own_settings_say_whether_it_needs_plain_memory(engine, settings, mapped, after_cuda_starts):
    options = {"engine": engine, "settings": settings, "after_cuda_starts": after_cuda_starts}
    assert run(engine_made_from_python, "default", options=options) == (mapped, mapped)


@pytest.mark.parametrize(("enabled", "scope"), [("1", "contextlib.nullcontext()"), ("0", "saver.region()")])
def test_torch_memory_savers_pause_frees_the_memory(tmp_path, enabled, scope):
    runtime = next(Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so.*"))  # Its hook is linked to it.
    script = f"""if 1:
        import contextlib, os, subprocess, sys, torch
        from torch_memory_saver import configure_subprocess, torch_memory_saver as saver
        if len(sys.argv) == 1:
            os.environ["LD_LIBRARY_PATH"] += ":{runtime.parent}"
            with configure_subprocess():
                sys.exit(subprocess.call([sys.executable, __file__, "hooked"]))
        with {scope}:
            tensor = torch.empty(400 << 20, dtype=torch.uint8, device="cuda")
        before = torch.cuda.mem_get_info()[0]
        saver.pause()
        freed = torch.cuda.mem_get_info()[0] - before
        saver.resume()
        print(torch.cuda.get_allocator_backend(), freed >> 20, before - torch.cuda.mem_get_info()[0], flush=True)"""
    assert launch(script, cwd=tmp_path, TMS_INIT_ENABLE=enabled).stdout == "moonpool 400 0\n"


CUMEM = """import torch, types
class CuMemAllocator:
    pointer_to_data = {
        1: types.SimpleNamespace(handle=(0, 100 << 20), tag="weights", is_asleep=True),
        2: types.SimpleNamespace(handle=(0, 600 << 20), tag="kv_cache", is_asleep=True),
    }
    def wake_up(self, tags=None):
        return torch.cuda.mem_get_info()[0] >> 20
"""


@on_moonpool()
def test_vllm_finds_the_cache_emptied_only_if_what_it_wakes_would_not_fit():
    Path("vllm/device_allocator").mkdir(parents=True)
    Path("vllm/__init__.py").touch()
    Path("vllm/device_allocator/cumem.py").write_text(CUMEM)
    sys.path.insert(0, os.getcwd())
    allocator = importlib.import_module("vllm.device_allocator.cumem").CuMemAllocator()
    alloc(800)
    assert allocator.wake_up(tags=["weights"]) == 1024 - 800 and allocator.wake_up() == 1024


def test_the_manual_has_each_row_of_the_table():
    rows = (CHECKOUT / "docs/compatibility.md").read_text().splitlines()
    for neighbour in neighbours.TABLE:
        plain = "Everything" if neighbour.needs == neighbours.Plain.EVERYTHING else "Graph pools"
        assert any(neighbour.name in row and f"| {plain} |" in row for row in rows), neighbour.name


def test_a_hook_on_cudamalloc_sees_plain_segments_come_and_go(tmp_path):
    hook = """#include <dlfcn.h>
        #include <stddef.h>
        size_t bytes, frees;
        #define NEXT(name) ((int (*)())dlsym(RTLD_NEXT, #name))
        int cudaMalloc(void **out, size_t size) { bytes += size; return NEXT(cudaMalloc)(out, size); }
        int cudaFree(void *segment) { frees += segment != 0; return NEXT(cudaFree)(segment); }"""
    compiler = ["cc", "-std=gnu11", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "hook.so"]
    subprocess.run(compiler, input=hook, text=True, check=True)
    script = """if 1:
        import ctypes, os, sys
        if "hook" not in os.environ["LD_PRELOAD"]:
            os.environ["LD_PRELOAD"] = "./hook.so " + os.environ["LD_PRELOAD"]
            os.execv(sys.executable, [sys.executable, __file__])
        import torch
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        del pool
        print([ctypes.c_size_t.in_dll(ctypes.CDLL(None), name).value for name in ("bytes", "frees")])"""
    assert launch(script, cwd=tmp_path).stdout == f"[{100 * MIB}, 1]\n"


# ---- The driver and its contexts ----


def refused_mapping():
    torch.cuda.init()
    function, code = os.environ["FAULT"].split()
    driver().fake_cuda_fail(function.encode(), int(code), 1 << 20)
    for _ in range(2):
        assert settings_and_memory() == (False, False)
        torch.cuda.empty_cache()
    return printed().count("will not map memory")


@pytest.mark.parametrize("fault", ["cuMemSetAccess 999", "cuMemSetAccess 600", "cuMemMap 801", "cuMemCreate 800"])
def test_a_driver_that_will_not_map_gets_plain_memory_and_one_warning(fault):
    assert run(refused_mapping, "default", FAULT=fault) == 1


@on_moonpool(MOONPOOL_FAKE_DEVICES="3")
def test_a_fraction_makes_no_context_and_still_binds():
    torch.cuda.set_per_process_memory_fraction(0.25, 2)
    alloc(1), torch.cuda.empty_cache(), torch.cuda.memory._snapshot(), torch.cuda.memory_stats(2)
    assert torch.cuda.get_per_process_memory_fraction(2) == 0.25 and not torch._C._cuda_hasPrimaryContext(2)
    with pytest.raises(torch.OutOfMemoryError):
        alloc(300, "cuda:2")


@as_native()
def test_a_thread_has_a_context_after_its_first_miss():
    kept, context = alloc(1), ctypes.c_void_p()
    thread = threading.Thread(target=lambda: (alloc(64), driver().cuCtxGetCurrent(ctypes.byref(context))))
    thread.start(), thread.join()
    assert context.value and kept.is_cuda


def green_context():
    green, context = ctypes.c_void_p(), ctypes.c_void_p()
    assert not driver().cuGreenCtxCreate(ctypes.byref(green), None, 0, 1)
    assert not driver().cuCtxFromGreenCtx(ctypes.byref(context), green)
    return green, context


@on_moonpool()
def test_what_a_green_contexts_null_stream_frees_is_not_lent_on_the_primary_ones_word():
    alloc(200)
    _, context = green_context()
    assert not driver().cuCtxPushCurrent_v2(context)
    address = alloc(200).data_ptr()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert alloc(200).data_ptr() != address
    current = ctypes.c_void_p()
    assert not driver().cuCtxPopCurrent_v2(ctypes.byref(current)) and current.value == context.value


@on_moonpool()
def test_a_green_stream_holds_back_a_block_that_it_uses():
    tensor, handle = alloc(200), ctypes.c_void_p()
    assert not driver().cuGreenCtxStreamCreate(ctypes.byref(handle), green_context()[0], 1, 0)
    driver().fake_cuda_stall(handle, 1)
    tensor.record_stream(torch.cuda.ExternalStream(handle.value))
    address = tensor.data_ptr()
    del tensor
    other = alloc(200)
    driver().fake_cuda_stall(handle, 0)
    assert other.data_ptr() != address == alloc(200).data_ptr()


@pytest.mark.skipif(not hasattr(torch._C, "_CUDAGreenContext"), reason="it needs more of the driver than the fake has")
@as_native()
def test_a_job_runs_in_pytorchs_green_context():
    alloc(1)
    green = torch.cuda.GreenContext.create(num_sms=8, device_id=0)
    green.set_context()
    kept = [alloc(100).fill_(1) for _ in range(3)]
    green.pop_context()
    return len(kept), torch.cuda.memory_allocated()


# ---- Trackers and the order of a pool ----


@on_moonpool()
def test_a_tracker_hears_of_real_memory_once_and_of_no_stitch():
    torch.cuda.init()
    probe().track()
    probe().tracked.restype = ctypes.c_char_p
    kept = [alloc(60) for _ in range(6)][::2]
    for _ in range(3):
        alloc(180)
    events = [tuple(map(int, line.split()))[:2] for line in probe().tracked().decode().splitlines()]
    segment_map, segment_unmap = 5, 6
    assert [event for event in events if event[0] in (segment_map, segment_unmap)] == [(segment_map, 60 * MIB)] * 6
    assert torch.cuda.memory_reserved() == 360 * MIB and kept


@on_moonpool()
def test_a_pool_is_reused_and_registered_in_the_order_of_creation_whatever_the_addresses():
    source = torch.cuda.memory.CUDAPluggableAllocator(probe()._name, "supply_downwards", "keep")
    pool = torch.cuda.MemPool(source.allocator())
    with torch.cuda.use_mem_pool(pool):
        first, again = ([tensor.data_ptr() for tensor in [alloc(20) for _ in range(5)]] for _ in range(2))
    assert first == again == sorted(first, reverse=True)
    if torch.__version__ >= "2.11":
        order = (ctypes.c_size_t * 5)()
        assert probe().registration_order(*map(ctypes.c_uint64, pool.id), order) == 5 and list(order) == first
    del pool  # PyTorch 2.10 crashes if a pool outlives its allocator.


@as_native()
def test_a_snapshot_leaves_an_entry_for_the_next():
    torch.cuda.memory._record_memory_history(context=None)
    kept = alloc(20), alloc(0.5)
    torch.cuda.memory._snapshot()
    entry = torch.cuda.memory._snapshot()["device_traces"][0][-1]
    assert entry["action"] == "snapshot" and entry["size"] == sum(tensor.numel() for tensor in kept)
    return {key: value for key, value in entry.items() if key != "time_us"}
