"""`moonpool doctor` with a real PyTorch. spec/lua/doctor has the rest."""

import re
import sys

import torch
from jobs import BUILD, MOONPOOL, PACKAGE, command


def doctor(folder, status=0, *, program=(MOONPOOL,), options=("--python", sys.executable), **variables):
    words = *program, "doctor", "--fake", "1GiB", *options
    result = command(*words, cwd=folder, status=status, MOONPOOL_SOCKETS="none", **variables)
    return re.sub("  +", " | ", result.stdout)


def test_a_sound_setup_passes_and_the_modules_command_checks_its_own_python(tmp_path):
    out = doctor(tmp_path, program=(sys.executable, "-m", "moonpool"), options=(), PYTHONPATH=str(PACKAGE))
    assert f"ok | Python | {sys.version.split()[0]} at {sys.executable}\n" in out
    assert f"ok | PyTorch | {torch.__version__}, for CUDA {torch.version.cuda}, at " in out
    assert re.search(rf"ok \| allocator \| .* as {re.escape(str(BUILD))}/cache/moonpool/torch-", out)
    assert "ok | trial job | PyTorch made a tensor on GPU 0, with the allocator moonpool\n" in out
    assert out.endswith("Nothing stops a job from running.\n") and not list(tmp_path.iterdir())


def test_a_missing_compiler_stops_a_job_only_until_the_allocator_is_cached(tmp_path):
    doctor(tmp_path)
    out = doctor(tmp_path, CXX="absent++")
    assert "warning | C++ compiler" in out and "ok | allocator | cached as" in out
    out = doctor(tmp_path, 1, CXX="absent++", XDG_CACHE_HOME=str(tmp_path))
    assert "problem | C++ compiler" in out and "skipped | allocator | it needs a compiler" in out


def test_an_allocator_that_does_not_compile_is_a_problem_under_moonpool_run_too(tmp_path):
    header = tmp_path / "c10/core/impl/GPUTrace.h"
    header.parent.mkdir(parents=True)
    header.write_text("#include <a_header_of_another_release.h>")
    program = MOONPOOL, "run", MOONPOOL
    out = doctor(tmp_path, 1, program=program, XDG_CACHE_HOME=str(tmp_path), CPATH=str(tmp_path))
    assert "problem | allocator" in out and "a_header_of_another_release.h" in out


def test_neighbours_are_named_with_the_variable_that_turns_each_off(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('it must not be imported')")
    hook = "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
    out = doctor(tmp_path, NCCL_GRAPH_REGISTER="1", PYTHONPATH=str(tmp_path), **{hook: "1"})
    assert "Set NCCL_GRAPH_REGISTER=0" in out and f"Set {hook}=0" in out
    assert re.search(r"ok \| neighbours \| vLLM is installed.*the memory of graph pools is plain", out)


def test_the_trial_job_finds_a_setting_that_pytorch_refuses(tmp_path):
    out = doctor(tmp_path, 1, PYTORCH_ALLOC_CONF="expandable_segments:yes")
    assert "problem | trial job" in out and "Mend PYTORCH_ALLOC_CONF" in out
