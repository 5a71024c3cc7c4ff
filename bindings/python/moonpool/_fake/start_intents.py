"""Tells `fit` of a process whose code names the GPU, so that it is waited for however long it sleeps or loads first.

`fit` starts each Python with this. The rules of _runtime/imports.py hold here too.
"""

import os
import sys
from types import FunctionType

from moonpool._runtime.imports import after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENGINES = "vllm", "sglang"
_WORDS = "'cuda", '"cuda', ".cuda(", "set_device(", "device_map", "import vllm", "from vllm", "import sglang"
_MOST_FUNCTIONS = 200


def _source(path: str) -> str:
    """That of a package counts as empty, since most of those name the GPU somewhere."""
    if "-packages" + os.sep in path or not os.path.isfile(path):
        return ""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read(1 << 20)
    except OSError:
        return ""


def _names_gpu(text: str) -> bool:
    return any(word in text for word in _WORDS)


def _script_names_gpu() -> bool:
    """The modules that it imports from beside itself count too."""
    script, given = sys.argv[0], sys.orig_argv[-len(sys.argv)]
    if script == "-m":
        if given.startswith(_ENGINES):
            return True
        script = given.replace(".", os.sep) + ".py"
    text = given if script == "-c" else _source(script)
    folder = os.path.dirname(script) if sys.argv[0] == script else ""
    imported = [words[1] for words in map(str.split, text.splitlines()) if words[1:] and words[0] in ("import", "from")]
    paths = [os.path.join(folder, name.rstrip(",;").replace(".", os.sep) + ".py") for name in imported]
    return _names_gpu(text) or any(_names_gpu(_source(path)) for path in paths)


def _target_names_gpu(process: "Any") -> bool:
    """Its function, and those of the job's own functions and classes that it leads to by name."""
    if any(isinstance(each, str) and each.startswith("cuda") for each in getattr(process, "_args", ())):
        return True
    found = [getattr(process, "_target", None) or type(process)]
    for held in found:
        each = getattr(held, "__func__", getattr(held, "func", held))  # of a method or a partial
        more = list(vars(each).values()) if isinstance(each, type) else []
        if isinstance(each, FunctionType) and (text := _source((code := each.__code__).co_filename)):
            last = max(line or 0 for *_, line in code.co_lines())
            if _names_gpu("\n".join(text.split("\n")[code.co_firstlineno - 1 : last])):
                return True
            more = [each.__globals__.get(name) for name in code.co_names]
        new = [one for one in more if isinstance(one, (FunctionType, type)) and one not in found]  # noqa: UP038
        found += new[: _MOST_FUNCTIONS - len(found)]
    return False


def _report() -> None:
    """As reports.py would, which imports too much for now."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        try:
            with open(_REPORTS, "a", encoding="utf-8") as reports:
                reports.write('{"event": "intent", "pid": ' + str(os.getpid()) + "}\n")
        except OSError:
            pass


def _watch_processes(module: "Any") -> None:
    bootstrap = module.BaseProcess._bootstrap

    def reporting(process: object, *words: object, **options: object) -> object:
        cuda: Any = sys.modules.get("torch.cuda")
        if not (cuda and cuda._is_in_bad_fork()) and _target_names_gpu(process):
            _report()
        return bootstrap(process, *words, **options)

    module.BaseProcess._bootstrap = reporting


_REPORTS = os.path.join(os.environ["MOONPOOL_FIT_FOLDER"], "reports")
if sys.version_info >= (3, 10):  # noqa: UP036
    after("multiprocessing.process", _watch_processes)
    if sys.argv[0] and _script_names_gpu():
        _report()
