"""Under `moonpool run`, installs the allocator as soon as torch has been imported.

Every Python 3 that the job starts runs this, however old, so it imports little and its annotations are strings.
"""

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_WATCHER = os.environ.get("MOONPOOL_WATCHER", "")  # See core/control/loaded.h.


def _tell_watcher() -> None:
    """Keeps `moonpool run` from warning that it reached no process."""
    import contextlib
    import socket

    if _WATCHER:
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.sendto(b"\0", socket.MSG_DONTWAIT, "\0" + _WATCHER)


def _faults_of_children() -> bytes:
    """It grows with each child that has been waited for. Importing `resource` this early would hide a job's own."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[8]
    except OSError:
        return b""


def _excuse_failed_start() -> None:
    """If the job is this Python, and it fails before it has run another program, its own error says all."""
    import atexit

    before = _faults_of_children()

    def at_exit() -> None:
        script = (sys.argv or [""])[0]
        has_failed = hasattr(sys, "last_value") or script not in ("", "-", "-c") and not os.path.exists(script)
        if has_failed and _faults_of_children() == before:
            _tell_watcher()

    atexit.register(at_exit)


def _install() -> None:
    _tell_watcher()  # If what follows fails, it says why.
    import moonpool

    try:
        moonpool.install()
    except moonpool.Error as error:
        # Not an Exception, which a job's `try: import torch` might swallow.
        sys.stderr.write("moonpool: " + str(error) + "\n")
        raise SystemExit(2) from None


class MoonpoolFinder:
    """Also finds `moonpool` itself, so that the job gets the launcher's copy whatever its environment has."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "moonpool":
            return importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        if name != "torch":
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_install(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == "torch":
                    _install()

            loader.exec_module = execute_and_install
        return spec


if not any(type(finder).__name__ == "MoonpoolFinder" for finder in sys.meta_path):
    sys.meta_path.insert(0, MoonpoolFinder())
    if _WATCHER.startswith("moonpool-run-" + str(os.getpid()) + "-"):
        _excuse_failed_start()
    if "torch" in sys.modules:
        _install()
