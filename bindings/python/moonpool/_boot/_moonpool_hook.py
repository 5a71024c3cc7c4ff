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
_WATCHER = os.environ.get("MOONPOOL_WATCHER", "")
_FIT_FOLDER, _STACK_SIGNAL = os.environ.get("MOONPOOL_FIT_FOLDER", ""), 61
_LEAVE, _HOOKED, _FINISHED, _DELEGATED = b"\0", b"h", b"f", b"d"  # See core/control/started.h.

_excused_faults = 0  # Those of children that are not the job's doing.


def _tell_watcher(report: bytes) -> None:
    """Importing `socket` this early would hide a job's own."""
    try:
        import _socket

        line = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        try:
            line.sendto(report, _socket.MSG_DONTWAIT, "\0" + _WATCHER)
        finally:
            line.close()
    except (ImportError, OSError):
        pass  # Nobody watches.


def _faults_of_children() -> int:
    """It grows with each child that has been waited for. Importing `resource` this early would hide a job's own."""
    try:
        with open("/proc/self/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[8])
    except OSError:
        return 0


def _has_finished_script() -> bool:
    """atexit is not shown the status, but Python takes __file__ from a script unless it left by SystemExit."""
    main = sys.modules.get("__main__")
    is_script = type(getattr(main, "__loader__", None)).__name__ == "SourceFileLoader"
    return is_script and not hasattr(main, "__file__") and not hasattr(sys, "last_value")


def _report_as_job() -> None:
    """The job is this Python. Unless it runs another program, nothing can escape, and its own error says all."""
    import atexit

    job, before = os.getpid(), _faults_of_children()

    def at_exit() -> None:
        if os.getpid() != job:
            return
        if _faults_of_children() > before + _excused_faults:
            _tell_watcher(_DELEGATED)
        else:
            _tell_watcher(_FINISHED if _has_finished_script() else _LEAVE)

    atexit.register(at_exit)
    _tell_watcher(_HOOKED)


def _install() -> None:
    import moonpool

    try:
        moonpool.install()
    except BaseException as error:
        if _WATCHER:
            _tell_watcher(_LEAVE)
        if not isinstance(error, moonpool.Error):
            raise
        # Not an Exception, which a job's `try: import torch` might swallow.
        sys.stderr.write("moonpool: " + str(error) + "\n")
        raise SystemExit(2) from None


def _after_torch(module: "ModuleType") -> None:
    _install()
    if _FIT_FOLDER:
        importlib.import_module("moonpool._fit").watch_errors()


def _take_offline(module: "ModuleType") -> None:
    importlib.import_module("moonpool._offline").PATCHES[module.__name__](module)


_AFTER_IMPORT = {"torch": _after_torch}
if os.environ.get("MOONPOOL_FAKE_OFFLINE") and sys.version_info >= (3, 10):  # noqa: UP036
    for (
        _name
    ) in "huggingface_hub.hf_api huggingface_hub.utils._http wandb mlflow.tracking._tracking_service.utils".split():
        _AFTER_IMPORT[_name] = _take_offline


def _show_stacks_on_request() -> None:
    """For `fit`, when a job hangs. It needs no GIL. lua/moonpool/fit/standstill.lua sends the signal."""
    try:
        import faulthandler

        stacks = os.open(os.path.join(_FIT_FOLDER, "stacks"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        faulthandler.register(_STACK_SIGNAL, stacks)
    except (ImportError, OSError):
        pass


class MoonpoolFinder:
    """Also finds `moonpool` itself, so that the job gets the launcher's copy whatever its environment has."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "moonpool":
            return importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        if name not in _AFTER_IMPORT:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_follow(module: "ModuleType") -> None:
                global _excused_faults
                if module.__name__ != name:  # A loader may serve other modules too.
                    execute(module)
                    return
                before = _faults_of_children()
                execute(module)
                _AFTER_IMPORT[name](module)
                _excused_faults += _faults_of_children() - before  # These run ldconfig and the compiler.

            loader.exec_module = execute_and_follow
        return spec


if not any(type(finder).__name__ == "MoonpoolFinder" for finder in sys.meta_path):
    sys.meta_path.insert(0, MoonpoolFinder())
    if _WATCHER.startswith("moonpool-run-" + str(os.getpid()) + "-"):
        _report_as_job()
    if _FIT_FOLDER:
        _show_stacks_on_request()
    if "torch" in sys.modules:
        _after_torch(sys.modules["torch"])
