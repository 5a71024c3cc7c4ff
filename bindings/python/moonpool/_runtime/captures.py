"""Gives back what a failed graph capture holds, which PyTorch would keep for good."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch

from moonpool._runtime import abi, patches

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
    begin, end = patches.CAPTURE_BEGIN.original(), patches.CAPTURE_END.original()

    def watching(capture: abi.Capture, method: Callable[[], None]) -> None:
        shim.moonpool_torch_watch_capture(ctypes.byref(capture))
        try:
            method()
        finally:
            shim.moonpool_torch_watch_capture(None)

    def abandon(graph: torch.cuda.CUDAGraph, capture: abi.Capture) -> None:
        if capture.has_reference:
            watching(capture, graph.reset)  # PyTorch's own part, which differs from release to release.
            shim.moonpool_torch_abandon_capture(ctypes.byref(capture))

    @patches.CAPTURE_BEGIN.replace
    def capture_begin(graph: Any, *arguments: Any, **options: Any) -> None:
        before_capture()
        capture = abi.Capture()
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

    @patches.CAPTURE_END.replace
    def capture_end(graph: Any) -> None:
        if not hasattr(graph, "_moonpool_capture"):
            end(graph)
            return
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
