"""Runs PyTorch on moonpool. `moonpool run -- COMMAND` needs none of this; `install()` does the same from code.

The calls that describe the job do nothing where moonpool is not installed, so a script that makes them runs either way.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

from moonpool import _core
from moonpool._errors import Error

if TYPE_CHECKING:
    import torch

    from moonpool._session import Session

__all__ = [
    "Error",
    "clear_traceback",
    "install",
    "on_metrics",
    "on_shortage",
    "phase",
    "region",
    "report",
    "sleep",
    "snapshot",
    "stats",
    "step",
    "tag",
    "wake",
    "why",
]

_PATH_MAX = 4096

_current: Session | None = None
_installing = threading.RLock()


def install(policy: str | os.PathLike[str] | None = None) -> None:
    """Puts moonpool in place of PyTorch's CUDA allocator. Call it before anything starts CUDA.

    The policy is a shipped name or a file, with options if any; by default, that of MOONPOOL_POLICY. It is loaded when
    CUDA starts. A later call replaces it.
    """
    global _current
    import torch  # noqa: F401  (Under `moonpool run`, this import installs.)

    from moonpool._session import Session

    with _installing:
        _current = _current or Session()
        if policy is not None:
            policy = _with_whole_path(os.fsdecode(policy))
            if _current.running:
                _current.core.call("load_policy", os.fsencode(policy))
            os.environ["MOONPOOL_POLICY"] = policy


def _with_whole_path(policy: str) -> str:
    """The job may change its folder before CUDA starts. A folder whose name looks like options cannot be put in."""
    is_relative_file = not os.path.isabs(policy) and re.search("[./]", policy.partition(":")[0])
    if not is_relative_file or re.search(r":\s*\w+\s*=", os.getcwd()):
        return policy
    return os.path.join(os.getcwd(), policy.removeprefix("./"))


def _started() -> Session:
    import torch

    if not _current:
        raise Error("moonpool is not installed in this process. Use `moonpool run`, or call moonpool.install() first.")
    torch.cuda.init()
    return _current


def _installed() -> Session | None:
    if not _current and "MOONPOOL_LAUNCH" in os.environ:
        install()  # The job has not imported torch yet.
    return _current


def step() -> None:
    """Ends a training or serving step. From the first call on, optimisers no longer count steps."""
    if session := _installed():
        session.steps.manual_step()


_phase: str | None = None
_tags = threading.local()


def _encoded(name: str) -> bytes:
    """A name may come from a path that is not UTF-8."""
    return name.encode(errors="backslashreplace")


def _set_phase(name: str | None) -> str | None:
    global _phase
    if session := _installed():
        session.call_or_defer("set_phase", _encoded(name) if name else None)
    before, _phase = _phase, name
    return before


def _set_tag(name: str | None) -> str | None:
    if (session := _installed()) and session.can_start:
        # A tag is the thread's, so it cannot wait for CUDA.
        _started().core.call("set_tag", _encoded(name) if name else None)
    before: str | None = getattr(_tags, "name", None)
    _tags.name = name
    return before


def _label(change: Callable[[str | None], str | None], name: str | None) -> contextlib.AbstractContextManager[None]:
    if not isinstance(name, str | None):
        raise TypeError(f"a phase or tag is a string or None, not {type(name).__name__}")
    before = change(name)

    @contextlib.contextmanager
    def restoring() -> Iterator[None]:
        try:
            yield
        finally:
            change(before)

    return restoring()


def phase(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Names what the whole process is doing, for the policy: from now on, or for a `with` block."""
    return _label(_set_phase, name)


