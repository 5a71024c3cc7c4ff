"""torch.cuda.memory and torch.accelerator: statistics, limits, errors, streams and devices."""

import ctypes
import glob
import json
import pickle

import pytest
import torch
from jobs import FOREVER, MIB, alloc, as_native, driver, on_moonpool, probe


def churn():
    kept = [alloc(size) for size in (0.1, 0.5, 3, 30, 7, 100, 0.001)]
    del kept[1::2]
    kept += [alloc(size) for size in (12, 0.3, 64)]
    return kept[::2]


@as_native("pytorch")
def test_every_statistic_is_pytorchs_under_its_rules():
    seen = []
    kept = churn()
    for change in (
        torch.cuda.reset_peak_memory_stats,
        torch.cuda.empty_cache,
        torch.cuda.reset_accumulated_memory_stats,
        kept.clear,
        torch.accelerator.reset_peak_memory_stats,
        torch.accelerator.empty_cache,
        torch.accelerator.reset_accumulated_memory_stats,
    ):
        change()
        seen += [dict(torch.cuda.memory_stats()), dict(torch.accelerator.memory_stats()), torch.cuda.memory_summary()]
        seen += [torch.cuda.mem_get_info(), torch.accelerator.get_memory_info()]
    return seen


@as_native()
def test_both_interfaces_count_a_tensor():
    kept = alloc(40)
    alloc(60)
    for api in torch.cuda, torch.accelerator:
        assert (api.memory_allocated(), api.max_memory_allocated()) == (kept.numel(), 100 * MIB)
        assert api.memory_reserved() == api.max_memory_reserved() == 100 * MIB
    torch.accelerator.empty_cache()
    assert torch.cuda.memory_reserved() == 40 * MIB and torch.cuda.mem_get_info()[0] == 984 * MIB


@as_native()
def test_the_memory_fraction_bounds_the_job():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    torch.cuda.set_per_process_memory_fraction(0.25)
    assert torch.cuda.get_per_process_memory_fraction() == 0.25
    alloc(240)
    with pytest.raises(torch.OutOfMemoryError):
        alloc(260)
    torch.cuda.set_per_process_memory_fraction(1.0)
    alloc(1000)


@as_native()
def test_raw_blocks_and_empty_tensors():
    assert torch.empty(0, device="cuda").data_ptr() == 0
    address = torch.cuda.caching_allocator_alloc(4096, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() == 4096
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError):
        torch.cuda.caching_allocator_delete(address)


@as_native()
def test_caching_can_be_switched_off():
    cached = alloc(20)
    torch.cuda.memory.caching_allocator_enable(False)
    direct = alloc(100)
    direct.record_stream(torch.cuda.Stream())
    raw = torch.cuda.caching_allocator_alloc(50 * MIB)
    assert torch.cuda.memory_allocated() == cached.numel() and torch.cuda.mem_get_info()[0] == 854 * MIB
    torch.cuda.caching_allocator_delete(raw)
    assert torch.cuda.memory_allocated() == cached.numel() and torch.cuda.mem_get_info()[0] == 904 * MIB
    torch.cuda.memory.caching_allocator_enable(True)
    del direct
    assert torch.cuda.mem_get_info()[0] == 1004 * MIB


