"""Collecting Python's garbage before an OOM, at a cost that a loop of OOMs can bear."""

import _thread
import ctypes
import gc
from time import monotonic

from moonpool._census import facts
from moonpool._runtime import captures
from moonpool._runtime.core import Core

_FREE_TRIES = 2  # full collections in a row that may free nothing for the same OOM before they are rationed
_REST_FACTOR = 20  # Then each is followed by a rest of this many times its length.
_YOUNG_GENERATIONS = 1


class Collector:
    """A full collection visits every object of every module, and takes far longer than the rest of an OOM."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._last_oom = (0, 0, 0)  # the device, the request's size, and the live bytes
        self._fruitless = 0
        self._rest_until = 0.0

    def _live_bytes(self, device: int) -> int:
        return int(self._core.stats(device).allocated_bytes.all.current)

    def collect(self, device: int, size: int) -> None:
        try:
            self._collect(device, size)
        except KeyboardInterrupt:
            # ctypes drops what a callback raises. A new thread gets the GIL after the return, and raises it here.
            thread, error = ctypes.c_ulong(_thread.get_ident()), ctypes.py_object(KeyboardInterrupt)
            _thread.start_new_thread(ctypes.pythonapi.PyThreadState_SetAsyncExc, (thread, error))

    def _collect(self, device: int, size: int) -> None:
        if captures.is_any_open():  # The core saw none, but one may have begun while this thread waited for the GIL.
            return
        facts.note_views()
        before, began = self._live_bytes(device), monotonic()
        if (device, size, before) != self._last_oom:
            self._last_oom, self._fruitless = (device, size, before), 0
        if self._fruitless >= _FREE_TRIES and began < self._rest_until:
            gc.collect(_YOUNG_GENERATIONS)
            if self._live_bytes(device) >= before:
                return
        # The core asks only once, so where the young objects held some memory the old ones are searched too.
        gc.collect()
        ended = monotonic()
        self._rest_until = ended + _REST_FACTOR * (ended - began)
        self._fruitless = self._fruitless + 1 if self._live_bytes(device) >= before else 0
