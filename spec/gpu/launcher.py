"""Starts the bundle's processes: each under its allocator, with a log of its own and a time limit."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from processes import SIGNALS, Forked, Process, Program, Server

HERE = Path(__file__).resolve().parent
NATIVE = HERE / "wheel/moonpool/_native"
PROGRAM = NATIVE / "bin/moonpool"
CASES = HERE / "cuda_cases"
PROBE = HERE / "driver_probe"

EXIT_SKIPPED = 77
NO_TIME = "it did not start, since the bundle's time was spent"
START_S = 120  # for a cold disk, and the compiler
CLOSING_S = sum(SIGNALS.values()) + 1  # to end the last job, and write the tables

SETTINGS = {
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "moonpool, plain": "expandable_segments:False",
}


@dataclass
class Outcome:
    problem: str = ""
    status: int | None = None
    output: str = ""
    seconds: float = 0
    rows: list[dict[str, str]] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


def fake_variables(size: str, environment: dict[str, str], loud: bool = True) -> dict[str, str]:
    """Those that `moonpool run --fake` sets for the fake GPU, which PyTorch's own allocators need too."""
    words = [str(PROGRAM), "run", "--fake", size, "--", "env", "-0"]
    output = subprocess.check_output(words, env=environment, stderr=None if loud else subprocess.DEVNULL, timeout=30)
    pairs = (entry.split("=", 1) for entry in os.fsdecode(output).split("\0") if entry)
    return {name: value for name, value in pairs if name.startswith(("MOONPOOL_FAKE_", "MOONPOOL_HOST_", "LD_"))}


def telling_line(output: str) -> str:
    """The last exception, or where Python was when a signal came, or else the last line."""
    errors = re.findall(r"^(?:\[rank\d+\]: )?[\w.]+Error\b.*", output, re.MULTILINE)
    places = re.findall(r"^Current thread .*\n +(.*)", output, re.MULTILINE)
    line: str = (errors or places or output.strip().splitlines() or ["no output"])[-1]
    return line[:300]


class Launcher:
    def __init__(self, out: Path, fake: str | None, quick: bool, budget_s: float) -> None:
        self.deadline = time.monotonic() + budget_s - CLOSING_S
        self.out, self.fake, self.quick = out, fake, quick
        self.servers: dict[str, Server] = {}
        self.broken: dict[str, str] = {}  # why an allocator's server did not start
        (out / "logs").mkdir(parents=True, exist_ok=True)
        for program in PROGRAM, CASES, PROBE:
            if not os.access(program, os.X_OK):  # Some ways of copying a folder lose the mode.
                program.chmod(0o755)
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("MOONPOOL_", "PYTORCH_"))
        }
        if fake:
            self.environment |= fake_variables(fake, self.environment)

    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def close(self) -> None:
        for server in self.servers.values():
            server.process.kill()  # It has no job, and nothing to save.

    def _log(self, job: str) -> Path:
        return self.out / "logs" / (re.sub(r"\W+", "-", job) + ".log")

    def _run(self, log: Path, start: Callable[[], Process], limit_s: float) -> Outcome:
        limit_s, began = min(limit_s, self.left_s()), time.monotonic()
        if limit_s < 1:
            return Outcome(NO_TIME)
        try:
            process = start()
        except OSError as error:
            return Outcome(f"it did not start: {error}")
        try:
            status = process.wait(limit_s)
        finally:
            process.end()
        outcome = Outcome("", status, log.read_text(errors="replace"), time.monotonic() - began)
        if status != 0:
            how = f"no end in {limit_s:.0f} s" if status is None else f"exit status {status}"
            outcome.problem = f"{how}: {telling_line(outcome.output)}; see logs/{log.name}"
        return outcome

    def program(self, job: str, words: list[str], variables: dict[str, str], limit_s: float) -> Outcome:
        log = self._log(job)
        return self._run(log, lambda: Program(words, self.environment | variables, log), limit_s)

    def prepare(self, allocator: str) -> Server:
        """Starts this allocator's server, and does not wait for it."""
        if allocator not in self.servers:
            words, variables = [sys.executable, str(HERE / "job.py")], {"PYTHONFAULTHANDLER": "1"}
            if allocator.startswith("moonpool"):
                words = [str(PROGRAM), "run", "--", *words]
            if allocator in SETTINGS:
                variables["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[allocator]
            self.servers[allocator] = Server(words, self.environment | variables, self._log(f"server: {allocator}"))
        return self.servers[allocator]

    def _await_server(self, allocator: str) -> str:
        """Says what is wrong, if anything."""
        if self.left_s() < 1:
            return NO_TIME
        if allocator not in self.broken:
            server, limit_s = self.prepare(allocator), min(START_S, self.left_s())
            if not server.is_ready(limit_s):
                self.servers.pop(allocator).end()
                line = telling_line(server.log.read_text(errors="replace"))
                self.broken[allocator] = (
                    f"PyTorch did not load, given {limit_s:.0f} s: {line}; see logs/{server.log.name}"
                )
        return self.broken.get(allocator, "")

    def python(self, job: str, allocator: str, function: str, limit_s: float, **more: Any) -> Outcome:
        """The job finds `more` in kit.ORDER."""
        if problem := self._await_server(allocator):
            return Outcome(problem)
        server, log = self.servers[allocator], self._log(job)
        report = log.with_suffix(".jsonl")
        report.write_text("")
        order = {"allocator": allocator, "fake": bool(self.fake), "quick": self.quick, "report": str(report), **more}
        variables = {
            "BUNDLE_ORDER": json.dumps(order),
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # Without it cuBLAS is not deterministic.
            "MOONPOOL_FAKE_BACKED": str(int(more.get("backed", False))),
            "MOONPOOL_FAKE_LAG": "30",  # Like a real GPU, the fake then runs behind the host.
            "MOONPOOL_FAKE_STRICT": "1",
            "MOONPOOL_OUT": str(self.out / "snapshots" / report.stem),
            **more.get("variables", {}),
        }
        outcome = self._run(log, lambda: Forked(server, function, variables, log, min(10, self.left_s())), limit_s)
        if not server.idle:  # The driver holds its child, or it has died itself. The next job gets another.
            self.servers.pop(allocator).end()
        for line in report.read_text().split("\n")[:-1]:  # A killed job may leave half a line.
            entry = json.loads(line)
            outcome.rows += [entry] if "claim" in entry else []
            outcome.figures |= entry.get("figures", {})
        report.unlink()
        return outcome

    def case(self, job: str, policy: str, *sentence: str) -> Outcome:
        """With no sentence, the program lists its cases."""
        search = ":".join(filter(None, [str(NATIVE / "lib"), self.environment.get("LD_LIBRARY_PATH")]))
        variables = {"LD_LIBRARY_PATH": search, "MOONPOOL_POLICY": policy, "MOONPOOL_OUT": "none"}
        outcome = self.program(job, [str(CASES), *sentence], variables | {"MOONPOOL_FAKE_DEVICES": "2"}, 20)
        if not outcome.problem:
            self._log(job).unlink()
        return outcome
