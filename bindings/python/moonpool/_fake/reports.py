"""How a process reports to `moonpool fit`: it appends a line to one file in the run's folder."""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

exit_now: Callable[[int], NoReturn] = os._exit


@functools.cache
def folder() -> Path:
    """It is remembered, since a job may clear its environment."""
    return Path(os.environ["MOONPOOL_FIT_FOLDER"])


def give_up(error: Exception) -> NoReturn:
    """Or the job would run on with nobody to stop it."""
    print(f"moonpool: a process cannot report to `fit`: {error}", file=sys.stderr, flush=True)
    exit_now(1)


def number_in(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


def send(event: str, **facts: object) -> None:
    """Facts that are None are left out. lua/moonpool/fit keeps an event that it does not know in the run's `others`."""
    report = {
        "event": event,
        "pid": os.getpid(),
        "time_s": time.monotonic(),
        "machine": number_in("MOONPOOL_FAKE_MACHINE") or 0,
        "local_rank": number_in("LOCAL_RANK"),
        "world_size": number_in("WORLD_SIZE"),
    } | facts
    line = json.dumps({key: value for key, value in report.items() if value is not None}, ensure_ascii=False)
    try:
        with open(folder() / "reports", "a", encoding="utf-8", errors="replace") as reports:
            reports.write(line + "\n")
    except OSError as error:
        give_up(error)
