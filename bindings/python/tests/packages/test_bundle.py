"""The bundle of GPU checks, copied out of the checkout and rehearsed on the fake GPU."""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import Any

import pytest
import triton

CHECKOUT = Path(__file__).resolve().parents[4]
BUILD = Path(os.environ["MOONPOOL_BUILD"])
NO_VALUES = "the fake GPU computes no values"
ON_DATA = {
    *("stitching", "reuse_when_idle", "reuse_under_pressure", "record_stream", "replay", "churn"),
    *("out_of_memory", "empty_cache", "gpt: moonpool", "ranks: moonpool", "serving: moonpool", "C: default"),
    *("seam", "full_card", "spill", "sleep", "neighbours"),
}
WORKLOADS = "varied_length experts graph_net generation serving sharded offloading checkpointed resnet fixed_length"


@pytest.fixture(scope="module")
def made() -> Path:
    build = os.environ.get("MOONPOOL_BUILD_NAME", BUILD)
    subprocess.run(["make", "-s", f"BUILD={build}", "gpu-bundle"], cwd=CHECKOUT, check=True)
    return BUILD / "gpu-bundle"


@pytest.fixture
def bundle(made: Path, tmp_path: Path) -> Path:
    """The copy loses each file's mode, as some transfers do."""
    return Path(shutil.copytree(made, tmp_path / "a bundle", copy_function=shutil.copyfile))


def rehearse(bundle: Path, *options: str, status: int, **variables: str) -> tuple[str, dict[str, Any]]:
    """With variables, the bundle is not told that its GPU is fake."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(bundle.parent), "XDG_CACHE_HOME": str(BUILD / "cache")}
    environment |= variables
    words = [sys.executable, str(bundle / "run.py"), "--quick", "--out", "out", *options]
    words += [] if variables else ["--fake", "8GiB"]
    result = subprocess.run(words, cwd=bundle.parent, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    assert (bundle.parent / "out/results.txt").read_text() == result.stdout
    return result.stdout, json.loads((bundle.parent / "out/results.json").read_text())


def jobs_with(results: dict[str, Any], status: str) -> list[str]:
    return [row["job"] for row in results["rows"] if row["status"] == status]


def test_it_is_small_and_has_no_links(made: Path) -> None:
    assert sum(path.stat().st_size for path in made.rglob("*")) < 50 * 10**6
    assert not any(path.is_symlink() for path in made.rglob("*"))


def test_the_probes_kernels_compile(made: Path, tmp_path: Path) -> None:
    """The fake loads no code, so nothing else reads them."""
    (tmp_path / "kernels.ptx").write_bytes(subprocess.check_output([made / "driver_probe", "kernels"]))
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    result = subprocess.run([ptxas, "-v", "-arch=sm_90", "kernels.ptx"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("Compiling entry function")) == (0, 3), result.stderr


@pytest.mark.slow
def test_on_the_fake_every_job_runs_and_checks_of_values_are_skipped(bundle: Path) -> None:
    output, results = rehearse(bundle, status=0)
    passed, failed, skipped = (jobs_with(results, status) for status in ("passed", "failed", "skipped"))
    assert not failed, output
    assert output.splitlines()[-1] == f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped"
    assert set(passed) >= ON_DATA | {"answers", "costs", "varied_length: tight card"}
    assert [passed.count(job) for job in ("sharing: plain", "sharing: mapped")] == [9, 9]

    of_values = [row for row in results["rows"] if row["detail"] == NO_VALUES]
    assert {row["job"] for row in of_values} >= ON_DATA | {"gpt", "ranks"}
    assert all(row["status"] == "skipped" for row in of_values)
    claims = [row["claim"] for row in results["rows"] if row["status"] == "passed"]
    assert not [claim for claim in claims if "data" in claim or "losses" in claim or "their bytes" in claim]

    assert "not a GPU's" in output and "| pages of 2 MiB, stitched in reverse " in output
    assert "| A plain pinned copy " in output and "| First long step " in output
    assert len(results["figures"]["answers"]["all"]) > 100 and not results["figures"]["answers"]["differences"]
    for job in "gpt", *WORKLOADS.split():
        ours, native = (results["figures"][f"{job}: {allocator}"] for allocator in ("moonpool", "native"))
        assert 0 < ours["live_mib"] <= ours["reserved_mib"] and f"\n| {job} " in output
        assert ours["live_mib"] == pytest.approx(native["live_mib"], rel=0.05)  # Both ran the same job.


def append(path: Path, code: str) -> None:
    path.write_text(path.read_text() + textwrap.dedent(code))


def test_a_wrong_value_a_crash_or_a_hang_fails_and_hides_no_later_check(bundle: Path) -> None:
    """The fake's values, if believed, are wrong. The time runs out after the costs."""
    checks = """
        import os, signal, kit
        def record_stream():
            kit.FAKE = False
            values("spoilt", wrong_words(write(block(1), 1), 1))
            os.abort()
        def reuse_when_idle():
            signal.pause()
    """
    limits = """
        job, costs = Plan.job, driver_checks.costs
        Plan.job = lambda plan, name, *rest, **more: job(plan, name, *rest[:2], 2 if "idle" in name else 40, **more)
        driver_checks.costs = lambda launcher, results: (costs(launcher, results), setattr(launcher, "deadline", 0))
    """
    append(bundle / "stream_checks.py", checks)
    append(bundle / "plan.py", limits)
    names = "when_idle", "record_stream", "churn", "costs", "resnet", "tight"
    _, results = rehearse(bundle, *(f"--only={name}" for name in names), status=1)
    failures = [(row["job"], row["detail"].split(":")[0]) for row in results["rows"] if row["status"] == "failed"]
    assert failures == [
        ("reuse_when_idle", "no end in 2 s"),
        ("record_stream", "131,072 wrong"),
        ("record_stream", "exit status -6"),
        ("resnet", "the bundle's time was spent"),
    ]
    assert {"churn", "costs"} <= set(jobs_with(results, "passed"))
    assert jobs_with(results, "skipped")[-1] == "varied_length: tight card"


