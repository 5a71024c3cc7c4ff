"""Gives back what a failed graph capture holds, which PyTorch would keep for good."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch


class _Capture(ctypes.Structure):
    """As in _shim/pools.hpp."""

    _fields_ = [
        ("pool", ctypes.c_uint64),
        ("device", ctypes.c_int),
        ("is_routed", ctypes.c_bool),
        ("has_reference", ctypes.c_bool),
    ]


_open: "weakref.WeakSet[torch.cuda.CUDAGraph]" = weakref.WeakSet()


def is_any_open() -> bool:
    return bool(_open)


def _has_failed(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> bool:
    """False if it is still open, having been ended on the wrong stream, or if only its instantiation failed."""
    try:
        graph.pool()
    except RuntimeError:
        with torch.cuda.stream(stream):
            return not torch.cuda.is_current_stream_capturing()
    return False


def watch(shim: ctypes.CDLL, before_capture: Callable[[], None]) -> None:
    begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

    def watching(capture: _Capture, method: Callable[[], None]) -> None:
        shim.moonpool_torch_watch_capture(ctypes.byref(capture))
        try:
            method()
        finally:
            shim.moonpool_torch_watch_capture(None)

    def abandon(graph: torch.cuda.CUDAGraph, capture: _Capture) -> None:
        if capture.has_reference:
            watching(capture, graph.reset)  # PyTorch's own part, which differs from release to release.
            shim.moonpool_torch_abandon_capture(ctypes.byref(capture))

    @functools.wraps(begin)
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        before_capture()
        capture = _Capture()
        _open.add(graph)
        try:
            watching(capture, lambda: begin(graph, *arguments, **options))
        except RuntimeError:
            if not hasattr(graph, "_moonpool_capture"):  # Otherwise its first capture is still open.
                _open.discard(graph)
                abandon(graph, capture)
            else:
                shim.moonpool_torch_abandon_capture(ctypes.byref(capture))
            raise
        graph._moonpool_capture = capture, torch.cuda.current_stream()

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        if not hasattr(graph, "_moonpool_capture"):
            return end(graph)
        capture, stream = graph._moonpool_capture
        try:
            watching(capture, lambda: end(graph))
        except RuntimeError:
            if _has_failed(graph, stream):
                del graph._moonpool_capture
                _open.discard(graph)
                abandon(graph, capture)
            raise
        del graph._moonpool_capture
        _open.discard(graph)
        return None

    torch.cuda.CUDAGraph.capture_begin = capture_begin  # type: ignore[method-assign,assignment]
    torch.cuda.CUDAGraph.capture_end = capture_end  # type: ignore[method-assign,assignment]
