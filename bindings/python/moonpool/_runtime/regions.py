"""Regions, and the check that _shim/regions.hpp tells PyTorch's own buffers from tensors.

Were such a buffer to sleep, the GPU would fault.
"""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Iterator

import torch

from moonpool._runtime import captures
from moonpool._runtime.core import Core, NoRoomError
from moonpool._runtime.errors import Error
from moonpool._runtime.toolchain import SUPPORTED

_REFUSAL = "this was only a trial"  # as in _shim/regions.hpp
_PER_THREAD_STREAM = 2  # cudaStreamPerThread. PyTorch never picks it, so it has no workspace yet.


def _count_missed(shim: ctypes.CDLL, device: int) -> int:
    """Makes PyTorch ask for each of its buffers, and counts those that would have gone to a region."""

    def missed_in(action: Callable[[], object], refuses: bool) -> int:
        shim.moonpool_torch_begin_trial(refuses)
        try:
            action()
        except torch.OutOfMemoryError as error:
            if _REFUSAL not in str(error):
                raise
        return int(shim.moonpool_torch_end_trial())

    with torch.cuda.stream(torch.cuda.ExternalStream(_PER_THREAD_STREAM, device)):
        operands = torch.empty(2, 16, 16, dtype=torch.float32, device=torch.device("cuda", device))
        x, out = operands
        missed = missed_in(lambda: torch.mm(x, x, out=out), refuses=True)
        missed += missed_in(lambda: torch.addmm(x[0], x, x, out=out), refuses=True)  # With a bias, it is cuBLASLt's.
        graph, generator = torch.cuda.CUDAGraph(), torch.Generator(x.device)
        if register := getattr(graph, "register_generator_state", None):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Later releases deprecate it.
                missed += missed_in(lambda: register(generator), refuses=False)
    return missed


@functools.cache
def _is_safe(shim: ctypes.CDLL) -> bool:
    """A new thread has none of the job's modes, such as autocast, and a pool of its own leaves nothing in the cache."""
    device, outcome = torch.cuda.current_device(), list[int | Exception]()

    def try_out() -> None:
        try:
            with torch.cuda.device(device), torch.cuda.use_mem_pool(torch.cuda.MemPool()):
                outcome.append(_count_missed(shim, device))
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=try_out)
    thread.start()
    thread.join()
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return not outcome[0]


def _check(shim: ctypes.CDLL) -> None:
    """During a capture it cannot be done, but no region can sleep then either."""
    if not (captures.is_any_open() or torch.cuda.is_current_stream_capturing() or _is_safe(shim)):
        raise Error(
            f"regions do not work with PyTorch {torch.__version__} here: moonpool cannot tell the buffers that PyTorch "
            f"keeps, such as cuBLAS's workspaces, from tensors, and the GPU would fault if one slept. It is tested "
            f"with PyTorch {SUPPORTED}."
        )


@contextlib.contextmanager
def within(core: Core, name: bytes) -> Iterator[None]:
    _check(core.shim)
    core.call("region_begin", name)
    core.shim.moonpool_torch_count_regions(1)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # Or another thread would make the gradients.
            yield
    finally:
        core.shim.moonpool_torch_count_regions(-1)
        core.call("region_end")


def sleep(core: Core, name: bytes, keep: bool, only_if_asked: bool = False) -> None:
    _check(core.shim)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.ipc_collect()  # A tensor that was sent lives until this.
    core.call("offer" if only_if_asked else "sleep", name, keep)


def wake(core: Core, name: bytes) -> None:
    try:
        core.call("wake", name)
    except NoRoomError as error:
        raise torch.OutOfMemoryError(str(error)) from None
