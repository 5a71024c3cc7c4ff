"""The process's phase, and each thread's tag."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from moonpool._runtime import current
from moonpool._runtime.core import encoded

_phase: str | None = None
_tags = threading.local()


def set_phase(name: str | None) -> str | None:
    global _phase
    if session := current.installed():
        session.call_or_defer("set_phase", encoded(name) if name else None)
    before, _phase = _phase, name
    return before


def set_tag(name: str | None) -> str | None:
    if (session := current.installed()) and session.can_start:
        # A tag is the thread's, so it cannot wait for CUDA.
        current.started().core.call("set_tag", encoded(name) if name else None)
    before: str | None = getattr(_tags, "name", None)
    _tags.name = name
    return before


def scoped(change: Callable[[str | None], str | None], name: str | None) -> contextlib.AbstractContextManager[None]:
    if not isinstance(name, str | None):
        raise TypeError(f"a phase or tag is a string or None, not {type(name).__name__}")
    before = change(name)

    @contextlib.contextmanager
    def restoring() -> Iterator[None]:
        try:
            yield
        finally:
            change(before)

    return restoring()
