"""Counts steps from the job's optimisers, until the job counts them itself."""

from collections.abc import Callable


class StepCounter:
    """With several optimisers, a step ends when the one that leads has stepped."""

    def __init__(self, end_step: Callable[[], None]) -> None:
        self._end_step = end_step
        self._leader: int | None = None
        self._since_leader: set[int] = set()
        self.automatic = True
        self.check_trainer: Callable[[], None] | None = None  # for one that does not say when it has failed

    def after_optimizer(self, optimizer: object) -> None:
        if self.check_trainer:
            self.check_trainer()
        if not self.automatic:
            return
        # One that steps twice while the leader does not has taken its place.
        if self._leader in (None, id(optimizer)) or id(optimizer) in self._since_leader:
            self._leader = id(optimizer)
            self._since_leader.clear()
            self._end_step()
        else:
            self._since_leader.add(id(optimizer))

    def manual_step(self) -> None:
        counted_already = self.automatic and self._leader is not None
        self.automatic = False
        if not counted_already:
            self._end_step()
