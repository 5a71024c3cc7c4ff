"""Decides when `moonpool fit` has seen enough of a job. docs/fit.md states the same rules."""

import itertools
from typing import Literal, NamedTuple

_NOISE_BYTES = 1 << 20
_ALIKE_STEPS = 3
_UNLIKE_STEPS = 20
_MOST_STEPS = 100
_BUSY_S = _IDLE_S = 30
_PATIENCE = 10  # times as long, for steps that were asked for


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
        self._quiet_steps, self._busy_s, self._idle_s = 0, 0.0, 0.0
        self.outcome: Literal["settled", "counted", "rising", "timed", "idle"] | None = None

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

    def add_step(self, reading: Reading, is_unfinished: bool) -> None:
        """A step is unfinished if it ran out of memory, or an optimiser has yet to step."""
        self._floors.append(reading.live)
        self._amounts.append(reading.total - self._total)
        self._total, self._busy_s, self._idle_s = reading.total, 0, 0
        rose = reading.peak > self._highest.peak + _NOISE_BYTES or reading.live > self._highest.live + _NOISE_BYTES
        if rose or self.steps == 1:
            self._highest = Reading(*map(max, reading, self._highest))
        self._quiet_steps = 0 if rose or is_unfinished or self.steps == 1 else self._quiet_steps + 1
        if self.outcome in (None, "timed", "idle"):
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

    def add_time(self, peak: int, seconds: float, activity: Literal["gpu", "host", "none"]) -> None:
        """For a job that ends no steps. Work on the host alone counts for nothing: it may be loading or compiling."""
        if peak > self._highest.peak + _NOISE_BYTES:
            self._highest, self._busy_s = self._highest._replace(peak=peak), 0
        elif activity == "gpu":
            self._busy_s += seconds
        self._idle_s = self._idle_s + seconds if activity == "none" else 0
        if self._busy_s >= _BUSY_S * (_PATIENCE if self._wanted_steps else 1):
            self.outcome = "timed"
        elif self._idle_s >= _IDLE_S:
            self.outcome = "idle"
