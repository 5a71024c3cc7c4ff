"""The library's functions and structs, through ctypes. Each call lets go of the GIL."""

import ctypes
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from moonpool import _layout
from moonpool._errors import Error

_ERROR_OOM = 1


class NoRoomError(Error):
    """The device is out of memory."""


MetricsFunction = CFUNCTYPE(None, c_void_p, c_char_p)
GarbageFunction = CFUNCTYPE(None, c_int, c_size_t)
CensusFunction = CFUNCTYPE(None)
ReclaimFunction = CFUNCTYPE(None, c_void_p, c_int, c_size_t)


def _each(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Progress(Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        *_each(c_int64, "epoch batch batch_in_epoch sample sample_in_epoch token token_in_epoch"),
        *_each(c_double, "total_wct epoch_wct batch_wct"),
    ]


class Holding(Structure):
    _fields_ = [("address", c_void_p), ("expected_bytes", c_size_t), ("owner", c_char_p), *_each(c_int, "device kind")]


class Census(Structure):
    _fields_ = [("struct_size", c_size_t), ("holdings", POINTER(Holding)), ("count", c_size_t), ("code", c_char_p)]


class _Stat(Structure):
    _fields_ = _each(c_int64, "current peak allocated freed")


class _Family(Structure):
    _fields_ = _each(_Stat, "all small_pool large_pool")


class Stats(Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        *_each(_Family, "allocation segment active inactive_split"),
        *_each(_Family, "allocated_bytes reserved_bytes active_bytes inactive_split_bytes requested_bytes"),
        *_each(_Stat, "oversize_allocations oversize_segments"),
        *_each(c_int64, "num_alloc_retries num_ooms num_sync_all_streams num_device_alloc num_device_free"),
        *_each(c_int64, "max_split_size capacity_bytes limit_bytes largest_free_block_bytes pending_bytes"),
        *_each(c_int64, "driver_calls driver_ns host_waits policy_faults is_mapping"),
        *_each(c_int64, "host_reserved_bytes host_live_bytes peak_host_live_bytes asleep_bytes num_spills"),
        ("max_live_bytes", c_int64),
    ]


def flatten(struct: Structure, prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, *_ in struct._fields_:
        value = getattr(struct, name)
        if isinstance(value, Structure):
            yield from flatten(value, f"{prefix}{name}.")
        elif name != "struct_size":
            yield prefix + name, value


_PARAMETERS: dict[str, list[type]] = {
    "step": [],
    "load_policy": [c_char_p],
    "set_phase": [c_char_p],
    "set_tag": [c_char_p],
    "region_begin": [c_char_p],
    "region_end": [],
    "sleep": [c_char_p, c_int],
    "wake": [c_char_p],
    "set_run_name": [c_char_p],
    "set_run_folder": [c_char_p],
    "save_snapshot": [c_char_p],
    "save_named_snapshot": [c_char_p, c_char_p],
    "set_progress": [POINTER(Progress)],
    "set_census": [POINTER(Census)],
    "set_metrics": [c_void_p, c_void_p],
    "get_stats": [c_int, POINTER(Stats)],
}


class Core:
    """The library, and PyTorch's allocator over it."""

    def __init__(self, shim: Path) -> None:
        try:
            self._library = ctypes.CDLL(str(_layout.LIBRARY))
            self.shim = ctypes.CDLL(str(shim))
        except OSError as error:
            raise Error(f"the allocator does not load: {error}. If that file is damaged, delete {shim}.") from error
        for name, parameters in _PARAMETERS.items():
            getattr(self._library, f"moonpool_{name}").argtypes = [c_void_p, *parameters]
        self._library.moonpool_last_error.restype = c_char_p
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
            raise (NoRoomError if status == _ERROR_OOM else Error)(self._library.moonpool_last_error().decode())
