"""Makes room for vLLM as it wakes. It takes pages from the driver, which knows of no cache and asks no neighbour."""

import contextlib
import functools
from typing import Any

import torch


def _asleep_bytes(allocator: Any, tags: list[str] | None) -> int:
    """It is 0 in a release that keeps its books otherwise."""
    with contextlib.suppress(AttributeError, TypeError):
        segments = allocator.pointer_to_data.values()
        return sum(each.handle[1] for each in segments if each.is_asleep and (tags is None or each.tag in tags))
    return 0


def _make_room(wanted_bytes: int) -> None:
    """A request of that size gets the policy's remedies. If they fail, so will the wake, in vLLM's own words."""
    if torch.cuda.mem_get_info()[0] < wanted_bytes:
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(wanted_bytes, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()


def make_room_for_wakes(cumem: Any) -> None:
    if not (wake_up := getattr(getattr(cumem, "CuMemAllocator", None), "wake_up", None)):
        return

    @functools.wraps(wake_up)
    def make_room_and_wake_up(allocator: Any, tags: list[str] | None = None, *more: Any, **named: Any) -> Any:
        _make_room(_asleep_bytes(allocator, tags))
        return wake_up(allocator, tags, *more, **named)

    cumem.CuMemAllocator.wake_up = make_room_and_wake_up
