"""A process's part in `moonpool fit`: it reports what happens, and leaves snapshots. lua/moonpool/fit decides.

All processes append their reports to one file in the run's folder, and each takes orders from a pipe of its own there.
"""

import atexit
import ctypes
import functools
import os
import select
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch

from moonpool._census import kinds
from moonpool._fake import cards, guesses, reports
from moonpool._fake.reports import send as send
from moonpool._runtime import abi, core, current
from moonpool._runtime.patches import Patch
from moonpool._runtime.session import Session

_GO_ON, _END = b"g", b"e"
_CHECK_S, _TICK_S = 0.05, 1
# NCCL's watchdog holds finished work, and so its tensors, until it next looks. A step here is too short for that.
_WATCHDOG_S = 0.2
_TRACEBACK_CHARS = 8000

_RING_EVENTS, _HISTORY_BYTES = 1_000_000, 256 << 20
_REQUESTS_TO_KEEP = _RING_EVENTS // 6  # A request and its free take two events, or four beside another stream.

_REPLAY = Patch("torch.cuda.CUDAGraph.replay", "self", "see the work of a job that only replays graphs")


def _described(error: BaseException | None) -> dict[str, object]:
    if error is None:
        return {}
    text = "".join(traceback.format_exception(error))
    return {"traceback": text[-_TRACEBACK_CHARS:], "is_oom": "OutOfMemoryError" in text}


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return reports.number_in("RANK")


def _world_size() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return reports.number_in("WORLD_SIZE")


class PeakKeeper:
    """Tells when a device's highest peak so far has to be saved, since the ring would lose it."""

    def __init__(self) -> None:
        self._peak, self._requests = 0, 0
        self._requests_since: int | None = None

    def is_due(self, peak_bytes: int, requests: int) -> bool:
        new = requests - self._requests if requests >= self._requests else requests  # A job may reset the count.
        self._requests = requests
        if peak_bytes > self._peak:
            self._peak, self._requests_since = peak_bytes, 0
        if self._requests_since is None:
            return False
        self._requests_since += new
        if self._requests_since < _REQUESTS_TO_KEEP:
            return False
        self._requests_since = None
        return True


