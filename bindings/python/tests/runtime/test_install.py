"""Getting moonpool into a job, and the messages when that cannot be done."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from jobs import BUILD, MOONPOOL, PACKAGE, PRELOADED, alloc, command, environment, launch, run

import moonpool

BACKEND = "import torch; torch.empty(1, device='cuda'); print(torch.cuda.get_allocator_backend())"


def test_the_prefix_is_all_and_a_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("OWNER = 'user'")
    (tmp_path / "job.lua").write_text("return {}")
    script = f"""
import importlib.util, os, sitecustomize, sys
os.chdir("/")
print(sitecustomize.OWNER, "torch" in sys.modules, bool(importlib.util.find_spec("torch")))
{BACKEND}
import moonpool
print(moonpool.snapshot()["moonpool"]["run"]["run_name"])
sys.exit(7)"""
    options = "--policy", "job.lua", "--run-name", "tuesday"
    result = launch(script, *options, cwd=tmp_path, status=7, PYTHONPATH=str(tmp_path / "site"))
    assert result.stdout == "user False True\nmoonpool\ntuesday\n"
    assert "weights is made up" in result.stderr and f"under the policy {tmp_path}/job.lua" in result.stderr


LOADED = """
def loaded():
    print(*sorted(name[9:] for name in sys.modules if name.startswith(("moonpool._fake", "moonpool._integrations"))))
"""
PLAIN = """
model = torch.nn.Linear(8, 8, device="cuda")
model(torch.ones(8, device="cuda")).sum().backward()
torch.optim.SGD(model.parameters()).step()
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    model.weight.clone()
assert moonpool.stats()["driver_calls"] and moonpool.why()
loaded()
import nixl
loaded()
"""


@pytest.mark.parametrize(
    ("prefix", "start"), [([MOONPOOL, "run", "--"], ""), ([], "moonpool.install()")], ids=["run", "install"]
)
def test_a_plain_job_imports_nothing_of_the_fake_and_an_integration_only_with_its_package(tmp_path, prefix, start):
    """The fake is preloaded by hand, so to moonpool it is a real GPU."""
    (tmp_path / "nixl.py").touch()
    words = *prefix, sys.executable, "-c", f"import sys, torch, moonpool\n{start}{LOADED}{PLAIN}"
    result = command(*words, cwd=tmp_path, PYTHONPATH=str(PACKAGE), **PRELOADED)
    assert result.stdout == "\n_integrations _integrations.neighbours\n"


def test_a_python_that_imports_no_torch_loads_only_the_hook_and_what_the_launcher_names(tmp_path):
    script = "import sys\nprint(*sorted(name for name in sys.modules if name.startswith(('moonpool', 'ctypes'))))"
    assert launch(script, cwd=tmp_path).stdout == "moonpool._fake.start moonpool._runtime.imports\n"


def misname_the_startup():
    with pytest.raises(ImportError, match="MOONPOOL_STARTUP names moonpool.fake, which is no module of moonpool"):
        moonpool.install()


def test_a_startup_module_that_does_not_exist_is_named():
    run(misname_the_startup, None, MOONPOOL_STARTUP="moonpool.fake")


def test_host_bytes_with_a_unit_stop_the_job_as_cuda_starts(tmp_path):
    result = launch(BACKEND, cwd=tmp_path, status=1, MOONPOOL_HOST_BYTES="16GiB")
    assert "moonpool cannot start: MOONPOOL_HOST_BYTES=16GiB is no whole number of bytes" in result.stderr


def test_a_sockets_folder_with_no_parent_gets_a_cure(tmp_path):
    result = launch(BACKEND, cwd=tmp_path, MOONPOOL_SOCKETS="/dev/null/sockets")
    assert "Not a directory. Set MOONPOOL_SOCKETS to a folder that you can make" in result.stderr


def describe_a_job():
    moonpool.on_metrics(print)
    moonpool.on_shortage(print)
    with moonpool.phase("load"), moonpool.tag("weights"):
        alloc(1)
        moonpool.step()
    with pytest.raises(moonpool.Error, match="not installed"):
        moonpool.stats()
    with pytest.raises(moonpool.Error, match="before CUDA starts"):
        moonpool.install()
    return torch.cuda.get_allocator_backend()


def test_without_the_prefix_the_same_script_runs_natively_and_a_late_install_is_refused():
    assert run(describe_a_job, None) == "native"


@pytest.mark.slow
def test_eight_ranks_that_start_at_once_compile_once(tmp_path):
    compiler = tmp_path / "cxx"
    compiler.write_text(f'#!/bin/sh\necho run >>{tmp_path}/runs\nexec c++ "$@" -O0 -Wall -Wextra -Werror '
                        "-Wno-unused-parameter -Wno-missing-field-initializers\n")  # fmt: skip
    compiler.chmod(0o755)
    words = [MOONPOOL, "run", "--fake", "1GiB", "--write", "--", sys.executable, "-c", BACKEND]
    variables = environment(XDG_CACHE_HOME=str(tmp_path / "my cache"), CXX=str(compiler))
    ranks = [subprocess.Popen(words, env=variables, stdout=subprocess.PIPE, text=True) for _ in range(8)]
    assert [rank.communicate(timeout=400)[0] for rank in ranks] == ["moonpool\n"] * 8
    assert (tmp_path / "runs").read_text() == "run\n" * 3  # the C file, its trial, and the C++ file
    assert sorted(path.suffix for path in (tmp_path / "my cache/moonpool").iterdir()) == [".lock", ".so"]


def test_a_missing_compiler_stops_even_a_job_that_catches_errors(tmp_path):
    script = "try:\n    import torch\nexcept Exception:\n    pass\nprint('went on')"
    result = launch(script, cwd=tmp_path, status=2, XDG_CACHE_HOME=str(tmp_path), PATH=str(tmp_path), CXX="")
    assert result.stdout == "" and "needs a C++ compiler" in result.stderr and "Traceback" not in result.stderr


def test_a_pytorch_that_does_not_fit_is_named_with_the_compilers_first_error(tmp_path):
    header = tmp_path / "c10/core/impl/GPUTrace.h"
    header.parent.mkdir(parents=True)
    header.write_text("#include <a_header_of_another_release.h>")
    result = launch(BACKEND, cwd=tmp_path, status=2, XDG_CACHE_HOME=str(tmp_path), CPATH=str(tmp_path))
    [log] = tmp_path.glob("moonpool/*.log")
    for words in f"does not compile for PyTorch {torch.__version__}", "a_header_of_another_release.h", str(log):
        assert words in result.stderr
    assert not list(tmp_path.glob("moonpool/*.so"))


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_folder(tmp_path):
    (tmp_path / "file").touch()
    spare = tmp_path / f"moonpool-cache-{os.getuid()}"
    shutil.copytree(BUILD / "cache/moonpool", spare)
    variables = {"XDG_CACHE_HOME": str(tmp_path / "file"), "TMPDIR": str(tmp_path), "PYTHONPATH": str(PACKAGE)}
    words = sys.executable, "-c", "import moonpool; moonpool.install()"
    command(*words, cwd=tmp_path, **variables)
    spare.chmod(0o777)
    assert "is not yours alone" in command(*words, cwd=tmp_path, status=1, **variables).stderr
