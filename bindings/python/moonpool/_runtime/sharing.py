"""Adds to the sending of mapped tensors what PyTorch's allocator interface has no room for."""

import functools
import secrets
import struct
import sys
from typing import Any

import torch

from moonpool._runtime import patches

# As in _shim/share_protocol.hpp.
_MAGIC = b"moonpool"
_SENT_COUNTER = struct.Struct("64sQ")

_CUDA_HANDLE_BYTES = 64  # Such a handle may begin with anything.

_UNSHAREABLE = "the driver cannot share this tensor's host pages"  # As in _shim/exports.hpp.
_COPY_MAGIC = b"moonpool copy"

# It is the name of a class, so it can have no dot.
_ADVICE = (
    "moonpool: this tensor is in mapped memory, which only a process under moonpool can receive; start this one with "
    "`moonpool run` or have it call install() first, or start the sender with "
    "PYTORCH_ALLOC_CONF=expandable_segments:False"
)


class _MappedHandle(bytes):
    """PyTorch's own allocator would refuse the bare bytes as coming "from a future version of torch".

    A process without moonpool runs none of our code, but it does print the name of a class that it cannot unpickle.
    """

    __slots__ = ()
    __qualname__ = _ADVICE


def _is_mapped(handle: object) -> bool:
    return isinstance(handle, bytes) and len(handle) != _CUDA_HANDLE_BYTES and handle.startswith(_MAGIC)


@functools.cache
def _tell_of_copies() -> None:
    print(
        "moonpool: a tensor that is sent to another process lies in host pages, which this driver cannot share. The "
        "receiver of such a tensor gets a copy, and neither sees the other's later writes. In a container, add the "
        "capability SYS_NICE.",
        file=sys.stderr,
    )


def _send_copy(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """A queue pickles on a thread of its own, where an error would lose the item and leave its consumer waiting."""
    _tell_of_copies()
    contents = bytearray(storage.nbytes())
    torch.frombuffer(contents, dtype=torch.uint8).untyped_storage().copy_(storage)
    # PyTorch keeps handles, and takes equal ones for one storage. So the contents go in the place of the event.
    handle = _MappedHandle(_COPY_MAGIC + secrets.token_bytes(16))
    return storage.device.index, handle, len(contents), 0, b"", 0, contents, False


def _receive_copy(device: int, contents: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(contents, dtype=torch.uint8).to(torch.device("cuda", device)).untyped_storage()


def install() -> None:
    share, open_shared = patches.SHARE.original(), patches.OPEN_SHARED.original()

    @patches.SHARE.replace
    def share_with_advice(storage: torch.UntypedStorage) -> tuple[Any, ...]:
        try:
            device, handle, *rest = share(storage)
        except RuntimeError as error:
            if _UNSHAREABLE not in str(error):
                raise
            return _send_copy(storage)
        return device, _MappedHandle(handle) if _is_mapped(handle) else handle, *rest

    @patches.OPEN_SHARED.replace
    def open_with_counter(*arguments: Any) -> Any:
        """The sender is told which counter this process holds, to release it if this process dies."""
        match arguments:
            case device, bytes(handle), *_, bytearray(contents), _ if handle.startswith(_COPY_MAGIC):
                return _receive_copy(device, contents)
            case device, handle, size, offset, bytes(file), int(slot), *rest if _is_mapped(handle):
                arguments = device, handle + _SENT_COUNTER.pack(file, slot), size, offset, file, slot, *rest
        return open_shared(*arguments)

    patches.add_to_reductions(_MappedHandle)