def test_it_keeps_to_its_time_when_pytorch_never_loads(bundle: Path) -> None:
    (bundle / "job.py").write_text("import signal\nsignal.pause()\n")
    began = time.monotonic()
    output, _ = rehearse(bundle, "--seconds", "8", status=1)
    assert time.monotonic() - began < 8
    assert 'job.py", line 2' in output and output.endswith("\n0 passed, 1 failed, 0 skipped\n")


def test_each_answer_in_which_the_driver_and_the_fake_differ_is_listed(bundle: Path) -> None:
    """The driver here is a fake that keeps no bytes. CUDA starts as PyTorch loads, so no job can be forked."""
    job = bundle / "job.py"
    job.write_text('import ctypes; ctypes.CDLL("libcuda.so.1").cuInit(0)\n' + job.read_text())
    fake = BUILD / "lib/moonpool/fake_cuda"
    variables = {"LD_PRELOAD": str(fake / "libcuda.so.1"), "LD_LIBRARY_PATH": str(fake)}
    output, results = rehearse(bundle, "--only", "answers", status=1, **variables)
    question = "aliases: a write shows at the other address"
    assert results["figures"]["answers"]["differences"][question] == ["no", "yes"]
    assert "| Where the fake differs " in output and f"\n| {question} " in output
    failed = [row["claim"] for row in results["rows"] if row["status"] == "failed"]
    assert {f"moonpool needs 'yes' for '{question}'", "the driver is a real one"} <= set(failed)
    assert "install" in jobs_with(results, "passed")


@pytest.mark.parametrize(
    "ours, statuses",
    [
        ([2.0, 1.0], ["passed", "passed"]),
        ([2.0, 1.01], ["failed", "passed"]),
        ([2.0, 1.03], ["failed", "failed"]),
        ([2.0, float("nan")], ["failed", "failed"]),
        ([], ["skipped", "skipped"]),
    ],
)
def test_losses_are_compared_by_bits_and_within_two_percent(
    ours: list[float], statuses: list[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.syspath_prepend(CHECKOUT / "spec/gpu")
    module = importlib.import_module("plan")
    results, native = module.Results(tmp_path, fake=False), [2.0, 1.0]
    results.figures = {"job: native": {"numbers": native}, "job: moonpool": {"numbers": ours}}
    plan = module.Plan(argparse.Namespace(fake=None), None, results)
    plan.compare_bits("job", "equal", list(map(float.hex, native)), list(map(float.hex, ours)))
    plan.compare_numbers("job", "moonpool")
    assert [row["status"] for row in results.rows] == statuses
