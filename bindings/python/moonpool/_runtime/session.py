"""The allocator once it is installed. CUDA starts later, and what the job says before that waits for it."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_post_hook

from moonpool._census import kinds, workspaces
from moonpool._census.steps import StepCounter
from moonpool._runtime import abi, captures, compiler, garbage, patches, plain, sharing
from moonpool._runtime.census_taker import CensusTaker
from moonpool._runtime.core import CensusFunction, Core, GarbageFunction, flatten
from moonpool._runtime.errors import Error
from moonpool._runtime.metrics import Metrics
from moonpool._runtime.on_demand import Integrations

_PATH_MAX = 4096
_TOO_LATE = "it must be installed before CUDA starts. Call moonpool.install() first, or use `moonpool run`."
_REPLACED = (
    "the job has put another allocator in moonpool's place. Leave out change_current_allocator(), or give that "
    "allocator to a torch.cuda.MemPool."
)


class Session:
    def __init__(self) -> None:
        if torch.version.cuda is None:
            raise Error(f"PyTorch {torch.__version__} was built without CUDA, so it has no allocator to replace.")
        if torch.cuda.is_initialized():
            raise Error(_TOO_LATE)
        patches.check()
        self.core = Core(compiler.library())
        if not self.core.shim.moonpool_torch_install():
            raise Error(_TOO_LATE)
        sharing.install()
        os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")  # NCCL's own default is 1; see plain.py.

        self.steps = StepCounter(self._end_step)
        self.metrics = Metrics(self.call_or_defer)
        self.on_start: list[Callable[[], None]] = []
        self.on_step: list[Callable[[], None]] = []
        self.on_shortage: Callable[[int, int], object] | None = None
        self._deferred: dict[str, tuple[object, ...]] = {}
        self._forked = False

        # The core may call these at any time, so they last as long as the process.
        self._reclaim = abi.moonpool_reclaim_fn(self._receive_shortage)
        self._collect_garbage = GarbageFunction(garbage.Collector(self.core).collect)
        self.core.shim.moonpool_torch_set_garbage_collector(self._collect_garbage)

        self.census = CensusTaker(self.core)
        self._take_census = CensusFunction(self.census.take)
        self.core.shim.moonpool_torch_set_census_taker(self._take_census)
        self._is_workspace = ctypes.CFUNCTYPE(ctypes.c_int)(workspaces.is_being_requested)
        self.core.shim.moonpool_torch_set_workspace_test(self._is_workspace)

        self.plain = plain.Watcher(self.core.shim.moonpool_torch_need_plain)
        self.integrations = Integrations(self)
        captures.watch(self.core.shim, lambda: self._check_neighbours(plain.Plain.GRAPH_POOLS))

        # torch.compile must not trace it. The wrapper takes only a plain function.
        register_optimizer_step_post_hook(_disable_dynamo(lambda *args: self._after_optimizer(args[0])))
        torch.cuda._lazy_call(self._on_start)
        os.register_at_fork(after_in_child=self._on_fork)
        atexit.register(self._on_exit)

    @property
    def running(self) -> bool:
        """False in a child that was forked after CUDA started, such as a DataLoader's worker."""
        return self.core.started and not self._forked

    @property
    def can_start(self) -> bool:
        # Asking whether CUDA is available is enough to spoil it for a forked child.
        return self.running or (not torch.cuda._is_in_bad_fork() and torch.cuda.is_available())

    def set_on_shortage(self, callback: Callable[[int, int], object] | None) -> None:
        """The core gets a callback only while the job has one, since a call takes the GIL."""
        self.on_shortage = callback
        self.core.shim.moonpool_torch_set_reclaim(None if callback is None else self._reclaim)

    def call_or_defer(self, name: str, *arguments: object) -> None:
        if self.running:
            self.core.call(name, *arguments)
        else:
            self._deferred[name] = arguments

    def stats(self, device: torch.device | str | int | None) -> dict[str, int]:
        return dict(flatten(self.core.stats(torch.cuda._utils._get_device_index(device, optional=True))))

    def save_snapshot(self, path: str) -> None:
        self.census.take()
        self.core.call("save_snapshot", os.fsencode(path))

    def save_named_snapshot(self, name: str | os.PathLike[str]) -> str:
        written = ctypes.create_string_buffer(_PATH_MAX)
        self.census.take()
        self.core.call("save_named_snapshot", os.fsencode(name), written)
        return os.fsdecode(written.value)

    def _check_neighbours(self, at_least: plain.Plain) -> None:
        self.integrations.load()
        self.plain.check(at_least)

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        kinds.note_step(optimizer)
        self.steps.after_optimizer(optimizer)

    def _end_step(self) -> None:
        if self.running:
            self.census.before_step_ends()
            for listener in self.on_step:
                listener()
            self.core.call("step")

    def _receive_shortage(self, _: object, device: int, wanted_bytes: int) -> None:
        if (callback := self.on_shortage) is not None:
            callback(device, wanted_bytes)

    def _on_start(self) -> None:
        if not self.core.started:
            raise Error(_REPLACED)
        self._check_neighbours(plain.Plain.EVERYTHING)
        for name, arguments in self._deferred.items():
            self.core.call(name, *arguments)
        for listener in self.on_start:
            listener()
        if "MOONPOOL_LAUNCH" in os.environ and os.environ.get("LOCAL_RANK", "0") == "0":
            policy = os.environ.get("MOONPOOL_POLICY") or "default"
            print(f"moonpool: PyTorch {torch.__version__} runs under the policy {policy}", file=sys.stderr, flush=True)

    def _on_fork(self) -> None:
        self._forked = self.core.started

    def _on_exit(self) -> None:
        """The core outlives the interpreter, and must not call into it then."""
        self.core.shim.moonpool_torch_stop_stacks()
        self.core.shim.moonpool_torch_set_garbage_collector(None)
        self.core.shim.moonpool_torch_set_census_taker(None)
        self.core.shim.moonpool_torch_set_workspace_test(None)
        self.set_on_shortage(None)
        self.metrics.clear(keep_trainers=False)
