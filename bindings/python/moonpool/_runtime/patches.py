"""Every function of PyTorch that moonpool replaces on a real GPU, and why. Nothing else may assign to PyTorch's names.

The module that needs a patch has its new function. The patches that only the fake needs are declared in _fake.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions

from moonpool._runtime.errors import Error
from moonpool._runtime.toolchain import SUPPORTED


class Patch(NamedTuple):
    path: str
    arguments: str  # those that the new function counts on, and passes on by position. "..." stands for any more.
    reason: str  # It ends the sentence "moonpool replaces it to ...".

    def _place(self) -> tuple[Any, str]:
        _, *owners, name = self.path.split(".")
        return functools.reduce(getattr, owners, torch), name

    def original(self) -> Any:
        """What stands there now. It is an error if this release has moved it, or calls it in another way."""
        try:
            function = getattr(*self._place())
            if inspect.isfunction(inspect.unwrap(function)):  # One in C has no signature.
                signature, names = inspect.signature(function), self.arguments.removesuffix("...").split()
                (signature.bind_partial if self.arguments.endswith("...") else signature.bind)(*names)
        except (AttributeError, TypeError) as error:
            raise Error(
                f"PyTorch {torch.__version__} has no {self.path}({', '.join(self.arguments.split())}), which moonpool "
                f"replaces to {self.reason} ({error}). It supports PyTorch {SUPPORTED}."
            ) from None
        return function

    def replace(self, function: Callable[..., Any]) -> None:
        """A decorator for the new function."""
        original = self.original()
        if not hasattr(function, "__wrapped__"):  # One function may go under two names.
            functools.update_wrapper(function, original)
        owner, name = self._place()
        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
        setattr(owner, name, staticmethod(function) if is_static else function)


# captures.py. PyTorch never tells an allocator that a capture has failed.
CAPTURE_BEGIN = Patch("torch.cuda.CUDAGraph.capture_begin", "self", "learn which pool a capture holds")
CAPTURE_END = Patch("torch.cuda.CUDAGraph.capture_end", "self", "give back what a failed capture holds")

# sharing.py. Every way of sending a CUDA tensor goes through these two.
SHARE = Patch("torch.UntypedStorage._share_cuda_", "self", "mark a handle of mapped memory, or send a copy")
OPEN_SHARED = Patch(
    "torch.UntypedStorage._new_shared_cuda",
    "device handle size offset counter_file counter_slot event must_wait",
    "tell the sender which counter a receiver holds",
)

# census_taker.py. PyTorch's own hooks tell only of modules that register a member.
MODULE_COPIED = Patch("torch.nn.Module.__setstate__", "self state", "know of a module that is copied or unpickled")
OPTIMIZER_MADE = Patch("torch.optim.Optimizer.add_param_group", "self group", "know of an optimiser before it steps")
OPTIMIZER_COPIED = Patch("torch.optim.Optimizer.__setstate__", "self state", "know of an optimiser that is copied")

# _integrations/composer.py, and only in a job that imports Composer.
ATTACH_OOM_OBSERVER = Patch(
    "torch._C._cuda_attach_out_of_memory_observer", "observer", "keep our dump from the names that Composer's takes"
)


def check() -> None:
    """It comes before anything is changed, so that a release which has moved leaves PyTorch as it was."""
    for patch in globals().values():
        if isinstance(patch, Patch):
            patch.original()


def add_to_reductions(kind: type) -> None:
    """Makes a class picklable under a module that every receiver has, and that unpicklers made for tensors allow."""
    kind.__module__ = reductions.__name__
    setattr(reductions, kind.__qualname__, kind)