@as_native()
def test_observers_hear_of_an_oom_before_it_is_raised():
    kept, heard = alloc(600), []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: heard.append((figures, alloc(0.5).numel())))
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to allocate 500\.00 MiB"):
        alloc(500)
    assert heard == [((0, 500 * MIB, 1024 * MIB, 1024 * MIB - kept.numel()), MIB // 2)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@as_native()
def test_an_observers_exception_reaches_the_job():
    alloc(1)
    torch._C._cuda_attach_out_of_memory_observer(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        alloc(2000)
    alloc(1000)


@as_native()
def test_an_absurd_size_is_an_oom():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate more than 1EB memory"):
        alloc(2**41)


@on_moonpool(MOONPOOL_RUN_NAME="night")
def test_an_oom_leaves_a_dump_with_python_stacks():
    with pytest.raises(torch.OutOfMemoryError):
        alloc(2000)
    assert glob.glob("night/torch_traces/*.pickle") == ["night/torch_traces/rank0_oom_snapshot.pickle"]
    with open("night/torch_traces/rank0_oom_snapshot.pickle", "rb") as file:
        [oom] = [entry for entry in pickle.load(file)["device_traces"][0] if entry["action"] == "oom"]
    assert [frame["name"] for frame in oom["frames"][:2]] == ["alloc", "test_an_oom_leaves_a_dump_with_python_stacks"]


@on_moonpool()
def test_a_lost_context_is_no_oom():
    alloc(1)
    ctypes.CDLL("libcuda.so.1").fake_cuda_fail(b"cuMemCreate", 700, 1)
    with pytest.raises(RuntimeError, match="^CUDA error: .*700") as error:
        alloc(100)
    assert not isinstance(error.value, torch.OutOfMemoryError)


@as_native(MOONPOOL_FAKE_LAG=FOREVER)
def test_a_recorded_block_waits_for_the_other_stream():
    side, tensor = torch.cuda.Stream(), alloc(100)
    address = tensor.data_ptr()
    with torch.cuda.stream(side):
        tensor.add_(1)
    tensor.record_stream(side)
    del tensor
    other = alloc(100)
    assert other.data_ptr() != address and torch.cuda.memory_stats()["active_bytes.all.current"] == 200 * MIB
    side.synchronize()
    assert alloc(100).data_ptr() == address


@as_native(MOONPOOL_FAKE_DEVICES="8", MOONPOOL_FAKE_BACKED="1")
def test_copies_between_devices_with_and_without_peer_access():
    assert torch.cuda.can_device_access_peer(0, 1) and not torch.cuda.can_device_access_peer(0, 5)
    source = torch.arange(3_000_000, dtype=torch.int32)
    first = source.to("cuda:0")
    for other in 1, 5:
        assert torch.equal(first.to(other).cpu(), source) and torch.equal(first.to(other).to(0).cpu(), source)
        later = alloc(200, other)  # Its pages are mapped after access was enabled.
        later.copy_(alloc(200, 0))
        first.record_stream(torch.cuda.Stream(other))
    return [torch.cuda.memory_stats(device)["requested_bytes.all.current"] for device in range(8)]


@on_moonpool(MOONPOOL_FAKE_DEVICES="4")
def test_devices_that_the_job_does_not_use_are_left_alone():
    import moonpool

    torch.cuda.set_device(2)
    alloc(1)
    for device in range(4):
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.memory_stats(device)
    torch.cuda.empty_cache()
    torch.cuda.memory._snapshot()
    assert [device["device"] for device in moonpool.snapshot()["moonpool"]["devices"]] == [2]
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.cuda.memory_stats(4)


@as_native()
def test_cudnn_benchmark_finds_room_for_a_workspace():
    torch.backends.cudnn.benchmark = True
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.BatchNorm2d(16)).cuda()
    model(torch.randn(8, 3, 64, 64, device="cuda")).sum().backward()
    assert model[0].weight.grad.is_cuda
    torch.cuda.empty_cache()
    alloc(900)
    probe().largest_workspace.restype = ctypes.c_size_t
    assert 900 * MIB <= probe().largest_workspace() < 1024 * MIB


@as_native("pytorch")
def test_the_profiler_sees_blocks_and_ooms():
    alloc(1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        alloc(40)
        with pytest.raises(torch.OutOfMemoryError):
            alloc(2000)
    profile.export_chrome_trace("trace.json")
    with open("trace.json") as file:
        events = [event for event in json.load(file)["traceEvents"] if "emory]" in event["name"]]
    seen = [(event["name"], event["args"]["Bytes"], event["args"]["Total Allocated"]) for event in events]
    assert seen == [("[memory]", 40 * MIB, 40 * MIB), ("[memory]", -40 * MIB, 0), ("[OutOfMemory]", 2000 * MIB, 0)]
    return [event["args"]["Total Reserved"] for event in events]


@as_native(PYTORCH_ALLOC_CONF="backend:native,pinned_num_register_threads:2")
def test_settings_may_name_pytorchs_backend() -> None:
    alloc(1)
    assert torch.cuda.memory._snapshot()["allocator_settings"]["pinned_num_register_threads"] == 2
    torch._C._accelerator_setAllocatorSettings("backend:native,pinned_num_register_threads:4")
    assert torch.cuda.memory._snapshot()["allocator_settings"]["pinned_num_register_threads"] == 4


@on_moonpool()
def test_a_cache_hit_on_a_side_stream_asks_the_driver_about_that_stream_alone():
    stream, context = torch.cuda.Stream(), ctypes.c_void_p()
    torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(MIB, stream=stream))
    driver().fake_cuda_fail(b"cuCtxGetCurrent", 999, 1)
    torch._C._cuda_cudaCachingAllocator_raw_alloc(MIB, stream.cuda_stream)
    assert driver().cuCtxGetCurrent(ctypes.byref(context)) == 999  # Nobody has used the fault up.
