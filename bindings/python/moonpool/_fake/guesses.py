"""Finds the lines at which a shape or a branch rests on a guessed value. observer/guesses.hpp tells of each read."""

import atexit
import ctypes
import dis
import functools
import itertools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from moonpool._fake import values
from moonpool._runtime import layout
from moonpool._runtime.imports import after

_PURPOSES = "shape", "branch", "value", "count"
_BRANCH, _VALUE = 1, 2
_BASES = "data", "weights", "threshold", "choice", "size", "kernel"  # as in the fake's values.h
_Listener = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int)

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = str(layout.PACKAGE), sysconfig.get_path("stdlib"), "<frozen"
# What these read decides only what is printed, or whether an argument is refused.
_HARMLESS = _TORCH + "_tensor_str.py", _TORCH + "distributions", _TORCH + "testing"
# What a job may ask of a tensor without looking at its values.
_NOT_VALUES = "dtype", "device", "is_cuda", "requires_grad", "shape", "size", "ndim", "dim", "numel"


class Line(NamedTuple):
    filename: str
    line: int


class Place(NamedTuple):
    own: Line | None  # the innermost line of the job's own code
    package: Line | None  # the innermost line of a package, if that is further in


def _is_package(filename: str) -> bool:
    return "-packages" + os.sep in filename


def _place_of(frame: FrameType | None) -> Place:
    package = in_torch = None
    while frame:
        name, line = frame.f_code.co_filename, Line(frame.f_code.co_filename, frame.f_lineno or 0)
        if name.startswith(_TORCH):
            in_torch = in_torch or line
        elif name.startswith(_OWN[0]) or "/moonpool-fake/" in name:  # The second has Inductor's code.
            pass
        elif _is_package(name):
            package = package or line
        elif not name.startswith(_OWN):
            return Place(line, package)
        frame = frame.f_back
    return Place(None, package or in_torch)


@functools.cache
def _tests_result(code: CodeType, offset: int) -> bool:
    """Whether the line goes on to a conditional jump or a range, or stores into a variable that a later line tests."""
    starts = {start for start, line in dis.findlinestarts(code) if line}
    lines: list[list[dis.Instruction]] = [[]]
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        if each.offset in starts:
            lines = [[]] if each.offset <= offset else [*lines, []]
        if not (following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _NOT_VALUES):
            lines[-1].append(each)
    lines[0] = [each for each in lines[0] if each.offset > offset or each.argval == "range"]

    def is_jump(each: dis.Instruction) -> bool:
        return "JUMP" in each.opname and "IF" in each.opname and "NONE" not in each.opname

    def condition(line: list[dis.Instruction]) -> list[dis.Instruction]:
        """What comes after the last jump is only chosen, as `a` is in `a if b else c`. A type is no guess."""
        if any(each.argval == "isinstance" for each in line):
            return []
        if any(each.argval == "range" for each in line):
            return line
        return list(itertools.dropwhile(lambda each: not is_jump(each), reversed(line)))

    def variables(line: list[dis.Instruction], verb: str) -> set[str]:
        named = [each.argval for each in line if each.opname.startswith(verb) and "ATTR" not in each.opname]
        return {
            name for each in named for name in (each if isinstance(each, tuple) else [each]) if isinstance(name, str)
        }

    stored = variables(lines[0], "STORE_")
    return bool(condition(lines[0])) or any(stored & variables(condition(line), "LOAD_") for line in lines[1:])


class Watcher:
    def __init__(self, report: Callable[[dict[str, object]], None]) -> None:
        self._report = report
        self._numbers: dict[Place, int] = {}
        self._places: list[Place] = []
        self._reported: set[tuple[int, int, int]] = set()
        self._lock = threading.Lock()

    def on_read(self, purpose: int, basis: int, number: int) -> int:
        if number < 0:
            frame = sys._getframe().f_back
            while frame and frame.f_code.co_filename.endswith(("_dynamo/eval_frame.py", "torch/_tensor.py")):
                frame = frame.f_back
            if frame and frame.f_code.co_filename.startswith(_HARMLESS):
                return -1
            if purpose == _VALUE and frame and _tests_result(frame.f_code, frame.f_lasti):
                purpose = _BRANCH
            number = self._number_of(_place_of(frame))
        if purpose != _VALUE and (key := (number, purpose, basis)) not in self._reported:
            self._reported.add(key)
            lines = {name: line._asdict() for name, line in self._places[number]._asdict().items() if line}
            self._report({"decides": _PURPOSES[purpose], "basis": _BASES[basis], **lines})
        return number

    def _number_of(self, place: Place) -> int:
        with self._lock:
            if place not in self._numbers:
                self._numbers[place] = len(self._places)
                self._places.append(place)
            return self._numbers[place]


_listeners: list[object] = []  # The observer may be calling any of them.


def watch(report: Callable[[dict[str, object]], None]) -> None:
    """Reports each line once for each kind of guess."""
    watcher = Watcher(report)

    def listen(function: Callable[[int, int, int], int]) -> None:
        _listeners.append(_Listener(function))
        values.observer().moonpool_values_listen(_listeners[-1])

    listen(watcher.on_read)
    after("torch._dynamo.decorators", lambda module: listen(module.disable(watcher.on_read)))  # It must not be traced.
    atexit.register(values.observer().moonpool_values_listen, None)