class Probe:
    """Made when CUDA starts."""

    def __init__(self, session: Session) -> None:
        self._folder, self._pid, self._rank = reports.folder(), os.getpid(), _rank()
        self._world_size: int | None = None
        self._session = session
        self._lock = threading.RLock()
        self._go_on = threading.Semaphore(0)
        self._steps, self._replays, self._peak_saved = 0, 0, 0
        self._has_ended = self._is_between_steps = self._has_run_out = False
        self._thread_error: tuple[BaseException | None, object] = None, None

        # Its calls keep the GIL, so that the job stands still while a snapshot is written.
        self._library, self._allocator = core.load(ctypes.PyDLL), session.core.address
        history = core.sized(abi.moonpool_history, max_entries=_RING_EVENTS, max_bytes=_HISTORY_BYTES)
        history.stacks = abi.MOONPOOL_STACKS_ALLOC
        try:
            self._call("set_history", history)
            os.mkfifo(orders := self._folder / f"{self._pid}.orders")
            self._orders = os.open(orders, os.O_RDWR)
        except OSError as error:
            reports.give_up(error)
        self._report("start", script=os.path.basename(sys.argv[0]) if sys.argv else None)
        self._watch_job()
        threading.Thread(target=self._serve, name="moonpool fit", daemon=True).start()

    def _watch_job(self) -> None:
        replay, show_error = _REPLAY.original(), threading.excepthook

        @_REPLAY.replace
        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self._replays += 1
            replay(graph)

        def on_thread_error(raised: threading.ExceptHookArgs) -> None:
            is_awaited = raised.thread and not raised.thread.daemon and raised.exc_type is not SystemExit
            if is_awaited and os.getpid() == self._pid:
                self._thread_error = raised.exc_value, self._read()["total"]
            show_error(raised)

        def on_oom(*_: int) -> None:
            self._has_run_out = True
            self._report("oom")

        def end_and_exit(status: int) -> NoReturn:
            try:
                self._end()
            finally:
                reports.exit_now(status)

        torch._C._cuda_attach_out_of_memory_observer(on_oom)  # type: ignore[attr-defined]
        threading.excepthook = on_thread_error
        atexit.register(self._end)
        os._exit = end_and_exit  # That is how a forked worker ends.

    def _call(self, name: str, argument: object) -> None:
        if getattr(self._library, f"moonpool_{name}")(self._allocator, argument):
            raise OSError(os.fsdecode(self._library.moonpool_last_error()))

    def _devices(self) -> list[dict[str, int]]:
        return [self._session.stats(device) for device in range(torch.cuda.device_count())]

    def _read(self) -> dict[str, Any]:
        """Bytes that were asked for: now, at most, and in all."""
        devices = self._devices()
        keys = {"live": "current", "peak": "peak", "total": "allocated"}
        return {name: sum(d[f"requested_bytes.all.{key}"] for d in devices) for name, key in keys.items()} | {
            "requests": sum(d["allocation.all.allocated"] for d in devices),
            "replays": self._replays,
            "has_optimizer": kinds.has_had_optimizer,
            "has_stepped": kinds.has_stepped,
            "awaits_optimizer": bool(kinds.waiting_optimizers()),
        }

    def _report(self, event: str, **more: object) -> None:
        """It takes no lock: in an OOM, the thread that holds that may be waiting for the allocator."""
        self._rank = _rank() if self._rank is None else self._rank
        more["world_size"] = self._world_size = _world_size() or self._world_size
        more["local_ranks"] = reports.number_in("MOONPOOL_FIT_RANKS") or reports.number_in("LOCAL_WORLD_SIZE")
        more["settings"] = [f"{name}={os.environ[name]}" for name in abi.SETTINGS_VARIABLES if name in os.environ]
        send(event, rank=self._rank, **self._read(), **cards.readings(), **more)

    def _save(self, name: str) -> None:
        self._session.census.take()
        try:
            self._call("save_snapshot", os.fsencode(self._folder / f"{self._pid}.{name}"))
        except OSError as error:
            reports.give_up(error)

    def _save_step(self) -> None:
        """Kinds are surest while the step of the peak has its gradients."""
        if (peak := self._read()["peak"]) > self._peak_saved:
            self._peak_saved = peak
            self._save("step")

    def after_step(self) -> None:
        if self._rank is not None:
            time.sleep(_WATCHDOG_S)
        with self._lock:
            self._steps += 1
            if self._steps <= 4 or self._steps.bit_count() == 1:  # A peak that keeps rising is saved seldom.
                self._save_step()
            self._is_between_steps = True
            self._report("step")
        self._go_on.acquire()
        self._is_between_steps = False

    def _serve(self) -> None:
        keepers = [PeakKeeper() for _ in range(torch.cuda.device_count())]
        ticked, reading = time.monotonic(), self._read()
        while True:
            order = os.read(self._orders, 1) if self._has_order() else None
            if order == _GO_ON:
                self._go_on.release()
            elif order == _END:
                self._end()
            with self._lock:
                if self._has_ended:
                    continue
                devices = enumerate(zip(keepers, self._devices(), strict=True))
                for device, (keeper, stats) in devices:
                    if keeper.is_due(stats["max_live_bytes"], stats["allocation.all.allocated"]):
                        self._save(f"peak{device}")
                if time.monotonic() >= ticked + _TICK_S:
                    ticked, before, reading = time.monotonic(), reading, self._read()
                    if reading != before or self._has_run_out:
                        self._has_run_out = False
                        self._report("tick")

    def _has_order(self) -> bool:
        orders = select.poll()
        orders.register(self._orders, select.POLLIN)
        return bool(orders.poll(_CHECK_S * 1000))

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._has_ended:
                return
            if self._is_between_steps:
                self._save_step()
            self._save("last")
            self._has_ended = True
            # A thread's error has ended the job's work if nothing has been allocated since.
            error, total = self._thread_error
            error = getattr(sys, "last_value", error if total == self._read()["total"] else None)
            self._report("end", **_described(error))


@functools.cache
def install() -> None:
    session, pid = current.install(), os.getpid()

    def on_start() -> None:
        session.on_step.append(Probe(session).after_step)
        guesses.watch(lambda guess: send("guess", guess=guess))

    def at_exit() -> None:
        """A shell's pipe hides the status of a script that fails before it starts CUDA. One in -c is only asking."""
        if not session.core.started and os.getpid() == pid and hasattr(sys, "last_value") and sys.argv[:1] != ["-c"]:
            send("crash", **_described(sys.last_value))

    cards.watch()
    session.on_start.append(on_start)
    atexit.register(at_exit)
