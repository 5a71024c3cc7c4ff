"""Spill, and regions that sleep, under real PyTorch."""

import ctypes
import gc
import json
import pickle
import re
import subprocess
import threading

import pytest
import torch
from jobs import MIB, MOONPOOL, alloc, command, driver, launch, on_moonpool, printed, run, segment_of, why
from torch.cuda import _memory_viz

import moonpool

SLOW_IMPORTS = ["transformers.models.gpt2.modeling_gpt2"]
keeping_workspaces = on_moonpool(TORCH_CUBLAS_WORKSPACE_CACHE="1")  # as PyTorch 2.10 and 2.11 always do


def train_gpt2(lengths):
    """Gives the most that each step had on the host; or, after an OOM, what `why` says."""
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    adam, peaks = torch.optim.AdamW(model.parameters()), []
    try:
        for length in lengths:
            torch.cuda.reset_peak_memory_stats()
            tokens = torch.zeros(8, length, dtype=torch.long, device="cuda")
            model(tokens, labels=tokens).loss.backward()
            adam.step()
            adam.zero_grad()
            del tokens
            peaks.append(moonpool.stats()["peak_host_live_bytes"])
    except torch.OutOfMemoryError:
        return why()
    return {"peaks": peaks, "stats": moonpool.stats(), "log": printed(), "snapshot": moonpool.snapshot()}


def test_gpt2_survives_one_long_batch_under_the_policy_that_why_names(tmp_path):
    job = {"lengths": [256, 256, 256, 512, 256, 256]}
    answer = run(train_gpt2, "default", 7000, job, MOONPOOL_OUT="none")
    policy = re.search(r"--policy (spill:\S+)`", " ".join(answer["advice"]))[1]
    result = run(train_gpt2, policy, 7000, job)
    assert [peak > 0 for peak in result["peaks"]] == [length == 512 for length in job["lengths"]]
    assert max(result["peaks"]) == pytest.approx(answer["spill_bytes"], rel=0.15)
    assert result["stats"]["host_reserved_bytes"] == result["stats"]["num_ooms"] == 0
    assert len(re.findall(r"is full in step 4, .* from \S*test_past_the_card.py:\d+", result["log"])) == 1
    for draw in _memory_viz.trace_plot, _memory_viz.segment_plot, _memory_viz.segsum:
        assert draw(result["snapshot"])
    (tmp_path / "job.pickle").write_bytes(pickle.dumps(result["snapshot"]))
    words = "replay", "job.pickle", "--capacity", "7000MiB", "--policy", policy, "--json"
    assert json.loads(command(MOONPOOL, *words, cwd=tmp_path).stdout)[0]["peak_host_bytes"] == max(result["peaks"])


@on_moonpool("spill")
def test_a_tensor_that_stays_on_the_host_is_named():
    batch = alloc(1024)
    table = torch.empty(10 * MIB, dtype=torch.uint8, device="cuda")
    del batch
    moonpool.step(), moonpool.step()
    assert re.search(r"10.0 MiB from \S*test_past_the_card.py:\d+ \S+ is still in host memory", printed())
    assert table.is_cuda


def launch_cold_kernels_on_a_full_card():
    kept = [alloc(2) for _ in range(520)]
    x = torch.empty(8, 8, device="cuda")
    (x @ x).sin().cumsum(0)
    return torch.cuda.mem_get_info()[0] // MIB, len(kept)


def test_cold_kernels_find_room_on_a_card_that_spills():
    charged = {"MOONPOOL_FAKE_KERNEL_BYTES": ""}  # the fake's default
    assert 28 <= run(launch_cold_kernels_on_a_full_card, "spill", **charged)[0] < 32
    with pytest.raises(AssertionError, match="CUBLAS_STATUS_ALLOC_FAILED"):
        run(launch_cold_kernels_on_a_full_card, "spill:headroom=0", **charged)


