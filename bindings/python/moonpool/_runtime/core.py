"""Calls the library and the shim, through ctypes. Each call lets go of the GIL."""

import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, Structure, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from moonpool._runtime import abi, layout
from moonpool._runtime.errors import Error


class NoRoomError(Error):
    """The device is out of memory."""


GarbageFunction = CFUNCTYPE(None, c_int, c_size_t)
CensusFunction = CFUNCTYPE(None)


def sized(struct: Any, **members: object) -> Any:
    return struct(struct_size=ctypes.sizeof(struct), **members)


def encoded(name: str) -> bytes:
    """A name may come from a path that is not UTF-8."""
    return name.encode(errors="backslashreplace")


def load(kind: type[ctypes.CDLL]) -> ctypes.CDLL:
    library = kind(str(layout.LIBRARY))
    for name, (result, *parameters) in abi.FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def flatten(struct: Structure, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, *_ in struct._fields_:
        value = getattr(struct, name)
        if isinstance(value, Structure):
            yield from flatten(value, f"{prefix}{name}.")
        elif name != "struct_size":
            yield prefix + name, value


class Core:
    """The library, and PyTorch's allocator over it."""

    def __init__(self, shim: Path) -> None:
        try:
            self._library = load(ctypes.CDLL)
            self.shim = ctypes.CDLL(str(shim))
        except OSError as error:
            raise Error(f"the allocator does not load: {error}. If that file is damaged, delete {shim}.") from error
        self.shim.moonpool_torch_install.restype = ctypes.c_bool
        self.shim.moonpool_torch_core.restype = c_void_p
        self.shim.moonpool_torch_set_reclaim.argtypes = [c_void_p]
        self._address: int | None = None

    @property
    def address(self) -> int | None:
        """None until CUDA starts. It is kept, since beside a busy thread each call costs a wait for the GIL."""
        self._address = self._address or self.shim.moonpool_torch_core()
        return self._address

    @property
    def started(self) -> bool:
        return self.address is not None

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"moonpool_{name}")(self.address, *arguments):
            kind = NoRoomError if status == abi.MOONPOOL_ERROR_OOM else Error
            raise kind(self._library.moonpool_last_error().decode())

    def stats(self, device: int) -> Any:
        stats = sized(abi.moonpool_stats)
        self.call("get_stats", device, stats)
        return stats
