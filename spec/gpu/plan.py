"""What the bundle runs, in order, and how one allocator's results are held against another's."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import driver_checks
from launcher import EXIT_SKIPPED, Launcher
from results import NO_VALUES, Results

LARGE_PAGES = {"MOONPOOL_POLICY": "default:page=20MiB"}  # for a check that counts on them, on any card
CHECKS = [
    "stream_checks.reuse_when_idle",
    "stream_checks.reuse_under_pressure",
    "stream_checks.record_stream",
    "graph_checks.replay",
    "stream_checks.churn",
    "memory_checks.out_of_memory",
    "memory_checks.empty_cache",
]
PAST_THE_CARD = "seam full_card spill sleep sleep_speed"
# Those whose sizes vary most go first.
WORKLOADS = "varied_length experts graph_net generation serving sharded offloading checkpointed resnet fixed_length"
ON_A_TIGHT_CARD = "varied_length experts graph_net"
TOLERANCE = 0.02  # Atomic sums make a workload's numbers vary from run to run.

Stage = tuple[str, Callable[[], object]]


class Plan:
    def __init__(self, options: argparse.Namespace, launcher: Launcher, results: Results) -> None:
        self.options, self.launcher, self.results = options, launcher, results

    def essentials(self) -> list[Stage]:
        """The most telling go first, since the time may run out."""
        checks = [self.job(function.split(".")[1], "moonpool", function, 40) for function in CHECKS]
        card_mib = self.figure("machine", "MiB")
        return [
            self.job("stitching", "moonpool", "memory_checks.stitching", 40, variables=LARGE_PAGES),
            ("answers", partial(driver_checks.answers, self.launcher, self.results, card_mib)),
            *checks,
            ("gpt", partial(self.repeatable, "gpt", "training.gpt")),
            self.job("sharing: mapped", "moonpool", "sharing_checks.mapped", 60, backed=True),
            *(self.job(name, "moonpool", f"past_the_card.{name}", 60) for name in PAST_THE_CARD.split()),
            self.job("sharing: spilled", "moonpool", "sharing_checks.spilled", 60, backed=True),
            ("neighbours", self.neighbours),
            ("ranks", self.ranks),
            ("costs", partial(driver_checks.costs, self.launcher, self.results)),
            ("C: default", partial(self.cases_in_c, "default")),
            *((name, partial(self.workload, name)) for name in WORKLOADS.split()),
            self.job("sharing: plain", "moonpool, plain", "sharing_checks.plain", 60, backed=True),
        ]

    def extras(self) -> list[tuple[Stage, float]]:
        """Each runs only if this many seconds are left."""
        tight = [(f"{name}: tight card", partial(self.on_a_tight_card, name)) for name in ON_A_TIGHT_CARD.split()]
        if self.options.quick:
            return [(tight[0], 20)]
        return [
            *((stage, 20) for stage in tight),
            (self.job("reduce_overhead", "moonpool", "graph_checks.reduce_overhead", 120), 60),
            *((self.workload_job(name, "expandable"), 20) for name in WORKLOADS.split()),
            (("conv_net", partial(self.repeatable, "conv_net", "training.conv_net")), 40),
            (("C: pytorch", partial(self.cases_in_c, "pytorch")), 40),
            *((stage, 20) for model in ("gpt", "conv_net") for stage in self.other_allocators(model)),
        ]

    def run(self) -> None:
        for allocator in "native", "moonpool":
            self.launcher.prepare(allocator)
        if not self.python("machine", "native", "first_checks.machine", 60):
            return  # With no GPU there is one thing to say.
        self.python("install", "moonpool", "first_checks.install", 60)
        for (name, run), needed_s in [*((stage, 0) for stage in self.essentials()), *self.extras()]:
            if self.options.only and not any(word in name for word in self.options.only):
                continue
            if self.launcher.left_s() >= max(1, needed_s):
                run()
            else:
                self.results.add(name, "skipped" if needed_s else "failed", "it runs", "the bundle's time was spent")

    # ---- Jobs ----

    def python(self, job: str, allocator: str, function: str, limit_s: float, **more: Any) -> bool:
        outcome = self.launcher.python(job, allocator, function, limit_s, **more)
        if allocator == "cudaMallocAsync" and outcome.problem and "the fake GPU lacks" in outcome.output:
            self.results.add(job, "skipped", "it trains", "the fake GPU lacks this allocator")
            return False
        return self.results.record(job, outcome)

    def job(self, name: str, allocator: str, function: str, limit_s: float, **more: Any) -> Stage:
        return name, partial(self.python, name, allocator, function, limit_s, **more)

    def figure(self, job: str, key: str) -> Any:
        return self.results.figures.get(job, {}).get(key)

    def other_allocators(self, model: str) -> list[Stage]:
        return [self.job(f"{model}: {a}", a, f"training.{model}", 40) for a in ("expandable", "cudaMallocAsync")]

    def repeatable(self, model: str, function: str) -> None:
        for name in "moonpool", "native", "native again":
            self.python(f"{model}: {name}", name.split()[0], function, 40)
        ours, native, again = (
            self.figure(f"{model}: {name}", "bits") for name in ("moonpool", "native", "native again")
        )
        self.compare_bits(model, "native repeats its own losses, bit for bit", native, again)
        if native and again and native != again and not self.options.fake:
            self.results.add(model, "skipped", "moonpool's losses equal native's", "native does not repeat its own")
        else:
            self.compare_bits(model, "moonpool's losses equal native's", native, ours)

    def neighbours(self) -> None:
        with tempfile.TemporaryDirectory() as sockets:  # No other job of the user's is asked.
            variables = {"MOONPOOL_POLICY": "share:wait=5", "MOONPOOL_SOCKETS": sockets}
            self.python("neighbours", "moonpool", "neighbour_checks.share", 90, variables=variables)

    def ranks(self) -> None:
        for allocator in ["moonpool"] if self.options.quick else ["moonpool", "native"]:
            self.python(f"ranks: {allocator}", allocator, "rank_checks.ranks", 60, backed=True)
        native, ours = (self.figure(f"ranks: {name}", "bits") for name in ("native", "moonpool"))
        self.compare_bits("ranks", "moonpool's losses equal native's", native, ours)

    def workload_job(self, name: str, allocator: str, **more: Any) -> Stage:
        return self.job(f"{name}: {allocator}", allocator, "workloads.measure", 40, workload=name, **more)

    def workload(self, name: str) -> None:
        trace = {"trace": str(self.options.out / f"{name}.pickle.gz")} if self.options.traces else {}
        for _, run in self.workload_job(name, "moonpool"), self.workload_job(name, "native", **trace):
            run()
        if name != "sharded":  # Its weights are never gathered, so its losses mean nothing.
            self.compare_numbers(name, "moonpool")

    def on_a_tight_card(self, name: str) -> None:
        """The card has 3% more than the job's peak, and room for what lies outside the allocator."""
        job, live_mib = f"{name}: tight card", self.figure(f"{name}: moonpool", "live_mib")
        if not live_mib:
            return self.results.add(job, "skipped", "it runs", "its peak was not measured")
        card_mib = int(1.03 * live_mib) + max(0, self.figure(f"{name}: moonpool", "outside_mib")) + 256
        self.python(job, "moonpool", "workloads.measure", 40, workload=name, card_mib=card_mib)
        self.compare_numbers(name, "tight card")

    def cases_in_c(self, policy: str) -> None:
        job = f"C: {policy}"
        listing = self.launcher.case(f"{job} list", policy)
        if listing.problem:
            self.results.record(job, listing)
            return
        for number, sentence in enumerate(listing.output.splitlines()):
            outcome = self.launcher.case(f"{job} {number}", policy, sentence)
            if outcome.status == EXIT_SKIPPED:
                self.results.add(job, "skipped", sentence, outcome.output.strip())
            elif self.options.fake and not outcome.problem and "their bytes" in sentence:
                self.results.add(job, "skipped", sentence, NO_VALUES)  # Those bytes were the fake's.
            else:
                self.results.add(job, "failed" if outcome.problem else "passed", sentence, outcome.problem)

    # ---- Comparisons ----

    def can_compare(self, job: str, claim: str, *runs: object) -> bool:
        reason = NO_VALUES if self.options.fake else "" if all(runs) else "a run is missing"
        if reason:
            self.results.add(job, "skipped", claim, reason)
        return not reason

    def compare_bits(self, job: str, claim: str, native: list[str], other: list[str]) -> None:
        if not self.can_compare(job, claim, native, other):
            return
        step = next((at for at, pair in enumerate(zip(native, other, strict=True)) if pair[0] != pair[1]), None)
        if step is None:
            self.results.add(job, "passed", claim, f"{len(native)} numbers")
        else:
            self.results.add(job, "failed", claim, f"at step {step}, {other[step]} is not {native[step]}")

    def compare_numbers(self, name: str, run: str) -> None:
        job, claim = f"{name}: {run}", f"its results are within {TOLERANCE:.0%} of native's"
        native, ours = self.figure(f"{name}: native", "numbers"), self.figure(job, "numbers")
        if self.can_compare(job, claim, native, ours):
            gaps = [abs(a - b) / max(abs(a), 1e-9) for a, b in zip(native, ours, strict=True)]
            status = "passed" if all(gap <= TOLERANCE for gap in gaps) else "failed"
            self.results.add(job, status, claim, f"at most {max(gaps):.3%} apart")