def spill_across_a_seam():
    """Gives the bytes on the host, and the CPU's access to the first byte and the last."""
    both, flags, access = alloc(1100), ctypes.c_ulonglong(), []
    for address in both.data_ptr(), both.data_ptr() + both.nbytes - 1:
        host_numa = (ctypes.c_int * 2)(3, 0)
        assert not driver().cuMemGetAccess(ctypes.byref(flags), host_numa, ctypes.c_void_p(address))
        access.append(flags.value)
    return moonpool.stats()["host_live_bytes"], access


@pytest.mark.parametrize("version", ["12020", "12080", "12090", "13000"])
def test_each_driver_from_12_2_on_spills_to_pages_that_the_cpu_can_use(version):
    none, read_write = 0, 3
    expected = (1100 - 1024 + 32) * MIB, [none, read_write]
    assert run(spill_across_a_seam, "spill", MOONPOOL_FAKE_DRIVER_VERSION=version) == expected


@on_moonpool("spill")
def test_a_driver_that_keeps_the_cpu_out_of_host_pages_still_spills():
    full = alloc(1024 - 32)
    driver().fake_cuda_fail(b"cuMemSetAccess", 1, 1)
    spilled = alloc(20)
    assert moonpool.stats()["host_live_bytes"] == spilled.nbytes and "and not the CPU" in printed() and full.is_cuda


@on_moonpool("spill")
def test_steps_that_spill_put_off_collecting_garbage_until_a_request_would_fail():
    gc.disable()
    collections, appeals = [], []
    gc.callbacks.append(lambda phase, _: phase == "start" and collections.append(True))
    moonpool.on_shortage(lambda *_: appeals.append(True))
    for _ in range(20):
        alloc(600), alloc(600)
        moonpool.step()
    assert (len(collections), len(appeals)) == (1, 20)
    cycle = [alloc(600)]
    cycle.append(cycle)
    del cycle
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):  # It cannot spill.
        assert alloc(600).is_cuda and len(collections) == 2


def ask_beside_garbage(mib):
    gc.disable()
    alloc(600), alloc(600)
    cycle = [alloc(900)]
    cycle.append(cycle)
    del cycle
    return alloc(mib).is_cuda


@pytest.mark.parametrize("mib", [900, 1200])
def test_garbage_is_collected_when_the_budget_is_too_small(mib):
    assert run(ask_beside_garbage, "spill:budget=300MiB", options={"mib": mib})


def spill_after_one_refusal(function, code):
    first = alloc(0.5)
    driver().fake_cuda_fail(function.encode(), code, 1)
    plain, spilled = alloc(600), alloc(600)
    with moonpool.region("engine"):
        weights = alloc(20)
    moonpool.sleep("engine")
    assert not segment_of(plain)["is_expandable"] and "plain segments" in printed()
    assert moonpool.stats()["asleep_bytes"] == weights.nbytes and first.is_cuda
    assert moonpool.stats()["host_live_bytes"] == plain.nbytes + spilled.nbytes + 2 * MIB - (1024 - 32) * MIB


@pytest.mark.parametrize(
    "function, code", [("cuMemAddressReserve", 2), ("cuMemAddressReserve", 801), ("cuMemSetAccess", 999)]
)
def test_one_refusal_by_the_driver_is_told_of_and_ends_neither_spill_nor_sleep(function, code):
    run(spill_after_one_refusal, "spill", options={"function": function, "code": code})


@on_moonpool("spill", MOONPOOL_FAKE_DRIVER_VERSION="12010")
def test_a_driver_without_host_pages_is_told_of_once_and_at_the_start():
    kept = alloc(600)
    assert "cannot use host pages" in printed()
    with pytest.raises(torch.OutOfMemoryError):
        alloc(600)
    assert printed().count("cannot use host pages") == 1 and kept.numel()


