"""Runs PyTorch on moonpool. `moonpool run -- COMMAND` needs none of this; `install()` does the same from code.

The calls that describe the job do nothing where moonpool is not installed, so a script that makes them runs either way.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

from moonpool._runtime import current, labels
from moonpool._runtime.core import encoded
from moonpool._runtime.errors import Error

# Whatever imports torch is imported where it is used.
if TYPE_CHECKING:
    import torch

__all__ = [
    "Error",
    "clear_traceback",
    "install",
    "offer",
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


def install(policy: str | os.PathLike[str] | None = None) -> None:
    """Puts moonpool in place of PyTorch's CUDA allocator. Call it before anything starts CUDA.

    The policy is a shipped name or a file, with options if any; by default, that of MOONPOOL_POLICY. It is loaded when
    CUDA starts. A later call replaces it.
    """
    current.install(policy)


def step() -> None:
    """Ends a training or serving step. From the first call on, optimisers no longer count steps."""
    if session := current.installed():
        session.steps.manual_step()


def phase(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Names what the whole process is doing, for the policy: from now on, or for a `with` block."""
    return labels.scoped(labels.set_phase, name)


def tag(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Names what this thread's requests are for, for the policy: from now on, or for a `with` block."""
    return labels.scoped(labels.set_tag, name)


def _region_name(name: str) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a region's name is a string, not {type(name).__name__}")
    if not name or "\0" in name:
        raise ValueError(f"{name!r} is no name for a region")
    return encoded(name)


@contextlib.contextmanager
def region(name: str) -> Iterator[None]:
    """For a `with` block: this thread's tensors, and the graphs that it captures, go where sleep(name) finds them."""
    region_name = _region_name(name)
    if not ((session := current.installed()) and session.can_start):
        yield
        return
    from moonpool._runtime import regions

    with regions.within(current.started().core, region_name):
        yield


def sleep(name: str, keep: bool = True) -> None:
    """Waits for the GPU, and gives a region's memory back. Nothing may use its tensors or graphs until wake(name).

    Their contents wait in host memory, or with keep=False are lost.
    """
    from moonpool._runtime import regions

    regions.sleep(name=_region_name(name), core=current.started().core, keep=bool(keep))


def offer(name: str, keep: bool = True) -> None:
    """Lets a region sleep if another job on the card asks for memory. Nothing may use it until wake(name)."""
    from moonpool._runtime import regions

    regions.sleep(name=_region_name(name), core=current.started().core, keep=bool(keep), only_if_asked=True)


def wake(name: str) -> None:
    """Gives a region memory again, at the same addresses. After a torch.OutOfMemoryError it is asleep and whole."""
    from moonpool._runtime import regions

    regions.wake(name=_region_name(name), core=current.started().core)


def stats(device: torch.device | str | int | None = None) -> dict[str, int]:
    """The keys of torch.cuda.memory_stats(), and moonpool's own."""
    return current.started().stats(device)


@overload
def snapshot() -> dict[str, Any]: ...
@overload
def snapshot(path: str | os.PathLike[str]) -> str: ...
def snapshot(path: str | os.PathLike[str] | None = None) -> dict[str, Any] | str:
    """Saves every device's blocks and moonpool's history, and returns the file's path; or with no path returns them.

    A name such as "{run_name}/rank{rank}.pickle" is filled in, and gains a number rather than replace a file.
    """
    if path is not None:
        return current.started().save_named_snapshot(path)
    with tempfile.TemporaryDirectory() as folder:
        current.started().save_snapshot(f"{folder}/snapshot.pickle")
        with open(f"{folder}/snapshot.pickle", "rb") as file:
            tree: dict[str, Any] = pickle.load(file)
    return tree


def why() -> str:
    """What `moonpool why` says of this process: the cause of its last OOM, or else what held memory at its peak."""
    from moonpool._census import tracebacks
    from moonpool._runtime import inline

    return inline.why(current.started().save_snapshot, tracebacks.advice())


def report() -> str:
    """The HTML of this process's trace plot, with the same diagnosis on top. A notebook shows it inline."""
    from moonpool._runtime import inline

    return inline.report(current.started().save_snapshot)


def clear_traceback() -> None:
    """Frees the variables of the functions that the last uncaught error passed through, as after an OOM."""
    from moonpool._census import tracebacks

    tracebacks.clear()


def _check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"a callback is a function or None, not {type(callback).__name__}")


def on_metrics(callback: Callable[[dict[str, Any]], object] | None) -> None:
    """Adds a function that gets each set of figures that the policy reports. None removes all that were added."""
    _check_callback(callback)
    if not (session := current.installed()):
        return
    if callback is None:
        session.metrics.clear(keep_trainers=True)
    else:
        session.metrics.add(callback)


def on_shortage(callback: Callable[[int, int], object] | None) -> None:
    """Sets the function that should drop the job's own caches before a request fails. It gets a device and bytes."""
    _check_callback(callback)
    if session := current.installed():
        session.set_on_shortage(callback)
