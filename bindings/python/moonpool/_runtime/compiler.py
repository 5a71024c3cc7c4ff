"""Compiles C++ for the installed PyTorch, once, into the user's cache. The allocator is such a library."""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import stat
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from moonpool._runtime import abi, layout
from moonpool._runtime.errors import Error
from moonpool._runtime.toolchain import SUPPORTED, compiler

SOURCES = layout.PACKAGE / "_shim"
STACK_CHECK = layout.PACKAGE / "_runtime/stack_check.py"
TORCH = Path(torch.__file__).parent
FLAGS = ["-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-pthread"]
_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])


def language() -> list[str]:
    """The compiler's flags for this PyTorch's interface."""
    flags = [f"-DMP_TORCH_VERSION={100 * _MAJOR + _MINOR}", "-std=c++20", "-Werror=overloaded-virtual"]
    flags.append("-DMP_SETTINGS_VARIABLES=" + ",".join(f'"{name}"' for name in abi.SETTINGS_VARIABLES))
    headers = [TORCH / "include/torch/csrc/autograd" / name for name in ("function.h", "node.h")]
    text = "".join(header.read_text(errors="replace") for header in headers if header.exists())
    found = re.search(r"(shared|intrusive)_ptr<Node> get_current_node\(\);", text)
    return [*flags, f"-DMP_NODE_IS_{found[1].upper()}"] if found else flags


def _cache(file_name: str) -> Path:
    """The user's cache, or where that cannot be written, a temporary folder that is theirs alone."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moonpool")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK) or (folder / file_name).exists():
            return folder
    fallback = Path(tempfile.gettempdir(), f"moonpool-cache-{os.getuid()}")
    fallback.mkdir(mode=0o700, exist_ok=True)
    status = fallback.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o022:
        raise Error(f"{folder} cannot be written, and {fallback} is not yours alone. Set XDG_CACHE_HOME.")
    return fallback


def _file_name(stem: str, sources: Iterable[Path]) -> str:
    """Changes with all that the result depends on, the C library too, since machines may share a home."""
    facts = torch.__version__, torch.version.git_version, torch.version.cuda, sys.version, sys.abiflags
    digest = hashlib.sha256(repr((facts, os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"), FLAGS)).encode())
    for path in sources:
        digest.update(path.read_bytes())
    return f"{stem}-{torch.__version__}-{digest.hexdigest()[:16]}.so"


def _cuda_headers() -> list[Path]:
    """Those that came with this PyTorch go first. Its wheels lack crt/, which Triton's have."""
    major = str(torch.version.cuda).split(".")[0]
    packages = [TORCH.parent, *map(Path, sys.path)]
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/opt/cuda"]
    folders = [base / "nvidia" / name / "include" for base in packages for name in (f"cu{major}", "cuda_runtime")]
    folders += Path(sys.prefix).glob("targets/*/include")
    folders += [base / "triton/backends/nvidia/include" for base in packages]
    folders += [Path(toolkit, "include") for toolkit in toolkits if toolkit]
    found = []
    for header in "cuda_runtime_api.h", "crt/host_defines.h":
        holders = [folder for folder in folders if (folder / header).exists()]
        if not holders and not Path("/usr/include", header).exists():
            raise Error(f"CUDA's {header} was not found. Install the CUDA Toolkit, or set CUDA_HOME.")
        found += holders[:1]
    return found


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").exists():
        version = sysconfig.get_python_version()
        raise Error(f"Python.h is not in {folder}. Install Python's headers; on Debian, python{version}-dev.")
    return folder


def run(command: list[str], log: Path) -> None:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return
    output = result.stdout + result.stderr
    log.write_text(f"{shlex.join(command)}\n{output}")
    first = next((line for line in output.splitlines() if "error" in line), f"exit status {result.returncode}")
    raise Error(
        f"moonpool does not compile for PyTorch {torch.__version__} on Python {sysconfig.get_python_version()} "
        f"with {command[0]}. It supports PyTorch {SUPPORTED}, with g++ 10 or newer. The whole output is in {log}; the "
        f"first error is: {first}"
    )


def torch_flags() -> list[str]:
    """For code that includes and links PyTorch's allocator. Conda keeps part of PyTorch in the prefix."""
    folders = TORCH / "include", *_cuda_headers(), Path(sys.prefix, "include")
    headers = [word for folder in folders for word in ("-isystem", str(folder))]
    return [*headers, f"-L{TORCH}/lib", f"-L{sys.prefix}/lib", "-lc10", "-lc10_cuda"]


def _stacks_fault(common: list[str], stacks: str) -> str:
    """Compiles the reader of Python's frames, and tries it in a process that may crash. Says what is wrong with it."""
    if sys.implementation.name != "cpython" or not sys.executable or getattr(sys, "frozen", False):
        return "there is no CPython program to try it in"
    trial = f"{stacks}.so"
    for command in (
        [*common, "-isystem", str(python_headers()), "-x", "c", "-c", f"{SOURCES}/stacks.c", "-o", stacks],
        [*common, "-shared", stacks, "-o", trial],
        [sys.executable, "-S", "-X", "faulthandler", str(STACK_CHECK), trial],
    ):
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=120)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            return f"{error}\n{(error.stderr or b'').decode(errors='replace')}"
    return ""


def compile_stacks(common: list[str], stacks: str, log: Path) -> None:
    """Makes an object file. A Python whose frames cannot be read costs a job its stacks, and nothing else."""
    if fault := _stacks_fault(common, stacks):
        run([*common, "-x", "c", "-c", f"{SOURCES}/no_stacks.c", "-o", stacks], log)
        log.write_text(fault)
        print(f"moonpool: this Python's frames cannot be read; the reason is in {log}", file=sys.stderr, flush=True)


def compile_to(library: Path, extra_flags: tuple[str, ...] = ()) -> None:
    """Nothing appears under that name until it is whole."""
    common = [*compiler(), *FLAGS, *extra_flags, f"-I{layout.INCLUDE}"]
    log = library.with_suffix(".log")
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        stacks, made = f"{scratch}/stacks.o", f"{scratch}/made.so"
        compile_stacks(common, stacks, log)
        inputs = [f"{SOURCES}/allocator.cpp", stacks, str(layout.LIBRARY)]
        run([*common, *language(), "-shared", *inputs, *torch_flags(), "-o", made], log)
        os.replace(made, library)


@contextlib.contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """Where a file system has no locks, each rank compiles for itself, which is slower but as safe."""
    with open(path, "a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached_path(stem: str, sources: Iterable[Path]) -> Path:
    """Where a library is, or will be once it has been compiled."""
    name = _file_name(stem, sources)
    return _cache(name) / name


def compiled_once(find_path: Callable[[], Path], what: str, make: Callable[[Path], None]) -> Path:
    try:
        path = find_path()
        if not path.exists():
            with _file_lock(path.with_suffix(".lock")):
                if not path.exists():
                    print(
                        f"moonpool: compiling {what} for PyTorch {torch.__version__}, once", file=sys.stderr, flush=True
                    )
                    make(path)
    except OSError as error:
        raise Error(f"{what} could not be compiled: {error}") from error
    return path


def library_path() -> Path:
    return cached_path(
        "torch", [*sorted(SOURCES.iterdir()), STACK_CHECK, layout.INCLUDE / "moonpool.h", Path(abi.__file__)]
    )


def library() -> Path:
    return compiled_once(library_path, "the allocator", compile_to)
