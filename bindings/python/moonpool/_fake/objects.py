"""Makes torch.distributed's collectives of Python objects work on the fake GPU.

They pickle into tensors, and find the sizes with kernels, which do nothing there. So while one runs, the fake keeps all
bytes, and each kernel's result is computed on the host. The tensors and the calls to NCCL stay PyTorch's own.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_COLLECTIVES = (
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
    "scatter_object_list",
    "send_object_list",
    "recv_object_list",
)
_WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "copy_", "_to_copy", "resize_", "set_"}


class _ComputeOnHost(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first use imports it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_kernel = func.namespace == "aten" and not func.is_view and func._opname not in _WITHOUT_KERNEL
        if is_kernel and type(result) is torch.Tensor and result.is_cuda:
            # The kernel has changed nothing, so even its own output still holds what went in.
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
            result.copy_(func(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)))
        return result


def _with_values(collective: Callable[..., Any], keep_copies: Callable[[bool], object]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def call(*args: Any, **kwargs: Any) -> Any:
        keep_copies(True)
        try:
            with _ComputeOnHost():  # type: ignore[no-untyped-call]
                return collective(*args, **kwargs)
        finally:
            keep_copies(False)

    return call


@functools.cache
def install() -> None:
    """Does nothing unless the fake is loaded."""
    keep_copies = getattr(ctypes.CDLL(None), "fake_cuda_keep_copies", None)
    if not keep_copies or not torch.distributed.is_available():
        return
    home = torch.distributed.distributed_c10d
    for name in _COLLECTIVES:
        wrapped = _with_values(getattr(home, name), keep_copies)
        setattr(home, name, wrapped)
        setattr(torch.distributed, name, wrapped)
