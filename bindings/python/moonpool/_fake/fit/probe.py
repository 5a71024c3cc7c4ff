"""A process's part in `moonpool fit`: it reports what happens, and leaves snapshots. lua/moonpool/fit decides.

All processes append their reports to one file in the run's folder, and each takes orders from a pipe of its own there.
"""

import atexit
import ctypes
import functools
import json
import multiprocessing
import os
import queue
import select
import signal
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from moonpool._census import kinds
from moonpool._fake import reports
from moonpool._fake.course import steering
from moonpool._fake.fit import cards, experiments
from moonpool._fake.guesses import reads
from moonpool._fake.ranks import own_work
from moonpool._fake.reports import send as send
from moonpool._runtime import abi, core, current, labels
from moonpool._runtime.patches import Patch
from moonpool._runtime.session import Session

_CHECK_S, _TICK_S, _RISING_TICKS = 0.05, 1, 3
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

    def __init__(self, session: Session, guide: steering.Steering) -> None:
        self._folder, self._pid, self._rank = reports.folder(), os.getpid(), _rank()
        self._world_size: int | None = None
        self._session, self._guide = session, guide
        self._lock = threading.RLock()
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()  # for steps
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()  # for passes over a loader
        self._asking = threading.Lock()
        self._phase = guide.phases.name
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
            self._pipe = open(os.open(orders, os.O_RDWR), "rb", buffering=0)
        except OSError as error:
            reports.give_up(error)
        self._report("start", script=os.path.basename(sys.argv[0]) if sys.argv else None)
        self._mark_phase()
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

        def end_and_die(number: int, _: object) -> None:
            try:
                self._end()
            finally:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

        # That is how a pool ends its workers.
        is_worker = multiprocessing.current_process().daemon and threading.current_thread() is threading.main_thread()
        if is_worker and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, end_and_die)
        torch._C._cuda_attach_out_of_memory_observer(on_oom)  # type: ignore[attr-defined]
        threading.excepthook = on_thread_error
        atexit.register(self._end)
        os._exit = end_and_exit  # That is how a forked worker ends.

    def _call(self, name: str, argument: object) -> None:
        if getattr(self._library, f"moonpool_{name}")(self._allocator, argument):
            raise OSError(os.fsdecode(self._library.moonpool_last_error()))

    def _devices(self) -> list[Any]:
        return [self._session.core.stats(device) for device in range(torch.cuda.device_count())]

    def allocated_bytes(self) -> int:
        return sum(stats.requested_bytes.all.allocated for stats in self._devices())

    def _read(self) -> dict[str, Any]:
        """Bytes that were asked for: now, at most, and in all."""
        devices = self._devices()
        keys = {"live": "current", "peak": "peak", "total": "allocated"}
        return {name: sum(getattr(d.requested_bytes.all, key) for d in devices) for name, key in keys.items()} | {
            "requests": sum(d.allocation.all.allocated for d in devices),
            "replays": self._replays,
            "has_optimizer": kinds.has_had_optimizer,
            "has_stepped": kinds.has_stepped,
            "awaits_optimizer": bool(kinds.waiting_optimizers()),
        }

    def _take_spans(self) -> list[dict[str, int]]:
        spans, peak = [], ctypes.c_size_t()
        for device, stats in enumerate(self._devices()):
            self._session.core.call("take_peak", device, ctypes.byref(peak))
            live, requests = stats.active_bytes.all.current, stats.allocation.all.allocated
            spans.append({"live": live, "peak": peak.value, "requests": requests})
        return spans

    def _report(self, event: str, **more: object) -> None:
        """It takes no lock: in an OOM, the thread that holds that may be waiting for the allocator."""
        self._rank = _rank() if self._rank is None else self._rank
        more["world_size"] = self._world_size = _world_size() or self._world_size
        more["local_ranks"] = reports.number_in("MOONPOOL_FIT_RANKS") or reports.number_in("LOCAL_WORLD_SIZE")
        more["settings"] = [f"{name}={os.environ[name]}" for name in abi.SETTINGS_VARIABLES if name in os.environ]
        more["data"] = self._guide.data_readings()
        send(event, rank=self._rank, phase=self._phase, **self._read(), **cards.readings(), **more)

    def tell(self, event: str, **facts: object) -> None:
        with self._lock:
            if not self._has_ended and os.getpid() == self._pid:
                self._report(event, spans=self._take_spans(), **facts)

    def ask(self, event: str, **facts: object) -> dict[str, Any]:
        with self._asking:
            self.tell(event, is_asking=True, **facts)
            return {} if self._has_ended else self._answers.get()

    def _mark_phase(self) -> None:
        if labels._phase is None and os.getpid() == self._pid:
            self._session.core.call("set_phase", self._phase.encode())

    def change_phase(self, name: str) -> None:
        with self._lock:
            self.tell("phase")
            self._phase = name
            self._mark_phase()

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
        if not self._steps:
            own_work.look(sys._getframe())
        outlook = self._guide.end_step()
        with self._lock:
            self._steps += 1
            if self._steps <= 4 or self._steps.bit_count() == 1 or self._guide.has_begun:
                self._save_step()  # A peak that keeps rising is saved seldom.
            self._is_between_steps = True
            self.tell("step", outlook=outlook)
        order = self._orders.get()
        self._is_between_steps = False
        self._guide.obey(order)

    def _take_order(self) -> None:
        orders = select.poll()
        orders.register(self._pipe, select.POLLIN)
        order = json.loads(self._pipe.readline()) if orders.poll(_CHECK_S * 1000) else None
        if order and order["verb"] == "end":
            self._end()
        elif order and order["verb"] == "pass":
            self._answers.put(order["answer"])
        elif order:
            self._orders.put(order)

    def _serve(self) -> None:
        keepers = [PeakKeeper() for _ in range(torch.cuda.device_count())]
        ticked, reading, steps, rises = time.monotonic(), self._read(), 0, 0
        while True:
            self._take_order()
            with self._lock:
                if self._has_ended:
                    continue
                for device, (keeper, stats) in enumerate(zip(keepers, self._devices(), strict=True)):
                    if keeper.is_due(stats.max_live_bytes, stats.allocation.all.allocated):
                        self._save(f"peak{device}")
                if time.monotonic() >= ticked + _TICK_S:
                    ticked, before, reading = time.monotonic(), reading, self._read()
                    rises = rises + 1 if reading["peak"] > before["peak"] and steps == self._steps else 0
                    steps = self._steps
                    if reading != before or self._has_run_out:
                        self._has_run_out = False
                        self.tell("tick", turns=self._guide.turns() if rises >= _RISING_TICKS else None)

    def _end(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._has_ended:
                return
            if self._is_between_steps:
                self._save_step()
            self._save("last")
            own_work.look()
            spans = self._take_spans()
            self._has_ended = True
            # A thread's error has ended the job's work if nothing has been allocated since.
            error, total = self._thread_error
            error = getattr(sys, "last_value", error if total == self._read()["total"] else None)
            self._report("end", spans=spans, **_described(error))


@functools.cache
def install() -> None:
    session, guide, pid = current.install(), steering.Steering(), os.getpid()
    told_s = 0.0

    def on_start() -> None:
        guide.phases.link = probe = Probe(session, guide)
        session.on_step.append(probe.after_step)
        reads.watch(lambda guess: send("guess", guess=guess))

    def after_optimizer() -> None:
        nonlocal told_s
        if not session.core.started and time.monotonic() > told_s + _TICK_S:
            told_s = time.monotonic()
            send("cpu_step")

    def at_exit() -> None:
        """A shell's pipe hides the status of a script that fails before it starts CUDA. One in -c is only asking."""
        if not session.core.started and os.getpid() == pid and hasattr(sys, "last_value") and sys.argv[:1] != ["-c"]:
            send("crash", **_described(sys.last_value))

    def after_fork() -> None:
        if not session.core.started:  # Otherwise the child cannot use CUDA.
            send("import")

    send("import")
    os.register_at_fork(after_in_child=after_fork)
    cards.watch()
    session.census.watch_calls(experiments.start())
    guide.watch()
    register_optimizer_step_post_hook(_disable_dynamo(lambda *_: after_optimizer()))
    session.on_start.append(on_start)
    atexit.register(at_exit)
