"""A process's part in `moonpool fit`: it says when its peak has settled, and leaves snapshots.

All processes append their states to one file in the run's folder, and leave their last snapshots once a file named
`stop` appears there. lua/moonpool/fit/job.lua is the other side.
"""

import atexit
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch

import moonpool
from moonpool import _kinds
from moonpool._activity import Activity
from moonpool._settling import Reading, Settling

_CHECK_S, _LOOK_S = 0.05, 1
_PATIENCE_S, _RECOVERY_S = 30, 10
# NCCL's watchdog holds finished work, and so its tensors, until it next looks. A step here is too short for that.
_WATCHDOG_S = 0.2
_MOST_OOMS = 20
_SETTINGS = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def _read() -> Reading:
    devices = [moonpool.stats(device) for device in range(torch.cuda.device_count())]
    live, peak, total = (
        sum(d[f"requested_bytes.all.{key}"] for d in devices) for key in ("current", "peak", "allocated")
    )
    return Reading(live, peak, total)


class Probe:
    """Made when CUDA starts."""

    def __init__(self, folder: Path, steps: int | None) -> None:
        self._folder, self._pid, self._rank = folder, os.getpid(), _rank()
        self._settling = Settling(steps)
        self._lock = threading.RLock()
        self._activity = Activity()
        self._ooms, self._step_of_oom, self._total_at_oom, self._time_of_oom = 0, -1, 0, 0.0
        self._has_ended, self._waits = False, True
        self._peak_saved = 0
        self._states = os.open(folder / "states", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._peers_read = 0
        self._peers: dict[int, dict[str, Any]] = {}
        self._publish()

        torch._C._cuda_attach_out_of_memory_observer(self._on_oom)  # type: ignore[attr-defined]
        atexit.register(self._end)
        self._exit: Callable[[int], NoReturn] = os._exit
        os._exit = self._end_and_exit  # That is how a forked worker ends.
        threading.Thread(target=self._watch, name="moonpool fit", daemon=True).start()

    @property
    def _is_out_of_memory(self) -> bool:
        """A job has recovered if a step has ended since; or, with none to wait for, if it has gone on allocating."""
        if self._step_of_oom != self._settling.steps:
            return False
        is_past = self._has_ended and not self._settling.outcome or time.monotonic() > self._time_of_oom + _RECOVERY_S
        return not is_past or bool(_kinds.waiting_optimizers()) or _read().total == self._total_at_oom

    def _publish(self) -> None:
        self._rank = _rank() if self._rank is None else self._rank
        local_ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
        state = {
            "pid": self._pid,
            "rank": self._rank,
            "local_ranks": int(local_ranks) if local_ranks.isdecimal() else None,
            "steps": self._settling.steps,
            "outcome": self._settling.outcome,
            "growth_bytes": self._settling.growth_bytes,
            "steps_differ": self._settling.steps_differ,
            "ooms": self._ooms,
            "out_of_memory": self._is_out_of_memory,
            "ended": self._has_ended,
            "awaits_optimizer": bool(_kinds.waiting_optimizers()),
            "settings": [f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ],
        }
        os.write(self._states, json.dumps({k: v for k, v in state.items() if v is not None}).encode() + b"\n")

    def _on_oom(self, *_: int) -> None:
        # No lock: the watcher may hold it while it waits for the allocator.
        self._ooms += 1
        self._step_of_oom, self._total_at_oom, self._time_of_oom = self._settling.steps, _read().total, time.monotonic()
        self._publish()

    def after_step(self) -> None:
        if self._rank is not None:
            time.sleep(_WATCHDOG_S)
        with self._lock:
            reading = _read()
            self._settling.add_step(reading, self._is_out_of_memory or bool(_kinds.waiting_optimizers()))
            # Kinds are surest while the step of the peak has its gradients. A peak that keeps rising is saved seldom.
            steps = self._settling.steps
            if reading.peak > self._peak_saved and (steps <= 4 or steps.bit_count() == 1 or self._settling.outcome):
                self._peak_saved = reading.peak
                self._save("step")
            self._publish()
        if self._settling.outcome and self._waits:
            self._await_peers()

    def _save(self, name: str) -> None:
        saving = self._folder / f"{self._pid}.saving"
        moonpool.snapshot(saving)
        saving.replace(self._folder / f"{self._pid}.{name}")

    def _peer_goes_on(self) -> bool:
        with open(self._folder / "states", "rb") as states:
            states.seek(self._peers_read)
            lines = [line for line in states if line.endswith(b"\n")]
        self._peers_read += sum(map(len, lines))
        self._peers |= {state["pid"]: state for state in map(json.loads, lines)}
        unsettled = [state for state in self._peers.values() if "outcome" not in state and not state["ended"]]
        return any(state["steps"] >= self._settling.steps for state in unsettled)

    def _await_peers(self) -> None:
        """The job goes no further than it must, since what comes next may be a checkpoint."""
        deadline = time.monotonic() + _PATIENCE_S
        while (self._folder / "stop").exists() or not self._peer_goes_on():
            if time.monotonic() > deadline and not (self._folder / "stop").exists():
                self._waits = False  # A peer that is behind may be waiting for this process.
                return
            time.sleep(_CHECK_S)

    def _watch(self) -> None:
        looked = time.monotonic()
        while not (self._folder / "stop").exists():
            time.sleep(_CHECK_S)
            if time.monotonic() >= looked + _LOOK_S:
                looked = time.monotonic()
                self._look()
        self._end()

    def _look(self) -> None:
        with self._lock:
            if self._has_ended or self._settling.outcome:
                return
            reading = _read()
            activity = self._activity.since(_LOOK_S, reading.total)
            # An optimiser's state is yet to come, unless the job only goes on running out.
            is_stuck = self._is_out_of_memory and self._ooms > _MOST_OOMS
            if is_stuck or not _kinds.waiting_optimizers() or self._settling.steps > 1:
                self._settling.add_time(reading.peak, _LOOK_S, activity)
            self._publish()

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._has_ended:
                self._save("last")
                self._has_ended = True
                self._publish()

    def _end_and_exit(self, status: int) -> NoReturn:
        try:
            self._end()
        finally:
            self._exit(status)


def start() -> Probe | None:
    """None unless the process runs under `moonpool fit`."""
    folder, steps = os.environ.get("MOONPOOL_FIT_FOLDER"), os.environ.get("MOONPOOL_FIT_STEPS")
    return Probe(Path(folder), int(steps) if steps else None) if folder else None