@on_moonpool("on_host")
def test_an_optimisers_state_stays_on_the_host():
    weights = torch.nn.Parameter(torch.empty(200 * MIB // 4, device="cuda"))
    adam = torch.optim.Adam([weights])
    for step in range(3):
        weights.sum().backward()
        with moonpool.tag("optimizer" if step == 0 else None):
            adam.step()
    assert moonpool.stats()["host_live_bytes"] == moonpool.stats()["host_reserved_bytes"] == 400 * MIB


@on_moonpool(MOONPOOL_FAKE_BACKED="1")
def test_a_trainer_and_an_engine_take_turns():
    with moonpool.region("engine"):
        weights = alloc(700)
        weights[-3:].copy_(torch.tensor([1, 2, 3], dtype=torch.uint8))
    moonpool.sleep("engine")
    with pytest.raises(RuntimeError, match='region "engine" is asleep'), moonpool.region("engine"):
        alloc(1)
    trainer = [alloc(900)]
    with pytest.raises(torch.OutOfMemoryError, match="still asleep"):
        moonpool.wake("engine")
    gc.disable()
    trainer.append(trainer)
    del trainer
    moonpool.wake("engine")
    assert weights[-3:].tolist() == [1, 2, 3] and moonpool.stats()["asleep_bytes"] == 0


def touch_what_sleeps():
    with moonpool.region("engine"):
        weights = alloc(10)
    moonpool.sleep("engine")
    weights.cpu()


def test_the_strict_fake_fails_a_copy_from_sleeping_memory():
    with pytest.raises(AssertionError, match="no access"):
        run(touch_what_sleeps, "default")


@keeping_workspaces
def test_nothing_that_pytorch_keeps_for_itself_sleeps():
    """The first product on each stream and thread makes workspaces, and the first graph a generator's state."""
    graph, x = torch.cuda.CUDAGraph(), torch.ones(64, 64, device="cuda", requires_grad=True)
    with moonpool.region("engine"):
        torch.addmm(x[0], x, x)
        if torch.__version__ < "2.16":
            graph.register_generator_state(torch.Generator("cuda"))
        with torch.cuda.graph(graph):
            torch.nn.functional.dropout(torch.addmm(x[0], x, x)).sum().backward()
    gradient = x.grad.data_ptr()
    moonpool.sleep("engine")
    tree = moonpool.snapshot()
    [region] = tree["moonpool"]["devices"][0]["regions"]
    asleep = [b for s in tree["segments"] if s["address"] in region["segments"] for b in s["blocks"]]
    assert [block["address"] for block in asleep if block["state"] != "inactive"] == [gradient]
    assert torch.cuda.memory_allocated() > 16 * MIB
    moonpool.wake("engine")
    graph.replay()


@pytest.mark.parametrize("entry", ["", "torch.cuda.graph(torch.cuda.CUDAGraph()),"])
def test_no_region_sleeps_where_pytorchs_own_buffers_cannot_be_told(tmp_path, entry):
    """A C library that finds no callers stands in for a PyTorch whose functions have other names."""
    blind = "int backtrace(void **frames, int room) { return 0; }"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "blind.so"], input=blind.encode(), check=True
    )
    script = f"""if 1:
        import moonpool, torch
        x = torch.ones(64, 64, device="cuda")
        with {entry} moonpool.region("engine"):
            x @ x
        moonpool.sleep("engine")"""
    variables = {"LD_PRELOAD": str(tmp_path / "blind.so"), "TORCH_CUBLAS_WORKSPACE_CACHE": "1"}
    assert "regions do not work with PyTorch" in launch(script, cwd=tmp_path, status=1, **variables).stderr


@keeping_workspaces
def test_the_check_of_the_first_region_leaves_no_memory_and_no_random_number_used():
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda"), torch.inference_mode(), moonpool.region("engine"):
        assert torch.cuda.memory_reserved() == 0 and torch.cuda.get_rng_state().equal(state)


