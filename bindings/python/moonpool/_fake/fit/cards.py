"""What a process has to tell `fit` about its cards. lua/moonpool/fit/sharing.lua adds the processes up."""

import ctypes
import functools
import sys

import torch

from moonpool._runtime.patches import Patch

_LIMIT = Patch("torch._C._cuda_setMemoryFraction", "fraction device", "know of a job that limits itself by its card")


@functools.cache
def _driver() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.fake_cuda_supplier.restype = ctypes.c_char_p
    return library


def _overhead(device: int) -> list[dict[str, object]]:
    """The memory outside the allocator, by name. state/overhead.h declares the function."""
    name, counts = ctypes.c_char_p(), {key: ctypes.c_uint64() for key in ("bytes", "bytes_at_peak", "refusals")}
    parts: list[dict[str, object]] = []
    while not _driver().fake_cuda_overhead(device, len(parts), ctypes.byref(name), *map(ctypes.byref, counts.values())):
        part = {"device": device, "name": (name.value or b"").decode(errors="replace")}
        part["is_supplier"] = name.value == _driver().fake_cuda_supplier(device)
        parts.append(part | {key: count.value for key, count in counts.items()})
    return parts


def _peaks(device: int) -> dict[str, int]:
    peaks = {key: ctypes.c_uint64() for key in ("added_peak_bytes", "peak_bytes", "card_peak_bytes")}
    card = _driver().fake_cuda_peaks(device, *map(ctypes.byref, peaks.values()))
    return {"card": card} | {key: peak.value for key, peak in peaks.items()}


def readings() -> dict[str, object]:
    devices = range(torch.cuda.device_count())
    return {
        "overhead": [part for d in devices for part in _overhead(d)],
        "devices": [_peaks(d) for d in devices],
        "engine": "vLLM" if "vllm.v1.worker.gpu_worker" in sys.modules else None,
    }


def watch() -> None:
    """Tells the fake when the job reads its card's size or name, which PyTorch keeps from its own start."""
    properties, limit = torch._C._CudaDeviceProperties, _LIMIT.original()

    def noted(name: str) -> property:
        original = getattr(properties, name)

        def read(self: object) -> object:
            _driver().fake_cuda_note_size_read()
            return original.__get__(self)

        return property(read)

    for name in "total_memory", "name":
        setattr(properties, name, noted(name))

    @_LIMIT.replace
    def set_fraction(fraction: float, device: int) -> None:
        _driver().fake_cuda_note_size_read()
        limit(fraction, device)
