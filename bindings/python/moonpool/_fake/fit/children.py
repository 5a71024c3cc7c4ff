"""Lets an engine's process leave its figures before it is ended. vLLM kills one that takes five seconds to exit."""

import contextlib
import functools
import os
import time
from multiprocessing.process import BaseProcess

from moonpool._fake import reports

_MOST_WAIT_S, _CHECK_S = 60, 0.05


def _collect_figures(child: BaseProcess) -> None:
    stem, deadline = reports.folder() / str(child.pid), time.monotonic() + _MOST_WAIT_S
    with contextlib.suppress(OSError):  # One that has not started CUDA has no pipe.
        with open(os.open(stem.with_suffix(".orders"), os.O_WRONLY | os.O_NONBLOCK), "w") as orders:
            orders.write('{"verb": "end"}\n')
        while child.is_alive() and not stem.with_suffix(".last").exists() and time.monotonic() < deadline:
            time.sleep(_CHECK_S)


@functools.cache
def install() -> None:
    terminate = BaseProcess.terminate

    @functools.wraps(terminate)
    def collect_and_terminate(self: BaseProcess) -> None:
        _collect_figures(self)
        terminate(self)

    BaseProcess.terminate = collect_and_terminate  # type: ignore[method-assign]
