"""Whole jobs: GPT-2 from transformers, and Composer with its own callbacks and ours."""

import ctypes
import functools
import importlib.util
import json
import pickle
from pathlib import Path

import pytest
import torch
from jobs import MIB, MOONPOOL, alloc, as_native, command, on_moonpool, run

import moonpool

SLOW_IMPORTS = "transformers.models.gpt2.modeling_gpt2", "composer"

needs_composer = pytest.mark.skipif(not importlib.util.find_spec("composer"), reason="Composer is not installed")


def train_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config())
    adam = torch.optim.AdamW(model.parameters())
    for length in 512, 300, 1024, 700:
        tokens = torch.zeros(4, length, dtype=torch.long, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        adam.step()
        adam.zero_grad()


def record_gpt2():
    torch.cuda.memory._record_memory_history(context=None)
    train_gpt2()
    return torch.cuda.memory._snapshot()


def measure_gpt2():
    train_gpt2()
    peak, unused = ctypes.c_uint64(), ctypes.byref(ctypes.c_uint64())
    ctypes.CDLL("libcuda.so.1").fake_cuda_reading(0, unused, ctypes.byref(peak), unused)
    assert peak.value == torch.cuda.max_memory_reserved() and moonpool.snapshot()["moonpool"]["run"]["step"] == 4
    return peak.value, torch.cuda.memory_stats()["requested_bytes.all.peak"]


def test_gpt2_reserves_what_a_replay_of_pytorchs_own_recording_predicts(tmp_path):
    (tmp_path / "native.pickle").write_bytes(pickle.dumps(run(record_gpt2, None, card_mib=16384)))
    replay = command(MOONPOOL, "replay", "native.pickle", "--capacity", "16GiB", "--json", cwd=tmp_path)
    [predicted] = json.loads(replay.stdout)
    reserved, live = run(measure_gpt2, "default", card_mib=16384)
    assert (reserved, live) == (predicted["peak_reserved_bytes"], predicted["peak_live_bytes"])
    assert live > 124e6 * 16  # weights, gradients and Adam's two moments


def fit(callbacks, oom_at=None):
    from composer import Trainer
    from composer.loggers import InMemoryLogger
    from composer.models import ComposerModel

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.layer, self.batches = torch.nn.Linear(512, 512), 0

        def forward(self, batch):
            self.batches += 1
            if self.batches == oom_at:
                alloc(2000)
            return self.layer(batch)

        def loss(self, outputs, batch):
            return outputs.sum()

    model, logger = Model(), InMemoryLogger()
    Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(torch.ones(40, 512), batch_size=4),
        optimizers=torch.optim.SGD(model.parameters()),
        max_duration="6ba",  # It finds the end of an epoch with a kernel, and on the fake GPU none runs.
        device="gpu",
        run_name="tuesday",
        callbacks=callbacks,
        loggers=logger,
        progress_bar=False,
    ).fit()
    return {key: [value for _, value in rows] for key, rows in logger.data.items()}


@needs_composer
@as_native("pytorch")
def test_composers_memory_monitor_and_memory_snapshot():
    from composer.callbacks import MemoryMonitor, MemorySnapshot

    logged = fit([MemoryMonitor(), MemorySnapshot(remote_file_name=None)])
    assert len(logged["memory/current_allocated_mem"]) == 6 and logged["memory/peak_reserved_mem"][0] > 0
    files = sorted(Path("tuesday/torch_traces").iterdir())
    assert [path.suffix for path in files] == [".html", ".pickle"]
    trace = pickle.loads(files[1].read_bytes())["device_traces"][0]
    assert any(frame["name"] == "forward" for entry in trace for frame in entry["frames"])
    return {key: rows for key, rows in logged.items() if key.startswith("memory/")}, [path.name for path in files]


@needs_composer
@as_native(MOONPOOL_OUT="ours")
def test_composers_oom_observer_writes_its_five_files():
    from composer.callbacks import OOMObserver
    from torch.cuda import _memory_viz

    for name in "segments", "memory":  # By default they download a script.
        setattr(_memory_viz, name, functools.partial(getattr(_memory_viz, name), format_flamegraph=str))
    with pytest.raises(torch.OutOfMemoryError):
        fit([OOMObserver(remote_file_name=None)], oom_at=3)
    files = {path.name: path.stat().st_size for path in Path("tuesday/torch_traces").iterdir()}
    assert len(files) == 5 and all(files.values())
    return sorted(files)


@needs_composer
@on_moonpool()
def test_composers_oom_observer_does_not_overwrite_our_dump():
    from composer.callbacks import OOMObserver
    from torch.cuda import _memory_viz

    from moonpool.composer import MoonpoolCallback

    _memory_viz.segments = _memory_viz.memory = lambda _: "Composer's"  # They download a script.
    with pytest.raises(torch.OutOfMemoryError) as error:
        fit([OOMObserver(remote_file_name=None), MoonpoolCallback()], oom_at=3)
    ours, theirs = Path(str(error.value).split()[-1]), Path("tuesday/torch_traces/rank0_oom_snapshot.pickle")
    assert ours == theirs.resolve().with_name("rank0_oom_moonpool_snapshot.pickle")
    assert "moonpool" in pickle.loads(ours.read_bytes()) and "moonpool" not in pickle.loads(theirs.read_bytes())


@needs_composer
@on_moonpool()
def test_our_callback_leaves_composers_own_monitor_its_names():
    from composer.callbacks import MemoryMonitor

    from moonpool.composer import MoonpoolCallback

    logged = fit([MoonpoolCallback(), MemoryMonitor()])
    assert len(logged["memory/current_allocated_mem"]) == len(logged["memory/alloc_requests"]) == 6


@needs_composer
@on_moonpool(
    """return { use = { mp.use("memory_monitor") }, on_step = function(run)
      mp.metrics { where = mp.name "{run_name} {step} {epoch} {batch} {batch_in_epoch} {sample}" } end }"""
)
def test_our_callback_passes_on_the_run_and_logs_the_policys_metrics():
    from moonpool.composer import MoonpoolCallback

    logged = fit([MoonpoolCallback()])
    assert logged["where"] == [f"tuesday {n + 1} 0 {n + 1} {n + 1} {4 * n + 4}" for n in range(6)]
    assert logged["memory/current_allocated_mem"][-1] > MIB / 1e9
