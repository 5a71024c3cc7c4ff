"""Decides when `moonpool fit` has seen enough of a job. docs/fit.md states the same rules."""

import itertools
from typing import Literal, NamedTuple

_NOISE_BYTES = 1 << 20
_ALIKE_STEPS = 3
_UNLIKE_STEPS = 20
_MOST_STEPS = 100
_BUSY_S = 30


class Reading(NamedTuple):
    """Bytes that were asked for: now, at most, and in all."""

    live: int
    peak: int
    total: int


class Settling:
    def __init__(self, wanted_steps: int | None) -> None:
        self._wanted_steps = wanted_steps
        self._floors: list[int] = []  # what was live as each step ended
        self._amounts: list[int] = []  # what each step allocated
        self._highest = Reading(0, 0, 0)
        self._total = 0
        self._quiet_steps, self._busy_s = 0, 0.0
        self._last_total = 0
        self.outcome: Literal["settled", "counted", "rising", "timed"] | None = None

    @property
    def steps(self) -> int:
        return len(self._floors)

    @property
    def steps_differ(self) -> bool:
        """The first two build what lasts, such as optimiser state and DDP's buckets."""
        return len(set(self._amounts[2:])) > 1

    @property
    def growth_bytes(self) -> int:
        """What each of the latest steps has left behind, on average; 0 unless every one of them has."""
        floors = self._floors[1:][-_UNLIKE_STEPS - 1 :]
        if len(floors) < _ALIKE_STEPS or any(later <= earlier for earlier, later in itertools.pairwise(floors)):
            return 0
        return (floors[-1] - floors[0]) // (len(floors) - 1)

    def add_step(self, reading: Reading, ran_out: bool) -> None:
        self._floors.append(reading.live)
        self._amounts.append(reading.total - self._total)
        self._total, self._busy_s = reading.total, 0
        rose = reading.peak > self._highest.peak + _NOISE_BYTES or reading.live > self._highest.live + _NOISE_BYTES
        if rose or self.steps == 1:
            self._highest = Reading(*map(max, reading, self._highest))
        self._quiet_steps = 0 if rose or ran_out or self.steps == 1 else self._quiet_steps + 1
        if self.outcome in (None, "timed"):
            self.outcome = self._judge()

    def _judge(self) -> Literal["settled", "counted", "rising"] | None:
        if self._wanted_steps:
            return "counted" if self.steps >= self._wanted_steps else None
        if self._quiet_steps >= _UNLIKE_STEPS:
            return "settled"
        if self._quiet_steps >= _ALIKE_STEPS and len(set(self._amounts[-_ALIKE_STEPS:])) == 1:
            return "settled"
        leaks = self.steps > _UNLIKE_STEPS and self.growth_bytes > _NOISE_BYTES / _ALIKE_STEPS
        return "rising" if leaks or self.steps >= _MOST_STEPS else None

    def add_time(self, reading: Reading, seconds: float) -> bool:
        """For a job that ends no steps. Only time in which it allocates counts, since it may be loading its data."""
        if reading.peak > self._highest.peak + _NOISE_BYTES:
            self._highest, self._busy_s = self._highest._replace(peak=reading.peak), 0
        elif reading.total != self._last_total:
            self._busy_s += seconds
        self._last_total = reading.total
        if self._busy_s >= _BUSY_S and (self.steps or not self._wanted_steps):
            self.outcome = "timed"
        return self.outcome is not None
