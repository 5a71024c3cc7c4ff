"""Composer's OOMObserver writes the names that our dump has, and heeds no file that is there. So ours makes way."""

import os
from typing import Any

from moonpool._runtime import patches


def attach(_: object) -> None:
    attach_observer = patches.ATTACH_OOM_OBSERVER.original()

    @patches.ATTACH_OOM_OBSERVER.replace
    def attaching(observer: Any) -> None:
        if str(getattr(observer, "__module__", "")).startswith("composer."):
            os.environ["_MOONPOOL_BESIDE_COMPOSER"] = "1"  # for policies/oom_observer.lua
        attach_observer(observer)
