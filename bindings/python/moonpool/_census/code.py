"""Tells the core what the job's blocks hold, and which code is a package's or a module's."""

import contextlib
import csv
import ctypes
import functools
import json
import os
import sys
from pathlib import Path

from torch._compile import _disable_dynamo

from moonpool import _core, _kinds, _notebook

_PATIENT_STEPS = 16  # An optimiser that has not stepped by then is taken to be unused.


@functools.cache
def _packages_in(folder: str) -> list[str]:
    """What pip has installed in a folder of any name, as with --target. The user's own files may lie beside them."""
    names: set[str] = set()
    with contextlib.suppress(OSError, csv.Error):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            paths = [row[0] for row in csv.reader(record.read_text(errors="replace").splitlines()) if row]
            names.update(path.partition("/")[0] for path in paths if path.endswith(".py"))
    return [os.path.join(folder, name) for name in sorted(names - {"..", "bin"})]


def _forward_of(kind: type) -> tuple[str, int, int, str] | None:
    """A frame names only the function, so a stack's module is found by the lines of each class's forward()."""
    method = getattr(kind, "forward", None)
    for _ in range(8):
        method = getattr(method, "__wrapped__", method)
    code = getattr(method, "__code__", None)
    if code is None or code.co_name != "forward":
        return None
    last_line = max(line or 0 for *_, line in code.co_lines())
    return (
        _notebook.shown_name(code.co_filename),
        code.co_firstlineno,
        last_line,
        getattr(code, "co_qualname", "").split(".")[-2:][0],
    )


class Census:
    def __init__(self, core: _core.Core) -> None:
        _kinds.watch()
        self._core = core
        self._steps = 0
        self._forwards: dict[str, tuple[str, int, int, str] | None] = {}
        self._texts: dict[str, bytes] = {}  # The core does not copy them.

    def before_step_ends(self) -> None:
        """For snapshots that cannot call Python: a policy's, and the socket's. What they miss is inferred."""
        self._steps += 1
        if self._steps.bit_count() == 1:
            self.take()

    def take(self) -> None:
        # It may be called within compiled code, and must not be traced. To import Dynamo for that would take seconds.
        (_disable_dynamo(Census._take) if "torch._dynamo" in sys.modules else Census._take)(self)

    def _take(self) -> None:
        found = _kinds.holdings(with_expected=self._steps < _PATIENT_STEPS)
        holdings = (_core.Holding * len(found))(
            *[_core.Holding(*h[:2], h.owner and self._kept(h.owner), *h[3:]) for h in found]
        )
        census = _core.Census(ctypes.sizeof(_core.Census), holdings, len(found), self._kept(self._code()))
        self._core.call("set_census", census)

    def _kept(self, text: str) -> bytes:
        return self._texts.get(text) or self._texts.setdefault(text, text.encode(errors="replace"))

    def _code(self) -> str:
        for kind in {type(module) for module in _kinds.modules()}:
            # A notebook defines its classes again and again.
            if (
                name := f"{kind.__module__}.{kind.__qualname__}"
            ) not in self._forwards or kind.__module__ == "__main__":
                forward = _forward_of(kind)
                is_named = forward and forward[3] not in ("", "forward")  # Python 3.10's code has no qualified name.
                name += f" {forward[0]}" if forward and kind.__module__ == "__main__" else ""
                self._forwards[name] = forward if is_named or not forward else (*forward[:3], kind.__name__)
        keys = "filename", "first_line", "last_line", "name"
        forwards = sorted({forward for forward in list(self._forwards.values()) if forward})
        folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        return json.dumps(
            {
                "modules": [dict(zip(keys, forward, strict=True)) for forward in forwards],
                "packages": [path for f in folders if not f.endswith("-packages") for path in _packages_in(f)],
            },
            ensure_ascii=False,  # The core's reader refuses the escape for a byte of a path that is not text.
        )
