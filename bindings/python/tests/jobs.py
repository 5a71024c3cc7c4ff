"""Runs a test's function as a job of its own on the fake GPU, under moonpool or PyTorch's own allocator.

Importing torch takes seconds, so a server imports it once, as it does a test module's SLOW_IMPORTS, and forks for
each job, before CUDA starts.
"""

import atexit
import contextlib
import ctypes
import difflib
import faulthandler
import functools
import gc
import importlib
import json
import os
import pickle
import pprint
import subprocess
import sys
import tempfile
from pathlib import Path

MIB = 1 << 20
BUILD = Path(os.environ["MOONPOOL_BUILD"])
MOONPOOL = str(BUILD / "bin/moonpool")
PACKAGE = BUILD / "lib/moonpool/python"
FAKE = BUILD / "lib/moonpool/fake_cuda"
TESTS = Path(__file__).parent
CHECKOUT = TESTS.parents[2]
PRELOADED = {"LD_PRELOAD": str(FAKE / "libcuda.so.1"), "LD_LIBRARY_PATH": str(FAKE)}  # the fake, without `run --fake`
FOREVER = str(10**9)
TORCHRUN = "-m torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1".split()


def environment(**more):
    """The settings of whoever runs the tests do not reach a job, and no job reaches a model hub."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("MOONPOOL_", "PYTORCH_"))}
    own = {
        "MOONPOOL_BUILD": str(BUILD),
        "MOONPOOL_FAKE_STRICT": "1",
        "MOONPOOL_HOST_BYTES": str(1 << 40),
        "XDG_CACHE_HOME": str(BUILD / "cache"),
    }
    inductor = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(BUILD / "cache/inductor")}
    return {**kept, **own, "HF_HUB_OFFLINE": "1", **inductor, **more}


def command(*words, cwd, status=0, **variables):
    result = subprocess.run(
        list(map(str, words)), cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=400
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def launch(script, *options, cwd, through=(), **rest):
    """Runs a script behind `moonpool run --fake`."""
    (cwd / "train.py").write_text(script)
    words = MOONPOOL, "run", "--fake", "4GiB", *options, "--", sys.executable, *through, "train.py"
    return command(*words, cwd=cwd, **rest)


@functools.cache
def server():
    folders = sorted({str(test.parent) for test in TESTS.rglob("test_*.py")})
    variables = environment(**PRELOADED, PYTHONPATH=":".join([str(PACKAGE), *folders]))
    process = subprocess.Popen(
        [sys.executable, __file__], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(process.communicate)
    return process


def run(function, policy, card_mib=1024, options=None, has_values=True, **variables):
    """With a policy of None, the allocator is PyTorch's. One that has a space in it is the text of a file."""
    with tempfile.TemporaryDirectory() as folder:
        if policy and " " in policy:
            Path(folder, "job.lua").write_text('local mp = require "moonpool"\n' + policy)
            policy = "job.lua"
        variables["MOONPOOL_FAKE_BYTES"] = str(int(card_mib * MIB))
        variables.setdefault("MOONPOOL_FAKE_KERNEL_BYTES", "0")  # Jobs count on every byte of their small cards.
        order = [function.__module__, function.__name__, options or {}, policy, variables, folder, has_values]
        print(json.dumps(order), file=server().stdin, flush=True)
        status = int(server().stdout.readline())
        output = Path(folder, ".output").read_text()
        assert status == 0 and "Exception ignored" not in output, f"under {policy or 'PyTorch'}: {status}\n{output}"
        return pickle.loads(Path(folder, ".result").read_bytes())


def as_test(function, test):
    test.__name__, test.job = function.__name__, function
    return test


def on_moonpool(policy="default", **settings):
    def decorate(function):
        def test():
            run(function, policy, **settings)

        return as_test(function, test)

    return decorate


def as_native(policy="default", **settings):
    """The function's assertions hold under both allocators, and it returns the same."""

    def decorate(function):
        def test():
            ours, theirs = (pprint.pformat(run(function, p, **settings)).splitlines() for p in (policy, None))
            assert ours == theirs, "\n".join(difflib.unified_diff(theirs, ours, "PyTorch", "moonpool", lineterm=""))

        return as_test(function, test)

    return decorate


def alloc(mib, device="cuda"):
    import torch

    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def segment_of(tensor):
    import torch

    return next(s for s in torch.cuda.memory_snapshot() if 0 <= tensor.data_ptr() - s["address"] < s["total_size"])


def driver():
    return ctypes.CDLL("libcuda.so.1")


def printed():
    """What this job has written to its output and its errors."""
    sys.stderr.flush()
    return Path(".output").read_text()


def why(path="now.pickle"):
    """What `moonpool why --json` says of this job as it is now."""
    import torch

    import moonpool

    (moonpool.snapshot if is_moonpool() else torch.cuda.memory._dump_snapshot)(path)
    return json.loads(command(MOONPOOL, "why", "--json", path, cwd=".", LD_PRELOAD="").stdout)


def is_moonpool():
    import torch

    return torch.cuda.get_allocator_backend() == "moonpool"


def probe_library():
    """probe.cpp, compiled for this PyTorch."""
    import torch

    from moonpool._runtime import compiler

    library = BUILD / f"cache/probe-{torch.__version__}-{(TESTS / 'probe.cpp').stat().st_mtime_ns}.so"
    if not library.exists():
        source = [str(TESTS / "probe.cpp"), "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror"]
        made = library.with_suffix(f".{os.getpid()}")  # Another part of the tests may be making it too.
        library.parent.mkdir(exist_ok=True)
        subprocess.run(["c++", *source, "-o", made, *compiler.torch_flags()], check=True)
        made.replace(library)
    return library


@functools.cache
def probe():
    return ctypes.CDLL(str(probe_library()))


def be_job(module, name, options, policy, variables, folder, has_values):
    import moonpool
    from moonpool._fake.values import observing

    os.chdir(folder)
    os.environ.update(variables)
    output = os.open(".output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.dump_traceback_later(150, exit=True)
    if policy:
        moonpool.install(policy)
    if has_values:
        observing.install()
    function = getattr(importlib.import_module(module), name)
    result = getattr(function, "job", function)(**options)
    Path(folder, ".result").write_bytes(pickle.dumps(result))


def serve():
    import torch._dynamo  # noqa: F401

    while line := sys.stdin.readline():
        order = json.loads(line)
        for name in getattr(importlib.import_module(order[0]), "SLOW_IMPORTS", ()):
            with contextlib.suppress(ModuleNotFoundError):  # The test that needs it is skipped, or says so.
                importlib.import_module(name)
        gc.freeze()  # Or else each collection in the job, and its exit, would copy all that was imported.
        child = os.fork()
        if not child:
            return be_job(*order)  # It ends as any program does, so its exit is tested too.
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    serve()
