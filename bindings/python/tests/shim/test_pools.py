"""CUDA graphs, MemPool, and torch.compile's graph trees."""

import ctypes
import gc
import threading
import weakref

import pytest
import torch
from jobs import FOREVER, MIB, MOONPOOL, alloc, as_native, command, on_moonpool, probe, segment_of, why

import moonpool


def pool_of(tensor):
    return segment_of(tensor)["segment_pool_id"]


def marks(*kinds):
    return [mark["kind"] for mark in moonpool.snapshot()["moonpool"]["devices"][0]["marks"] if mark["kind"] in kinds]


@as_native()
def test_a_graph_keeps_its_memory_until_it_is_deleted():
    source, graph = alloc(20), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scratch = alloc(100).data_ptr()
        result = source + 1
    assert pool_of(result) == graph.pool() and pool_of(source) == (0, 0)
    torch.cuda.empty_cache()
    assert alloc(100).data_ptr() != scratch
    with pytest.raises(torch.OutOfMemoryError):
        alloc(950)
    graph.replay()
    del graph, result
    alloc(950)


@as_native()
def test_graphs_share_a_pool():
    first, second, shared = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    addresses = set()
    for graph in first, second:
        with torch.cuda.graph(graph, pool=shared):
            addresses.add(alloc(600).fill_(1).data_ptr())
    assert len(addresses) == 1
    del first
    torch.cuda.empty_cache()
    second.replay()
    return torch.cuda.memory_reserved() // (100 * MIB)


@as_native()
def test_a_training_step_is_captured_with_its_backward_pass():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Dropout(), torch.nn.Linear(256, 8)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.randn(64, 256, device="cuda")

    def step():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    assert pool_of(model[0].weight.grad) == graph.pool()


@on_moonpool(MOONPOOL_FAKE_LAG=FOREVER)
def test_another_thread_may_free_and_allocate_before_a_capture_has_allocated():
    shared = [alloc(100)]
    shared[0].record_stream(torch.cuda.Stream())
    outside, side, graph = [], torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def meddle():
        shared.clear()
        with torch.cuda.stream(side):
            outside.append(alloc(200))

    with torch.cuda.graph(graph):
        thread = threading.Thread(target=meddle)
        thread.start()
        thread.join()
        alloc(1).fill_(0)
    graph.replay()
    assert pool_of(outside[0]) == (0, 0)


@on_moonpool()
def test_only_a_graphs_route_counts_as_a_capture():
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        alloc(1)
    assert marks("capture_begin") == []
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        alloc(1).fill_(0)
    assert len(marks("capture_begin")) == len(marks("capture_end")) > 0


@as_native()
def test_a_mem_pool_serves_its_own_thread_and_goes_with_its_last_user():
    pool, others = torch.cuda.MemPool(), []
    cached = alloc(40).data_ptr()
    with torch.cuda.use_mem_pool(pool):
        own, uses = alloc(40), pool.use_count()
        thread = threading.Thread(target=lambda: others.append(alloc(20)))
        thread.start()
        thread.join()
    assert (uses, pool.use_count()) == (2, 1)
    assert pool_of(own) == pool.id and others[0].data_ptr() == cached
    assert [segment["total_size"] for segment in pool.snapshot()] == [40 * MIB]
    figures = {key: value for key, value in torch.cuda.memory_stats().items() if "private_pools" in key}
    del own, others[:], pool
    assert torch.cuda.memory_reserved() == 40 * MIB  # The default pool's cache is left alone.
    return figures, {key: value for key, value in torch.cuda.memory_stats().items() if "private_pools" in key}


@as_native()
def test_a_mem_pool_takes_segments_from_its_own_allocator():
    supplied, taken_back = (ctypes.c_int.in_dll(probe(), name) for name in ("supplied", "taken_back"))
    allocator = torch.cuda.CUDAPluggableAllocator(probe()._name, "supply", "take_back")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        kept = [alloc(0.25), alloc(0.25), alloc(30)]
        with pytest.raises(torch.OutOfMemoryError):
            alloc(2000)
    kept[0].fill_(1)
    assert (supplied.value, taken_back.value) == (2, 0)
    del kept[:2], pool
    assert taken_back.value == 1
    kept.clear()
    alloc(1010)  # Recovery gives the last one back.
    assert taken_back.value == 2


