"""Finds which of the job's code is a package's, and which is a module's forward()."""

import contextlib
import csv
import functools
import json
import os
import sys
from pathlib import Path

from moonpool._census import kinds

shown_names: dict[str, str] = {}  # for files that stacks show under another name, as a notebook's cells
_forwards: dict[str, tuple[str, int, int, str] | None] = {}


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
        shown_names.get(code.co_filename, code.co_filename),
        code.co_firstlineno,
        last_line,
        getattr(code, "co_qualname", "").split(".")[-2:][0],
    )


def describe(job: dict[str, object] | None = None) -> str:
    """The JSON that snapshots carry under the key `code`."""
    for kind in {type(module) for module in kinds.modules()}:
        # A notebook defines its classes again and again.
        name = f"{kind.__module__}.{kind.__qualname__}"
        if name not in _forwards or kind.__module__ == "__main__":
            forward = _forward_of(kind)
            is_named = forward and forward[3] not in ("", "forward")  # Python 3.10's code has no qualified name.
            name += f" {forward[0]}" if forward and kind.__module__ == "__main__" else ""
            _forwards[name] = forward if is_named or not forward else (*forward[:3], kind.__name__)
    keys = "filename", "first_line", "last_line", "name"
    forwards = sorted({forward for forward in list(_forwards.values()) if forward})
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    return json.dumps(
        {
            "modules": [dict(zip(keys, forward, strict=True)) for forward in forwards],
            "packages": [path for f in folders if not f.endswith("-packages") for path in _packages_in(f)],
            "job": job or {},
        },
        ensure_ascii=False,  # The core's reader refuses the escape for a byte of a path that is not text.
    )
