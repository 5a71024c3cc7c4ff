"""A callback for MosaicML's Composer."""

import re
from typing import Any

from composer.callbacks import MemoryMonitor
from composer.core import Callback, State
from composer.loggers import Logger

import moonpool
from moonpool._integrations import trainers

__all__ = ["MoonpoolCallback"]

_MONITORS_OWN = re.compile("memory/((current|peak)_(allocated|active|inactive|reserved)_mem|alloc_retries)")


class MoonpoolCallback(Callback):
    """Gives moonpool the run's name and its training time, ends a step with each batch, and logs the policy's metrics.

    It does nothing where moonpool is not installed.
    """

    def __init__(self) -> None:
        self._link = trainers.Link()
        self._metrics: list[dict[str, Any]] = []

    def init(self, state: State, logger: Logger) -> None:
        trainers.name_run(state.run_name)
        self._link.open(self._metrics.append)

    def fit_start(self, state: State, logger: Logger) -> None:
        self.init(state, logger)  # Another trainer may have been made since.
        self._set_progress(state)

    def epoch_start(self, state: State, logger: Logger) -> None:
        self._set_progress(state)

    def batch_end(self, state: State, logger: Logger) -> None:
        self._set_progress(state)
        moonpool.step()
        has_monitor = any(isinstance(callback, MemoryMonitor) for callback in state.callbacks)
        while self._metrics:
            figures = self._metrics.pop(0)
            logger.log_metrics({k: v for k, v in figures.items() if not (has_monitor and _MONITORS_OWN.fullmatch(k))})

    def close(self, state: State, logger: Logger) -> None:
        self._link.close()

    def _set_progress(self, state: State) -> None:
        times = {name: getattr(state.timestamp, name) for name in trainers.PROGRESS_NAMES}
        trainers.set_progress(**{n: t.total_seconds() if n.endswith("_wct") else int(t) for n, t in times.items()})
