"""What a user installs: the wheel, the package from a git address, and the library that a CUDA program links."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from moonpool._runtime import abi

CHECKOUT = Path(__file__).resolve().parents[4]
BUILD = Path(os.environ["MOONPOOL_BUILD"])
VERSION = (CHECKOUT / "core/include/moonpool.h").read_text().split('MOONPOOL_VERSION "')[1].split('"')[0]
# Each library that is grafted: its notice, and the author whom that must name.
GRAFTED = {
    "libluajit-5.1.so.2": ("libluajit.txt", b"Mike Pall"),
    "liblua5.1-cjson.so.0": ("liblua5.1-cjson.txt", b"Mark Pulford"),
}

# PyTorch 2.16 can abort, under its own allocator too, if Python exits just as a backward pass ends. Hence the sleep.
JOB = """
import time, torch
model = torch.nn.Linear(1024, 1024, device="cuda")
model(torch.empty(8, 1024, device="cuda")).sum().backward()
time.sleep(0.2)
import moonpool
print(torch.cuda.get_allocator_backend(), moonpool.stats()["driver_calls"] > 0, moonpool.__file__)
"""


def run(*words: object, cwd: Path, **variables: str) -> str:
    """Nothing that the Makefile exports may lead a command back to the checkout."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("MOONPOOL_", "LUA_", "PYTHON"))}
    environment = {**kept, "XDG_CACHE_HOME": str(BUILD / "cache"), "MOONPOOL_FAKE_STRICT": "1", **variables}
    result = subprocess.run(
        list(map(str, words)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def make(*words: str) -> None:
    run("make", "-s", f"BUILD={os.environ.get('MOONPOOL_BUILD_NAME', BUILD)}", *words, cwd=CHECKOUT)


class Installed:
    """A new virtual environment that has moonpool and nothing else."""

    def __init__(self, folder: Path, requirement: object, **variables: str) -> None:
        self.folder, self.python, self.command = folder, folder / "env/bin/python", folder / "env/bin/moonpool"
        self.run(sys.executable, "-m", "venv", "env")
        self.run(self.python, "-m", "pip", "install", "-q", "--no-cache-dir", requirement, **variables)
        self.package = next(folder.glob("env/lib/*/site-packages/moonpool"))
        self.on_moonpool = f"moonpool True {self.package}/__init__.py\n"

    def run(self, *words: object, **variables: str) -> str:
        return run(*words, cwd=self.folder, **variables)


@pytest.fixture(scope="module")
def wheel() -> Path:
    make("wheel")
    (built,) = (BUILD / "dist").iterdir()
    return built


@pytest.fixture(scope="module")
def from_wheel(wheel: Path, tmp_path_factory: pytest.TempPathFactory) -> Installed:
    return Installed(tmp_path_factory.mktemp("wheel"), wheel, PIP_NO_INDEX="1")


@pytest.fixture(scope="module")
def from_git(tmp_path_factory: pytest.TempPathFactory) -> Installed:
    """pip sees only commits, so the working tree becomes one. The toolkit is hidden, as most users have none."""
    folder = tmp_path_factory.mktemp("git")
    copy = folder / "repository"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", "build", BUILD.name, "__pycache__"))
    author = "-c", "user.name=Test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for words in ["init", "-q"], ["add", "."], [*author, "commit", "-q", "-m", "The working tree"]:
        run("git", *words, cwd=copy)
    installed = Installed(folder, f"git+file://{copy}#subdirectory=bindings/python", CUDA_HOME="/nonexistent")
    shutil.rmtree(copy)
    return installed


@pytest.fixture(params=["from_wheel", pytest.param("from_git", marks=pytest.mark.slow)])
def installed(request: pytest.FixtureRequest) -> Installed:
    chosen: Installed = request.getfixturevalue(request.param)
    return chosen


def run_job(installed: Installed, launcher: object, script: str) -> str:
    """The job borrows these tests' own torch, through PYTHONPATH."""
    (installed.folder / "job.py").write_text(JOB)
    words = launcher, "run", "--fake", "1GiB", "--", "sh", "-c", f"{script} {installed.python} job.py"
    return installed.run(*words, TORCH=sysconfig.get_path("purelib"))


def soname_of(file_name: str) -> str:
    """Takes out the hash that auditwheel adds, and all but the major version."""
    return re.sub(r"-[0-9a-f]{8}(?=\.)|(?<=\.so\.\d)\..*", "", file_name)


def test_the_wheel_suits_any_python_and_has_the_licences_of_what_it_carries(wheel: Path) -> None:
    assert re.fullmatch(rf"moonpool-{VERSION}-py3-none-manylinux_2_\d+_{os.uname().machine}\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        grafted = [name for name in archive.namelist() if re.fullmatch(r"moonpool\.libs/.+", name)]
        assert sorted(soname_of(Path(name).name) for name in grafted) == sorted(GRAFTED)
        for notice, author in GRAFTED.values():
            text = archive.read(f"moonpool/_native/licenses/{notice}")
            assert author in text and b"Permission is hereby granted" in text
        metadata = archive.read(f"moonpool-{VERSION}.dist-info/METADATA")
    assert b"Requires-Python: >=3.10" in metadata
    extras = {line.partition(b"; extra == ")[2] for line in metadata.splitlines() if line.startswith(b"Requires-Dist")}
    assert extras == {b"'composer'", b"'lightning'", b"'notebook'", b"'transformers'"}  # and none is required


def test_the_fake_gpu_keeps_its_names(installed: Installed) -> None:
    folder = installed.package / "_native/lib/moonpool/fake_cuda"
    names = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "values.h"]
    assert sorted(path.name for path in folder.iterdir()) == names
    for path in folder.glob("lib*"):
        assert f"soname: [{path.name}]" in installed.run("readelf", "-d", path)
    for alias in "libcuda.so", "libnvidia-ml.so.1":
        assert f"libcuda.so.1 => {folder}/libcuda.so.1 " in installed.run("ldd", folder / alias)


def test_pip_prints_the_command_for_a_missing_package_and_installs_none(tmp_path: Path) -> None:
    logging = f'echo "$0 $*" >>{tmp_path}/calls'
    for name, script in {"sudo": logging, "apt-get": logging, "id": "echo 1000", "pkg-config": "exit 1"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with pytest.raises(AssertionError, match="sudo apt-get update && sudo apt-get install -y libluajit-5.1-dev"):
        Installed(tmp_path, CHECKOUT / "bindings/python", PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert not (tmp_path / "calls").exists()


def test_the_command_replays_a_job_without_torch(installed: Installed) -> None:
    assert installed.run(installed.command, "--version").split()[-1] == VERSION
    shutil.copy(CHECKOUT / "docs/demo/gpt2.pickle.gz", installed.folder)
    (result,) = json.loads(installed.run(installed.command, "replay", "gpt2.pickle.gz", "--json"))
    assert result["completed"] and 1 <= result["peak_reserved_bytes"] / result["peak_live_bytes"] < 1.05


def test_why_names_the_cause_of_an_oom(installed: Installed) -> None:
    shutil.copy(CHECKOUT / "docs/demo/gpt2_oom.pickle.gz", installed.folder)
    assert "The cause is private pools" in installed.run(installed.command, "why", "gpt2_oom.pickle.gz")


def test_fit_judges_a_job(installed: Installed) -> None:
    (installed.folder / "big.py").write_text("import torch\ntorch.empty(300 << 20, dtype=torch.uint8, device='cuda')")
    words = installed.command, "fit", "--json", "--card", "8GiB", "--", installed.python, "big.py"
    result = json.loads(installed.run(*words, PYTHONPATH=sysconfig.get_path("purelib")))
    assert result["fits"] and 300 <= (result["needed_bytes"] - result["overhead_bytes"]) >> 20 < 330


SHARING_JOB = """
import multiprocessing, torch
def peak():
    torch.empty(600 << 20, dtype=torch.uint8, device="cuda")
def neighbour(pipe):
    pipe.send(peak())
    pipe.recv()
    pipe.send(torch.cuda.memory_reserved() >> 20)
ours, theirs = multiprocessing.Pipe()
multiprocessing.get_context("fork").Process(target=neighbour, args=(theirs,), daemon=True).start()
ours.recv()
ours.send(peak())
print(ours.recv())
"""


def test_two_jobs_share_a_card_that_cannot_hold_both_peaks(installed: Installed) -> None:
    words = installed.command, "run", "--fake", "1GiB", "--policy", "share", "--", installed.python, "-c", SHARING_JOB
    kept_mib = installed.run(*words, PYTHONPATH=sysconfig.get_path("purelib"), MOONPOOL_SOCKETS="sockets")
    assert int(kept_mib) <= 1024 - 600


TRAINER_JOB = """
import torch, transformers
from moonpool.transformers import MoonpoolCallback
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=64, n_head=1))
rows = [{"input_ids": [0] * 8, "labels": [0] * 8}] * 16
arguments = transformers.TrainingArguments("out", max_steps=2, save_strategy="no", disable_tqdm=True)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[MoonpoolCallback()])
trainer.train()
print(torch.cuda.get_allocator_backend(), trainer.state.log_history[-1]["memory/current_allocated_mem"])
"""


def test_a_trainer_job_logs_moonpools_metrics(installed: Installed) -> None:
    words = installed.command, "run", "--fake", "2GiB", "--", installed.python, "-c", TRAINER_JOB
    backend, held_gb = installed.run(*words, PYTHONPATH=sysconfig.get_path("purelib")).split()[-2:]
    assert backend == "moonpool" and float(held_gb) > 3 * 50257 * 64 * 4 / 1e9  # the embeddings, and Adam's two


def test_the_manuals_spec_passes_under_the_systems_busted_and_a_wrong_one_fails(installed: Installed) -> None:
    manual = (CHECKOUT / "docs/policies.md").read_text().partition("## Testing a policy")[2]
    (installed.folder / "job_spec.lua").write_text(manual.split("```lua")[1].split("```")[0])
    shutil.copy(CHECKOUT / "docs/demo/keep_big_blocks.lua", installed.folder / "job.lua")
    assert "3 successes / 0 failures / 0 errors" in installed.run(installed.command, "spec", "job_spec.lua")
    (installed.folder / "wrong_spec.lua").write_text('it("is wrong", function() assert.equal(1, 2) end)')
    with pytest.raises(AssertionError, match="3 successes / 1 failure / 0 errors"):
        installed.run(installed.command, "spec", "job_spec.lua", "wrong_spec.lua")


def test_doctor_finds_its_probes(from_wheel: Installed) -> None:
    variables = {"PYTHONPATH": sysconfig.get_path("purelib"), "MOONPOOL_SOCKETS": "none"}
    output = from_wheel.run(from_wheel.command, "doctor", "--fake", "1GiB", **variables)
    assert f" at {from_wheel.python}\n" in output and "with the allocator moonpool" in output


def test_the_module_imports_without_torch_and_only_when_asked(installed: Installed) -> None:
    script = "import sys; print('moonpool' in sys.modules); import moonpool; moonpool.step(); print(moonpool.__file__)"
    assert installed.run(installed.python, "-c", script) == f"False\n{installed.package}/__init__.py\n"


@pytest.mark.parametrize("file", ["bin/moonpool", f"lib/{abi.SONAME}"])
def test_the_libraries_are_the_wheels_own_whatever_the_search_path(installed: Installed, file: str) -> None:
    """The search path is set to the folders of the system's LuaJIT and cjson."""

    def linked(path: Path, **variables: str) -> dict[str, Path]:
        found = re.findall(r"(\S+) => (/.*) \(0x", installed.run("ldd", path, **variables))
        return {soname_of(name): Path(where).resolve().parent for name, where in found if soname_of(name) in GRAFTED}

    system = ":".join(map(str, linked(BUILD / "bin/moonpool").values()))
    expected = dict.fromkeys(GRAFTED, installed.package.with_name("moonpool.libs"))
    assert linked(installed.package / "_native" / file, LD_LIBRARY_PATH=system) == expected


def test_a_pytorch_job_runs_on_the_fake_gpu(installed: Installed) -> None:
    assert run_job(installed, installed.command, "PYTHONPATH=$PYTHONPATH:$TORCH") == installed.on_moonpool


def test_a_job_that_overwrites_pythonpath_stays_on_moonpool(from_wheel: Installed) -> None:
    assert run_job(from_wheel, from_wheel.command, "PYTHONPATH=$TORCH") == from_wheel.on_moonpool


def test_a_job_gets_its_launchers_copy_and_not_the_installed_one(from_wheel: Installed) -> None:
    output = run_job(from_wheel, BUILD / "bin/moonpool", "PYTHONPATH=$PYTHONPATH:$TORCH")
    assert output == f"moonpool True {BUILD}/lib/moonpool/python/moonpool/__init__.py\n"


@pytest.mark.skipif(not shutil.which("nvcc"), reason="it needs nvcc")
def test_the_cuda_example_builds_against_an_installed_copy_as_its_comment_says(tmp_path: Path) -> None:
    make("install", f"PREFIX={tmp_path}/prefix")
    source = Path(shutil.copy(CHECKOUT / "bindings/c/example.cu", tmp_path)).read_text()
    (command,) = re.findall(r"^//   (nvcc .*)", source, re.MULTILINE)
    # The fake can stand in only for the shared runtime.
    run("sh", "-c", f"{command} -cudart shared", cwd=tmp_path, PKG_CONFIG_PATH=f"{tmp_path}/prefix/lib/pkgconfig")
    runtime = Path(str(shutil.which("nvcc"))).resolve().parents[1] / "lib64"
    words = "prefix/bin/moonpool", "run", "--fake", "1GiB", "--", "./example"
    assert run(*words, cwd=tmp_path, LD_LIBRARY_PATH=str(runtime)).startswith("100 allocations in 40 MiB;")
