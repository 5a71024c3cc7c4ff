"""The one import hook, which runs a function once a module has been imported.

Every Python 3 that a job starts loads this, however old, and before the job's own folder is on the path. So it imports
little, not even its own package, and its annotations are strings.
"""

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class MoonpoolFinder:
    """Also finds `moonpool` itself, so that the job gets the launcher's copy whatever its environment has."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "moonpool":
            return importlib.util.spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        actions = self._actions_for(name)
        if not actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if loader:  # Looking for a module is not using it, so the actions wait until it runs.
            execute = loader.exec_module

            def execute_and_follow(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    for action in list(actions):
                        action(module)

            loader.exec_module = execute_and_follow
        return spec

    def _actions_for(self, name: str) -> "list[Callable[[ModuleType], object]]":
        """A namespace package runs nothing itself, so its modules stand for it."""
        package = name.partition(".")[0]
        is_in_namespace = package in self.actions and not getattr(sys.modules.get(package), "__file__", None)
        return self.actions.get(package if is_in_namespace else name, [])


_finder = MoonpoolFinder()


def after(name: str, action: "Callable[[ModuleType], object]") -> None:
    """The action runs at once if that module's import has begun. It may run again, as after a reload."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.actions.setdefault(name, []).append(action)
    if sys.modules.get(name):
        action(sys.modules[name])


def run_startup() -> None:
    """Runs each module of this package that MOONPOOL_STARTUP names, once, and without importing the package."""
    for name in os.environ.get("MOONPOOL_STARTUP", "").split():
        if name not in sys.modules:
            path = os.path.join(os.path.dirname(_PACKAGE), *name.split(".")) + ".py"
            if not (name.startswith("moonpool.") and os.path.exists(path)):
                raise ImportError("MOONPOOL_STARTUP names " + name + ", which is no module of moonpool")
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
