"""Hands the policy's metrics to each function that wants them."""

import json
import threading
import traceback
from collections.abc import Callable

from moonpool._runtime import abi

Figures = dict[str, float | str | bool]
Receiver = Callable[[Figures], object]


class Metrics:
    def __init__(self, call_core: Callable[..., None]) -> None:
        self._call_core = call_core
        self._receivers: list[tuple[Receiver, bool]] = []  # It is replaced, and never changed.
        self._changing = threading.RLock()
        self._function = abi.moonpool_metrics_fn(self._receive)  # The core may call it as long as the process lasts.

    def add(self, receiver: Receiver, is_trainers: bool = False) -> None:
        with self._changing:
            self._set([*(entry for entry in self._receivers if entry[0] != receiver), (receiver, is_trainers)])

    def remove(self, receiver: Receiver) -> None:
        with self._changing:
            self._set([entry for entry in self._receivers if entry[0] != receiver])

    def clear(self, keep_trainers: bool) -> None:
        with self._changing:
            self._set([entry for entry in self._receivers if entry[1] and keep_trainers])

    def _set(self, receivers: list[tuple[Receiver, bool]]) -> None:
        """The core has a function only while the job has one, since a call takes the GIL and swallows a Ctrl-C."""
        had_any, self._receivers = bool(self._receivers), receivers
        if had_any != bool(receivers):
            self._call_core("set_metrics", self._function if receivers else None, None)

    def _receive(self, _: object, text: bytes) -> None:
        for receiver, _ in self._receivers:
            try:
                receiver(json.loads(text))
            except Exception:  # It must cost neither the others their figures, nor the job its step.
                traceback.print_exc()
