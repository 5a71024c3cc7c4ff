"""PyTorch's own history and snapshots, trace trackers, and moonpool's Python stacks."""

import ctypes
import inspect
import json
import pickle
import sys
import threading

import pytest
import torch
from jobs import FOREVER, MIB, MOONPOOL, alloc, as_native, command, on_moonpool, probe
from torch.cuda import _memory_viz, memory

import moonpool


def workload():
    kept = [alloc(30), alloc(0.5), alloc(5)]
    shared = alloc(50)
    shared.record_stream(torch.cuda.Stream())
    del shared, kept[2]
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        alloc(2000)
    return kept


def comparable(tree):
    """Without what differs from run to run."""
    if isinstance(tree, list):
        return [comparable(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ignored = {"time_us"}
    if tree.get("state") == "inactive":
        ignored.add("requested_size")  # PyTorch's is left over from the block's last user.
    if len(tree.get("blocks", ())) > 1 or tree.get("active_size") == 0 or tree.get("action") == "segment_free":
        ignored.add("frames")  # PyTorch forgets who made a segment when it splits it.
    return {
        key: [frame["name"] for frame in value[:2]] if key == "frames" else comparable(value)
        for key, value in tree.items()
        if key not in ignored
    }


def recorded(**options):
    memory._record_memory_history(None)
    torch.cuda.empty_cache()
    memory._record_memory_history(stacks="python", **options)
    kept = workload()
    snapshot = comparable(memory._snapshot())
    del kept
    return snapshot


@as_native("pytorch")
def test_snapshots_are_pytorchs_under_its_rules():
    torch.cuda.init()
    settings = [{}, {"context": "alloc"}, {"context": "state"}, {"context": None}, {"max_entries": 3}]
    if "skip_actions" in inspect.signature(memory._record_memory_history).parameters:
        settings.append({"skip_actions": ["free_requested", "snapshot"]})
    snapshots = [recorded(**options) for options in [*settings, {"enabled": "state"}]]
    assert len(snapshots[0]["device_traces"][0]) > 10
    return snapshots


@as_native("pytorch")
def test_history_is_off_until_asked_for_and_can_be_cleared():
    kept = alloc(1)
    assert not torch._C._cuda_isHistoryEnabled() and memory._snapshot()["device_traces"] == [[]]
    memory._record_memory_history(True, trace_alloc_max_entries=100, trace_alloc_record_context=True)
    assert torch._C._cuda_isHistoryEnabled()
    alloc(2)
    memory._record_memory_history(stacks="python", clear_history=True)
    del kept
    return comparable(memory._snapshot())


@as_native("pytorch")
def test_annotations_and_metadata():
    memory._record_memory_history(stacks="python", global_record_annotations=True)
    memory._set_memory_metadata("warm-up")
    with torch.profiler.record_function("region"):
        kept = alloc(3)
    assert memory._get_memory_metadata() == "warm-up"
    if hasattr(memory, "_annotate_tensor"):
        memory._annotate_tensor(kept, "weights")
        assert memory._allocation_traceback(kept.data_ptr())[0]["name"] == "alloc"
    snapshot = memory._snapshot()
    assert {"region"} == {entry["name"] for entry in snapshot["external_annotations"]}
    return comparable(snapshot)


@pytest.mark.skipif(not hasattr(memory, "_annotate_tensor"), reason="this PyTorch has neither")
@as_native()
def test_our_commands_read_annotations_and_pinned_memory():
    memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    staging, cache = torch.empty(3 * MIB, dtype=torch.uint8, pin_memory=True), alloc(400)
    memory._annotate_tensor(cache[1:], "kv cache")
    with pytest.raises(RuntimeError, match="no live allocation"):
        torch._C._cuda_annotateMemory(alloc(20).data_ptr(), "freed")
    with pytest.raises(torch.OutOfMemoryError):
        alloc(800)
    memory._dump_snapshot("job.pickle")
    summary, found = (
        json.loads(command(MOONPOOL, name, "--json", "job.pickle", cwd=".", LD_PRELOAD="").stdout)
        for name in ("summary", "why")
    )
    assert (summary["pinned"]["requested_bytes"], summary["pinned"]["reserved_bytes"]) == (staging.numel(), 4 * MIB)
    assert [(label["name"], label["bytes"]) for label in found["labels"]] == [("kv cache", 400 * MIB)]
    return [(entry["action"], entry["size"]) for entry in memory._snapshot()["host_traces"]]


@as_native()
def test_times_are_unix_microseconds_and_native_frames_are_kept():
    import time

    memory._record_memory_history()
    before = time.time()
    alloc(1)
    entry = memory._snapshot()["device_traces"][0][0]
    assert before - 1 < entry["time_us"] / 1e6 < time.time() + 1
    assert any("empty_cuda" in frame["name"] for frame in entry["frames"])


@on_moonpool(card_mib=4096)
def test_pytorchs_tools_read_a_snapshot_with_a_stitch():
    memory._record_memory_history(stacks="python")
    kept = [alloc(200) for _ in range(10)][::2] + [alloc(800)]
    assert torch.cuda.memory_reserved() == 2000 * MIB
    memory._dump_snapshot("dump.pickle")
    with open("dump.pickle", "rb") as file:
        snapshot = pickle.load(file)
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == 2000 * MIB
    assert sum(segment["allocated_size"] for segment in snapshot["segments"]) == sum(t.numel() for t in kept)
    assert "total_reserved: 2.0GiB" in _memory_viz.segsum(snapshot)
    assert "800.0MiB" in _memory_viz.trace(snapshot) and "<html>" in _memory_viz.trace_plot(snapshot)
    assert "alloc" in _memory_viz.memory(snapshot, format_flamegraph=str)


@as_native("pytorch", MOONPOOL_FAKE_LAG=FOREVER)
def test_a_tracker_hears_everything_in_order_while_the_memory_is_there():
    torch.cuda.init()
    probe().track()
    probe().tracked.restype = ctypes.c_char_p
    workload()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        alloc(20)
    del pool
    events = [tuple(map(int, line.split())) for line in probe().tracked().decode().splitlines()]
    segment_alloc, segment_free, oom = 3, 4, 8
    assert (segment_alloc, 20 * MIB, 1, 1) in events and (segment_free, 20 * MIB, 1, 1) in events
    assert all(backed for action, _, _, backed in events if action != oom)
    return events


@on_moonpool()
def test_a_trackers_exception_reaches_the_job_and_costs_no_block():
    probe().refuse_segments()
    with pytest.raises(RuntimeError, match="cannot be registered"):
        alloc(20)
    assert torch.cuda.memory_allocated() == 0 and alloc(20).is_cuda


@on_moonpool()
def test_switching_pytorchs_history_off_leaves_moonpools_on():
    memory._record_memory_history(None)
    alloc(3)
    assert [entry["size"] for entry in allocations()] == [3 * MIB]


def allocations():
    return [entry for entry in moonpool.snapshot()["device_traces"][0] if entry["action"] == "alloc"]


def own_stack():
    frame, stack = sys._getframe(1), []
    while frame:
        stack.append({"filename": frame.f_code.co_filename, "name": frame.f_code.co_name, "line": frame.f_lineno})
        frame = frame.f_back
    return stack


@on_moonpool()
def test_stacks_are_what_python_itself_sees():
    def größe():
        yield torch.empty(1, device="cuda"), own_stack()

    class Layer:
        def __call__(self):
            return sorted([0], key=lambda _: stacks.append(next(größe())[1]))

    stacks = []
    torch.cuda.init()
    Layer()()
    thread = threading.Thread(target=Layer())
    thread.start()
    thread.join()
    assert [entry["frames"] for entry in allocations()] == stacks


@on_moonpool()
def test_code_that_is_freed_does_not_lend_its_name_to_the_next():
    names = [f"<生成 {number:03}\N{SNAKE}>" for number in range(300)]
    for name in names:
        exec(compile("torch.empty(1, device='cuda')", name, "exec"))
    assert [entry["frames"][0]["filename"] for entry in allocations()] == names


@on_moonpool()
def test_the_backward_thread_has_its_node_and_no_python_frames():
    weight = torch.ones(1000, device="cuda", requires_grad=True)
    loss = (weight * weight).sum()
    before = len(allocations())
    loss.backward()
    assert ["<autograd>"] in [[frame["filename"] for frame in entry["frames"]] for entry in allocations()[before:]]


@on_moonpool('return { on_start = function() mp.set_history { stacks = "all" } end }')
def test_stacks_never_need_the_gil():
    torch.cuda.init()
    library = probe()
    library.churn.argtypes = ctypes.c_void_p, ctypes.c_void_p
    started, held = ctypes.c_int(), ctypes.c_int()
    worker = threading.Thread(target=library.churn, args=(ctypes.byref(started), ctypes.byref(held)))
    worker.start()
    while not started.value:
        pass
    # Unlike CDLL, PyDLL keeps the GIL during a call.
    assert ctypes.PyDLL(library._name).await_churn(ctypes.byref(held))
    worker.join()
    entries = [entry for entry in moonpool.snapshot()["device_traces"][0] if entry["action"] != "snapshot"]
    assert {entry["action"] for entry in entries} >= {"alloc", "free_requested"}
    assert {entry["frames"][0]["name"] for entry in entries} == {"run"}
