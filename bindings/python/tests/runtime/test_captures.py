"""Captures that moonpool is not told of, captures that fail, and garbage before an OOM."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import threading

import pytest
import torch
from jobs import MIB, alloc, as_native, driver, on_moonpool, run

import moonpool
from moonpool._runtime import garbage


@contextlib.contextmanager
def foreign_capture(mode, flags):
    """Another library's thread captures a stream of its own meanwhile."""
    codes, meet = [], threading.Barrier(2)

    def library():
        stream, context = ctypes.c_void_p(), ctypes.c_void_p()
        driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), driver().cuCtxSetCurrent(context)
        driver().cuStreamCreate(ctypes.byref(stream), flags)
        codes.append(driver().cuStreamBeginCapture_v2(stream, mode))
        meet.wait(), meet.wait()
        codes.append(driver().cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())))

    thread = threading.Thread(target=library, daemon=True)
    thread.start(), meet.wait()
    yield
    meet.wait(), thread.join()
    assert codes == [0, 0]


def misses_beside_a_foreign_capture():
    streams, dice, kept = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()], random.Random(1), {}
    alloc(1)
    with foreign_capture(*map(int, os.environ["CAPTURE"].split())):
        for _ in range(1500):
            with torch.cuda.stream(dice.choice(streams)):
                tensor = kept[dice.randrange(12)] = alloc(dice.randint(1, 400))
            if dice.random() < 0.1:
                tensor.record_stream(dice.choice(streams))
            if dice.random() < 0.02:
                moonpool.step()


@pytest.mark.parametrize("mode_and_flags", ["0 1", "1 1", "2 1", "1 0"])
def test_misses_and_steps_spare_another_librarys_capture(mode_and_flags):
    run(misses_beside_a_foreign_capture, "default", card_mib=1 << 20, CAPTURE=mode_and_flags)


@on_moonpool()
def test_pytorchs_streams_still_share_their_memory():
    for _ in range(8):
        with torch.cuda.stream(torch.cuda.Stream()):
            alloc(100)
    assert torch.cuda.max_memory_reserved() == 100 * MIB


@as_native()
def test_freed_scratch_of_a_graph_stays_with_its_stream():
    capturing, warming = torch.cuda.Stream(), torch.cuda.Stream()
    for owner in capturing, warming:
        with torch.cuda.stream(owner):
            scratch = alloc(32)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=capturing):
            scratch.zero_()
        start = scratch.data_ptr()
        del scratch
        assert not any(0 <= tensor.data_ptr() - start < 32 * MIB for tensor in [alloc(8) for _ in range(8)])


@on_moonpool()
def test_memory_that_another_librarys_capture_took_from_a_warm_cache_is_not_lent():
    stream = torch.cuda.Stream()
    handle = ctypes.c_void_p(stream.cuda_stream)
    with torch.cuda.stream(stream):
        alloc(100)
        assert not driver().cuStreamBeginCapture_v2(handle, 2)
        start = alloc(100).data_ptr()
        assert not driver().cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
    assert alloc(100).data_ptr() != start
    assert torch.cuda.memory_reserved() == 200 * MIB


# ---- Failed captures ----


def spoil_a_capture(mib, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(**options)
        alloc(mib)
        with pytest.raises(RuntimeError):
            torch.cuda.current_stream().synchronize()
        with pytest.raises(RuntimeError):
            graph.capture_end()
    return graph


@on_moonpool()
def test_a_failed_capture_gives_its_memory_back_and_recovery_works_again():
    failed = [spoil_a_capture(600) for _ in range(3)]
    side = torch.cuda.Stream()
    for _ in range(5):
        alloc(900).record_stream(side)
    del failed
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


@on_moonpool()
def test_a_failed_capture_leaves_a_shared_pool_to_the_other_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        alloc(300).zero_()
    with contextlib.suppress(RuntimeError):  # PyTorch's pinned allocator may refuse the pool from now on.
        spoil_a_capture(300, pool=graph.pool())
    gc.collect(), torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= 300 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


@on_moonpool()
def test_a_job_may_clean_up_after_a_failed_capture_itself():
    pool = torch.cuda.graph_pool_handle()
    spoil_a_capture(300, pool=pool)
    if torch.__version__ < "2.12":
        torch._C._cuda_endAllocateToPool(0, pool)
        torch._C._cuda_releasePool(0, pool)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


@as_native()
def test_a_capture_that_is_ended_on_the_wrong_stream_goes_on():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        alloc(300).zero_()
    with pytest.raises(RuntimeError, match="same stream"):
        graph.capture_end()
    with torch.cuda.stream(stream):
        graph.capture_end()
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.cuda.memory_reserved() >= 300 * MIB


# ---- Garbage ----


def leave_a_cycle():
    gc.disable()
    holder = [alloc(600)]
    holder.append(holder)


@on_moonpool()
def test_garbage_is_collected_once_before_an_oom():
    leave_a_cycle()
    kept, phases = alloc(600), []
    gc.callbacks.append(lambda phase, _: phases.append(phase))
    with pytest.raises(torch.OutOfMemoryError):
        alloc(600)
    assert phases == ["start", "stop"] and kept.is_cuda


@on_moonpool()
def test_a_loop_of_ooms_rations_full_collections_and_still_finds_young_garbage():
    garbage.monotonic = itertools.count().__next__  # A rest is as long as the collection was slow.
    gc.disable()
    generations = []
    gc.callbacks.append(lambda phase, info: phase == "start" and generations.append(info["generation"]))
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            alloc(600), alloc(600)
    assert generations == [2, 2, 1]
    leave_a_cycle()
    assert alloc(600).is_cuda


@on_moonpool()
def test_a_search_for_a_batch_size_finds_old_garbage_however_many_ooms_came_before():
    holder = [alloc(600)]
    holder.append(holder)
    for mib in 900, 900, 900, 800:
        with pytest.raises(torch.OutOfMemoryError):
            alloc(mib)
    del holder
    assert alloc(700).is_cuda


@on_moonpool("return mp.policy { host_gc = false }")
def test_a_policy_can_leave_garbage_alone_and_still_ask_the_job():
    asked = []
    moonpool.on_shortage(lambda *_: asked.append(True))
    leave_a_cycle()
    with pytest.raises(torch.OutOfMemoryError):
        alloc(600)
    assert asked


@on_moonpool()
def test_garbage_is_not_collected_during_a_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leave_a_cycle()
        with pytest.raises(torch.OutOfMemoryError):
            alloc(600)