@pytest.mark.skipif(not hasattr(torch.cuda.MemPool, "from_py_allocator"), reason="this PyTorch has none")
@as_native()
def test_a_pools_allocator_may_be_python_and_lasts_as_long_as_its_segments():
    runtime, calls, side = probe(), [], torch.cuda.Stream()
    runtime.supply.restype = ctypes.c_void_p

    def supply(size, device, stream):
        calls.append((size, stream))
        return runtime.supply(ctypes.c_size_t(size), 0, None)

    def take_back(address, size, device, stream):
        calls.append((-size, stream))
        runtime.take_back(ctypes.c_void_p(address), 0, 0, None)

    pool = torch.cuda.MemPool.from_py_allocator(supply, take_back)
    with torch.cuda.use_mem_pool(pool):
        block = torch.cuda.caching_allocator_alloc(30 * MIB, stream=side)
    function = weakref.ref(take_back)
    del pool, take_back
    assert function()
    torch.cuda.caching_allocator_delete(block)
    torch.cuda.empty_cache()
    assert calls == [(30 * MIB, side.cuda_stream), (-30 * MIB, side.cuda_stream)] and not function()


@on_moonpool()
def test_an_error_in_freeing_a_pools_segment_fails_only_the_emptying_of_the_cache():
    allocator = torch.cuda.CUDAPluggableAllocator(probe()._name, "supply", "take_back_and_throw")

    def outliving_its_pool():
        with torch.cuda.use_mem_pool(torch.cuda.MemPool(allocator.allocator())):
            alloc(20)  # The pool's destructor frees this one.
            with torch.cuda.stream(torch.cuda.Stream()):
                return alloc(600)

    outliving_its_pool()
    alloc(1000)
    outliving_its_pool()
    with pytest.raises(RuntimeError, match="it was not mine"):
        torch.cuda.empty_cache()


@on_moonpool()
def test_a_pools_allocator_that_refuses_on_an_empty_card_is_the_cause():
    allocator = torch.cuda.CUDAPluggableAllocator(probe()._name, "refuse", "keep")
    with torch.cuda.use_mem_pool(torch.cuda.MemPool(allocator.allocator())):
        with pytest.raises(torch.OutOfMemoryError, match="The cause is the MemPool's custom allocator"):
            alloc(20)
        assert why()["cause"] == "pool_allocator"
        with pytest.raises(torch.OutOfMemoryError, match="The cause is live memory"):
            alloc(2000)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_resize_with_addr_"), reason="this PyTorch has none")
@as_native()
def test_a_storage_gets_its_address_back_if_that_is_idle():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        first, second = alloc(0.25).untyped_storage(), alloc(0.25).untyped_storage()
        address = second.data_ptr()
        second.resize_(0)
        for wrong, words in (first.data_ptr(), "exact address"), (address + 1, "aligned to kMinBlockSize"):
            with pytest.raises(RuntimeError, match=words):
                second._resize_with_addr_(4096, wrong)
        torch.cuda.memory._record_memory_history(context=None)
        second._resize_with_addr_(4096, address)
    entry = torch.cuda.memory._snapshot()["device_traces"][0][-1]
    assert (entry["addr"], entry["internal_metadata"]) == (address, "mallocWithAddress")


@pytest.mark.skipif("by_private_pools" not in torch.cuda.memory_stats.__doc__, reason="this PyTorch has none")
@as_native("pytorch")
def test_each_private_pool_has_its_reserved_bytes_through_resets_and_its_end():
    def figures():
        return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]

    pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        kept = [alloc(20), alloc(0.5)]
    with torch.cuda.graph(graph):
        kept.append(alloc(40).zero_())
    seen = [figures()]
    assert [seen[0][key]["all"]["current"] for key in (pool.id, graph.pool())] == [22 * MIB, 40 * MIB]
    torch.cuda.reset_accumulated_memory_stats()
    del kept, pool, graph
    torch.cuda.empty_cache()
    seen.append(figures())
    torch.cuda.reset_peak_memory_stats()
    return [*seen, figures()]


@as_native()
def test_a_pool_can_lend_on_oom_or_refuse_to_split():
    lender, whole = torch.cuda.MemPool(use_on_oom=True), torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(lender):
        alloc(800)
    assert pool_of(alloc(100)) == (0, 0) and pool_of(alloc(700)) == lender.id
    with torch.cuda.use_mem_pool(whole):
        kept = alloc(2), alloc(2)
    assert [len(segment["blocks"]) for segment in whole.snapshot()] == [1] * len(kept)


