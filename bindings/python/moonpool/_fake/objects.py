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

from moonpool._runtime.patches import Patch

_REASON = "give it values on the fake GPU"
_COLLECTIVES = {
    "all_gather_object": "outputs object",
    "gather_object": "object",
    "broadcast_object_list": "objects",
    "scatter_object_list": "outputs inputs",
    "send_object_list": "objects destination",
    "recv_object_list": "objects",
}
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


def _give_values(patch: Patch, keep_copies: Callable[[bool], object]) -> None:
    collective = patch.original()

    @patch.replace
    def call(*args: Any, **kwargs: Any) -> Any:
        keep_copies(True)
        try:
            with _ComputeOnHost():  # type: ignore[no-untyped-call]
                return collective(*args, **kwargs)
        finally:
            keep_copies(False)


@functools.cache
def install() -> None:
    keep_copies = getattr(ctypes.CDLL(None), "fake_cuda_keep_copies", None)  # A child may have dropped LD_PRELOAD.
    if keep_copies and torch.distributed.is_available():
        for name, arguments in _COLLECTIVES.items():
            home = Patch(f"torch.distributed.distributed_c10d.{name}", arguments, _REASON)
            _give_values(home, keep_copies)
            Patch(f"torch.distributed.{name}", arguments, _REASON).replace(home.original())
