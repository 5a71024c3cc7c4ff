"""Under `moonpool run`, installs the allocator as soon as torch has been imported.

Every Python 3 that the job starts runs this, so the rules of _runtime/imports.py hold here too.
"""

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_IMPORTS = "moonpool._runtime.imports"


def _load_imports() -> "Any":
    """By its path, since an import would run the whole package, and might find another copy."""
    if _IMPORTS not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
        spec: Any = importlib.util.spec_from_file_location(_IMPORTS, os.path.join(package, "_runtime", "imports.py"))
        sys.modules[_IMPORTS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_IMPORTS])
    return sys.modules[_IMPORTS]


def _install(_: object) -> None:
    import moonpool

    try:
        moonpool.install()
    except moonpool.Error as error:
        # Not an Exception, which a job's `try: import torch` might swallow.
        sys.stderr.write("moonpool: " + str(error) + "\n")
        raise SystemExit(2) from None


_imports = _load_imports()
if "MOONPOOL_LAUNCH" in os.environ:  # --pytorch-allocator leaves it out.
    _imports.after("torch", _install)
_imports.run_startup()