def tag(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Names what this thread's requests are for, for the policy: from now on, or for a `with` block."""
    return _label(_set_tag, name)


def _region_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a string, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{name!r} is no name for a region")
    return _encoded(name)


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """For a `with` block: this thread's tensors, and the graphs that it captures, go where sleep(name) finds them."""
    encoded = _region_name(name)
    if not ((session := _installed()) and session.can_start):
        yield
        return
    import torch

    from moonpool import _regions

    _regions.check(_started().core.shim)
    session.core.call("region_begin", encoded)
    session.core.shim.moonpool_torch_count_regions(1)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # Or another thread would make the gradients.
            yield
    finally:
        session.core.shim.moonpool_torch_count_regions(-1)
        session.core.call("region_end")


def sleep(name: str, keep: bool = True) -> None:
    """Waits for the GPU, and gives a region's memory back. Nothing may use its tensors or graphs until wake(name).

    Their contents wait in host memory, or with keep=False are lost.
    """
    import torch

    from moonpool import _regions

    encoded, session = _region_name(name), _started()
    _regions.check(session.core.shim)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.ipc_collect()  # A tensor that was sent lives until this.
    session.core.call("sleep", encoded, bool(keep))


def wake(name: str) -> None:
    """Gives a region memory again, at the same addresses. After a torch.OutOfMemoryError it is asleep and whole."""
    import torch

    encoded, session = _region_name(name), _started()
    try:
        session.core.call("wake", encoded)
    except _core.NoRoomError as error:
        raise torch.OutOfMemoryError(str(error)) from None


def stats(device: torch.device | str | int | None = None) -> dict[str, int]:
    """The keys of torch.cuda.memory_stats(), and moonpool's own."""
    import torch

    session, figures = _started(), _core.Stats(ctypes.sizeof(_core.Stats))
    session.core.call("get_stats", torch.cuda._utils._get_device_index(device, optional=True), figures)
    return dict(_core.flatten(figures))


def _save(path: str) -> None:
    session = _started()
    session.census.take()
    session.core.call("save_snapshot", os.fsencode(path))


@overload
def snapshot() -> dict[str, Any]: ...
@overload
def snapshot(path: str | os.PathLike[str]) -> str: ...
def snapshot(path: str | os.PathLike[str] | None = None) -> dict[str, Any] | str:
    """Saves every device's blocks and moonpool's history, and returns the file's path; or with no path returns them.

    A name such as "{run_name}/rank{rank}.pickle" is filled in, and gains a number rather than replace a file.
    """
    if path is not None:
        session, written = _started(), ctypes.create_string_buffer(_PATH_MAX)
        session.census.take()
        session.core.call("save_named_snapshot", os.fsencode(path), written)
        return os.fsdecode(written.value)
    with tempfile.TemporaryDirectory() as folder:
        _save(f"{folder}/snapshot.pickle")
        with open(f"{folder}/snapshot.pickle", "rb") as file:
            tree: dict[str, Any] = pickle.load(file)
    return tree


def why() -> str:
    """What `moonpool why` says of this process: the cause of its last OOM, or else what held memory at its peak."""
    from moonpool import _inline, _tracebacks

    return _inline.why(_save, _tracebacks.advice())


def report() -> str:
    """The HTML of this process's trace plot, with the same diagnosis on top. A notebook shows it inline."""
    from moonpool import _inline

    return _inline.report(_save)


def clear_traceback() -> None:
    """Frees the variables of the functions that the last uncaught error passed through, as after an OOM."""
    from moonpool import _tracebacks

    _tracebacks.clear()


def _check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"a callback is a function or None, not {type(callback).__name__}")


def on_metrics(callback: Callable[[dict[str, Any]], object] | None) -> None:
    """Adds a function that gets each set of figures that the policy reports. None removes all that were added."""
    _check_callback(callback)
    if not (session := _installed()):
        return
    if callback is None:
        session.metrics.clear(keep_trainers=True)
    else:
        session.metrics.add(callback)


def on_shortage(callback: Callable[[int, int], object] | None) -> None:
    """Sets the function that should drop the job's own caches before a request fails. It gets a device and bytes."""
    _check_callback(callback)
    if session := _installed():
        session.set_on_shortage(callback)
