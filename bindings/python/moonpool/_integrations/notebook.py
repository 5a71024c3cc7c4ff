"""Under IPython: names each cell's frames as its tracebacks do, and speaks up when an OOM's traceback holds memory."""

import ctypes
import functools
import linecache
import sys
from typing import Any

import torch

from moonpool._census import code, tracebacks
from moonpool._runtime.session import Session


def attach(session: Session) -> None:
    if not (shell := getattr(sys.modules["IPython"], "get_ipython", lambda: None)()):
        return
    cache = shell.compile.cache

    def name_cell(filename: str) -> None:
        """A kernel calls a cell's file by a hash of its text."""
        if words := shell.compile.format_code_name(filename):
            code.shown_names[filename] = shown = f"<{' '.join(words)}>"
            session.core.shim.moonpool_torch_rename_file(ctypes.py_object(filename), ctypes.py_object(shown))

    @functools.wraps(cache)
    def caching(*arguments: object, **options: object) -> str:
        filename: str = cache(*arguments, **options)
        name_cell(filename)
        return filename

    if hasattr(shell.compile, "format_code_name"):  # from IPython 8.5 on
        for filename in list(linecache.cache):
            name_cell(filename)
        shell.compile.cache = caching
    shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: Any) -> None:
    errors = tracebacks.chain(getattr(result, "error_in_exec", None))
    if any(isinstance(error, torch.OutOfMemoryError) for error in errors) and (advice := tracebacks.advice()):
        print(f"moonpool: {advice}", file=sys.stderr, flush=True)