@on_moonpool()
def test_a_job_with_pools_replays_to_the_same_figures():
    import json
    from pathlib import Path

    lender, whole = torch.cuda.MemPool(use_on_oom=True), torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(whole):
        kept = [alloc(2), alloc(2)]
    with torch.cuda.use_mem_pool(lender):
        alloc(800)
    del kept, whole
    alloc(700)
    moonpool.snapshot("job.pickle")
    result = command(MOONPOOL, "replay", "job.pickle", "--capacity", "1GiB", "--json", cwd=Path.cwd())
    [replayed] = json.loads(result.stdout)
    assert replayed["peak_reserved_bytes"] == torch.cuda.max_memory_reserved() == 840 * MIB


def capture_into_holes(graph):
    """The last tensor fits no hole of the pool, but three of them together."""
    with torch.cuda.graph(graph):
        kept = [alloc(60).fill_(0) for _ in range(6)][1::2]
        return [*kept, alloc(180).fill_(0)]


@on_moonpool()
def test_a_graphs_pool_is_stitched_and_all_of_it_goes_with_the_graph():
    graph = torch.cuda.CUDAGraph()
    outputs = capture_into_holes(graph)
    assert torch.cuda.memory_reserved() <= 362 * MIB
    outputs.clear()
    torch.cuda.empty_cache()
    graph.replay()
    assert torch.cuda.memory_reserved() >= 360 * MIB
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


@on_moonpool()
def test_a_checkpoint_puts_a_stitched_block_back_at_its_address():
    graph, core = torch.cuda.CUDAGraph(), torch._C
    outputs = capture_into_holes(graph)
    addresses, allocated = {tensor.data_ptr() for tensor in outputs}, torch.cuda.memory_allocated()
    state = core._cuda_getCheckpointState(0, graph.pool())
    outputs.clear()
    core._cuda_setCheckpointPoolState(0, state, [], [])
    assert core._cuda_checkPoolLiveAllocations(0, graph.pool(), addresses)
    assert torch.cuda.memory_allocated() == allocated
    graph.replay()


@on_moonpool()
def test_a_capture_goes_on_after_an_oom_in_it():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = alloc(600).fill_(0)
        with pytest.raises(torch.OutOfMemoryError):
            alloc(600)
        more = alloc(300).fill_(0)
    graph.replay()
    assert pool_of(kept) == pool_of(more) == graph.pool()


@as_native()
def test_a_checkpoint_puts_blocks_back_at_their_addresses():
    graph, core = torch.cuda.CUDAGraph(), torch._C
    with torch.cuda.graph(graph):
        outputs = [alloc(size).fill_(0) for size in (3, 0.25, 4, 0.5, 30)][::2]
    addresses = {tensor.data_ptr() for tensor in outputs}
    state = core._cuda_getCheckpointState(0, graph.pool())
    outputs.clear()
    assert core._cuda_checkPoolLiveAllocations(0, graph.pool(), set())
    core._cuda_setCheckpointPoolState(0, state, [], [])
    assert core._cuda_checkPoolLiveAllocations(0, graph.pool(), addresses)
    assert not core._cuda_checkPoolLiveAllocations(0, graph.pool(), set(list(addresses)[1:]))
    blocks = [block for segment in torch.cuda.memory_snapshot(graph.pool()) for block in segment["blocks"]]
    return sorted(block["size"] for block in blocks if block["state"] == "active_allocated")


@as_native(card_mib=4096)
def test_reduce_overhead_records_a_tree_of_graphs():
    from torch._inductor import config, cudagraph_trees

    config.triton.slow_path_cudagraph_asserts = config.triton.fast_path_cudagraph_asserts = True
    first = torch.compile(lambda x: (x.sin(), x.cos()), mode="reduce-overhead")
    left = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    right = torch.compile(lambda x: x + 3, mode="reduce-overhead")
    batch = torch.randn(1024, 1024, device="cuda")
    for branch in [left] * 3 + [right] * 3 + [left, right]:  # The second branch starts from a checkpoint.
        torch.compiler.cudagraph_mark_step_begin()
        kept, dropped = first(batch)
        del dropped
        branch(kept)
    del kept
    manager = cudagraph_trees.get_container(0).tree_manager
    assert manager.debug_checkpointing_counter > 0
    figures = manager.debug_checkpointing_counter, manager.new_graph_id().id
    del manager
    torch._dynamo.reset()
    gc.collect()
    torch.cuda.empty_cache()
    assert {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} == {(0, 0)}
    return figures
