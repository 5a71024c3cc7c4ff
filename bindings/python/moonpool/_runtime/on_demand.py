"""Loads a module of _integrations when the job imports a package that needs it, and gives it the session."""

import importlib
import sys

from moonpool._runtime import imports

# Each of these modules has a function attach(session).
PACKAGES = {
    "composer": ["composer"],
    "neighbours": ["nixl", "nixl_cu12", "nixl_cu13", "mooncake", "lmcache", "vllm", "sglang", "torch_memory_saver"],
    "notebook": ["IPython"],
}


class Integrations:
    def __init__(self, session: object) -> None:
        self._session = session
        self._waiting = dict(PACKAGES)

    def watch(self) -> None:
        for packages in PACKAGES.values():
            for package in packages:
                imports.after(package, lambda _: self.load())

    def load(self) -> None:
        """It is also called at other times, since a package that is loaded by its path passes no import hook."""
        for name, packages in list(self._waiting.items()):
            if any(map(sys.modules.get, packages)) and self._waiting.pop(name, None) is not None:
                importlib.import_module(f"moonpool._integrations.{name}").attach(self._session)