@keeping_workspaces
def test_a_workspace_that_a_graph_holds_outlives_pytorchs_hold_on_it():
    """torch.compile's graphs clear the workspaces after a capture."""
    graph, stream, x = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.ones(64, 64, device="cuda")
    with moonpool.region("engine"), torch.cuda.graph(graph, stream=stream):
        x @ x
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    workspace = max((block for block in blocks if block["state"] != "inactive"), key=lambda block: block["size"])
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        later = torch.empty(workspace["size"], dtype=torch.uint8, device="cuda")
    assert abs(later.data_ptr() - workspace["address"]) >= workspace["size"] > MIB
    assert any(0 <= workspace["address"] - s["address"] < s["total_size"] for s in torch.cuda.memory_snapshot())


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this PyTorch keeps its workspaces")
@on_moonpool()
def test_a_workspace_that_lasts_for_one_product_is_its_graphs_own_and_sleeps():
    x = torch.ones(64, 64, device="cuda")
    outside = torch.cuda.memory_reserved()
    graph = torch.cuda.CUDAGraph()
    with moonpool.region("engine"), torch.cuda.graph(graph):
        torch.addmm(x[0], x @ x, x)
    moonpool.sleep("engine")
    assert moonpool.stats()["asleep_bytes"] >= 20 * MIB
    moonpool.wake("engine")
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == outside


@on_moonpool()
def test_gradients_sleep_with_the_region_of_their_backward_pass():
    with moonpool.region("trainer"):
        weights = torch.nn.Parameter(torch.empty(100 * MIB // 4, device="cuda"))
        (weights * 2).sum().backward()
    moonpool.sleep("trainer")
    assert moonpool.stats()["asleep_bytes"] == torch.cuda.memory_reserved() == 200 * MIB


@on_moonpool("spill", MOONPOOL_OUT="none")
def test_idle_host_pages_wait_for_another_librarys_capture():
    stream, cuda, graph = torch.cuda.Stream(), driver(), ctypes.c_void_p()
    with torch.cuda.stream(stream):
        alloc(1)
    alloc(1100)
    assert not cuda.cuStreamBeginCapture_v2(ctypes.c_void_p(stream.cuda_stream), 2)
    for _ in range(3):
        moonpool.step()
    assert not cuda.cuStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(graph))
    assert moonpool.stats()["host_reserved_bytes"]
    moonpool.step()
    assert not moonpool.stats()["host_reserved_bytes"]


@on_moonpool("on_host:budget=30MiB")
def test_what_is_placed_past_the_budget_is_told_of_once():
    with moonpool.tag("optimizer"):
        kept = [alloc(20) for _ in range(3)]
    assert printed().count("now lies on the device") == 1 and moonpool.stats()["host_live_bytes"] == kept[0].nbytes


@on_moonpool(PYTORCH_ALLOC_CONF="expandable_segments:False")
def test_a_region_is_mapped_whatever_the_settings_and_is_its_threads_alone():
    others = []
    with moonpool.region("engine"):
        own = alloc(30)
        thread = threading.Thread(target=lambda: others.append(alloc(30)))
        thread.start(), thread.join()
    assert segment_of(own)["is_expandable"] and not segment_of(others[0])["is_expandable"]


@on_moonpool()
def test_what_cannot_sleep_says_why():
    with pytest.raises(moonpool.Error, match='no region is named "engine"'):
        moonpool.sleep("engine")
    for name, error in (None, TypeError), ("", ValueError):
        with pytest.raises(error), moonpool.region(name):
            pass
    with moonpool.region("engine"):
        weights = alloc(10)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(moonpool.Error, match="during a graph capture"):
        alloc(1).zero_()
        moonpool.sleep("engine")
    weights.untyped_storage()._share_cuda_()
    with pytest.raises(moonpool.Error, match="shared with another process"):
        moonpool.sleep("engine")


def describe_without_moonpool():
    with moonpool.region("engine"):
        alloc(1)
    with pytest.raises(moonpool.Error, match="not installed"):
        moonpool.sleep("engine")


def test_without_moonpool_a_region_does_nothing_and_a_sleep_is_an_error():
    run(describe_without_moonpool, None)
