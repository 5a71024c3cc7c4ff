"""What the callbacks for trainers share. All of it does nothing where moonpool is not installed."""

import os
from collections.abc import Callable

from moonpool._runtime import abi, current
from moonpool._runtime.core import sized
from moonpool._runtime.metrics import Figures

PROGRESS_NAMES = [name for name, _ in abi.moonpool_progress._fields_ if name != "struct_size"]

_LONGEST_NAME_BYTES = 255
_NOT_METRICS = "step", "device", "seconds"  # A logger has its own axes.


def name_run(name: str | None, folder: str | os.PathLike[str] | None = None) -> None:
    """With no name, the job's own is used again. A folder in an object store is passed over."""
    if not (session := current.installed()):
        return
    cut = (name or "").encode(errors="replace")[:_LONGEST_NAME_BYTES].decode(errors="ignore")
    session.call_or_defer("set_run_name", cut.encode())
    if folder and "://" not in os.fsdecode(folder):
        session.call_or_defer("set_run_folder", os.fsencode(os.path.abspath(folder)))


def set_progress(**counts: float) -> None:
    if session := current.installed():
        session.call_or_defer("set_progress", sized(abi.moonpool_progress, **counts))


class Link:
    """While it is open, the trainer ends the steps, and the policy's metrics wait here for the trainer's thread.

    Only one is open at a time.
    """

    _open: "Link | None" = None

    def __init__(self) -> None:
        self._waiting: dict[str, float] = {}
        self._first_device: object = None
        self._was_automatic = True
        self._receiver: Callable[[Figures], object] = self._receive

    def open(
        self, receiver: Callable[[Figures], object] | None = None, check_trainer: Callable[[], None] | None = None
    ) -> None:
        if not (session := current.installed()):
            return
        if Link._open:
            Link._open.close()
        Link._open, session.steps.check_trainer = self, check_trainer
        self._was_automatic, session.steps.automatic = session.steps.automatic, False
        self._receiver = receiver or self._receive
        session.metrics.add(self._receiver, is_trainers=True)

    def close(self) -> None:
        if (session := current.installed()) and Link._open is self:
            Link._open = session.steps.check_trainer = None
            session.steps.automatic = self._was_automatic
            session.metrics.remove(self._receiver)

    def take_metrics(self) -> dict[str, float]:
        """The latest of each number since the last call."""
        return {name: self._waiting.pop(name) for name in list(self._waiting)}

    def _receive(self, figures: Figures) -> None:
        device = figures.get("device")
        if self._first_device is None:
            self._first_device = device
        ending = "" if device in (None, self._first_device) else f"/device{device}"
        for name, value in figures.items():
            if name not in _NOT_METRICS and isinstance(value, int | float):
                self._waiting[name + ending] = float(value)
