"""Finds the lines at which a shape or a branch rests on a guessed value. observer/guesses.hpp tells of each read."""

import ast
import atexit
import ctypes
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from moonpool._fake.guesses import engines, loops
from moonpool._fake.guesses.forks import Forks, Note
from moonpool._fake.guesses.lattice import Known, Unclear
from moonpool._fake.guesses.statements import follow, names_in
from moonpool._fake.guesses.walk import Exit, Findings, Side, Walk
from moonpool._fake.guesses.work import Scale, Work
from moonpool._fake.source import spots
from moonpool._fake.source.syntax import name_of, trains
from moonpool._runtime import layout
from moonpool._runtime.imports import after

_PURPOSES = "shape", "branch", "value", "count", "selection", "part"
_VALUE, _SELECTION = 2, 4
_SHAPES = 0, 4, 5
_WEIGHTS, _THRESHOLD, _CUTOFF, _CHOICE, _KERNEL = 1, 2, 3, 4, 6
_MOST_SELECTIONS = 256  # in one step. Past those it may be a loop that goes on until no item is left.
_TYPES = None, bool, int, float  # of an answer that may be changed
_BASES = "data", "weights", "threshold", "threshold", "choice", "size", "kernel"  # as in the fake's values.h
_Listener = ctypes.CFUNCTYPE(*[ctypes.c_int] * 5, ctypes.POINTER(ctypes.c_double))

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = str(layout.PACKAGE), sysconfig.get_path("stdlib"), "<frozen"
# What these read decides only what is printed or saved, whether an argument is refused, or what weights begin as.
_HARMLESS = tuple(_TORCH + each for each in ("_tensor_str.py", "distributions", "testing", "nn/init.py"))
_SUMMARIES = "any", "all", "sum", "count_nonzero"
_WRAPPERS = "_dynamo/eval_frame.py", "torch/_tensor.py"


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


def _is_harmless(filename: str) -> bool:
    return filename.startswith(_HARMLESS) or filename.endswith("safetensors/torch.py")


def _is_closed(filename: str) -> bool:
    return filename.startswith((_TORCH, _OWN[0])) or (filename.startswith(_OWN) and not _is_package(filename))


class Read:
    """A place in the job's code, with all its callers, at which the host reads guesses."""

    def __init__(
        self, frames: list[FrameType], number: int, purpose: int, basis: int, tell: loops.Tell, note: Note
    ) -> None:
        self.number = number
        self._codes = [each.f_code for each in frames]  # Their ids are its key.
        self._spots: dict[int, spots.Spot | None] = {}
        # What is made of a guessed shape is a tensor, which the observer follows from there.
        is_shape = purpose in _SHAPES
        self._selections, self._step = 0, loops.steps
        unclear = Unclear.SIZED if is_shape else Unclear.VALUE
        self.first = follow(
            Walk(_is_closed, self._codes), self._with_spots(frames[:1] if is_shape else frames), unclear
        )
        files = {way: frames[way.depth].f_code.co_filename for way in self.first.unclear}
        if basis == _CHOICE:
            self.first.unclear -= {way for way in files if _is_package(files[way]) and self._is_search(way, frames)}
        self.gate = loops.Gate(self.first, tell) if self.first.unclear else None
        # PyTorch's own loops, such as a line search, compute with what they read, and fail on answers that disagree.
        is_own = any(name.startswith(_TORCH) for name in files.values())
        self.is_answer = bool((spot := self._spots.get(0)) and spot.is_answer and not is_own)
        calls = {name_of(each) for each in ast.walk(spot.expression) if isinstance(each, ast.Call)} if spot else set()
        self.forks = Forks(self.first.sides, basis == _CHOICE, not calls.isdisjoint(_SUMMARIES), tell, note)

    def _is_search(self, way: Exit, frames: list[FrameType]) -> bool:
        """Libraries look through chosen tokens in counted loops that run no layer."""
        if not loops.is_counted(way.loop) or trains(way.loop.body):
            return False
        return Scale([], _is_closed).weigh(way.loop.body, names_in(frames[way.depth])) < Work.LAYERS

    def answer(self, frames: list[FrameType], number: float, is_choice: bool) -> float:
        walk = functools.cache(functools.partial(self._walk, frames))
        number = self.gate.answer(frames, number, is_choice, walk) if self.gate else number
        return self.forks.answer(frames, number, walk) if self.forks else number

    def may_select_all(self) -> bool:
        self._selections, self._step = self._selections + 1 if self._step == loops.steps else 1, loops.steps
        return self._selections <= _MOST_SELECTIONS and all(loops.is_counted(way.loop) for way in self.first.unclear)

    def watch(self, frames: list[FrameType], is_choice: bool) -> None:
        if self.gate:
            self.gate.watch(frames, self.first.unclear, is_choice)
        self.forks.watch(frames)

    def _with_spots(self, frames: list[FrameType]) -> Iterator[tuple[FrameType, spots.Spot | None, bool]]:
        for depth, frame in enumerate(frames):
            if depth not in self._spots:
                self._spots[depth] = spots.spot_of(frame)
            name = frame.f_code.co_filename
            yield frame, self._spots[depth], not depth or not (_is_package(name) or _is_closed(name))

    def _walk(self, frames: list[FrameType], number: Known) -> Findings:
        return follow(Walk(_is_closed, self._codes, self.first), self._with_spots(frames), number)


class Watcher:
    def __init__(self) -> None:
        self._numbers: dict[Place, int] = {}
        self._places: list[Place] = []
        self._lock = threading.Lock()
        self.start(lambda _: None)

    def start(self, report: Callable[[dict[str, object]], None]) -> None:
        self._report = report
        self._reads: dict[tuple[int, ...], Read] = {}
        self._reported: set[tuple[int, str, int]] = set()

    def on_read(self, purpose: int, basis: int, number: int, kind: int, answer: Any) -> int:
        if number >= 0:
            self._tell(number, basis, _PURPOSES[purpose])
            return number
        frames, key, frame = [], [purpose, basis], sys._getframe().f_back
        while frame and frame.f_code.co_filename.endswith(_WRAPPERS):
            frame = frame.f_back
        while frame:
            frames.append(frame)
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if not (read := self._reads.get(whole := tuple(key))):
            if frames and _is_harmless(frames[0].f_code.co_filename):
                return -1
            read = self._reads[whole] = self._first_read(frames, purpose, basis)
        if purpose == _SELECTION:
            answer[0], kind = read.may_select_all(), 0
            self._tell(read.number, basis, "selection" if answer[0] else "shape")
            if answer[0] and read.gate:
                self._tell(read.number, basis, "loop")
        is_guard = _TYPES[kind] is bool and basis == _WEIGHTS
        if (read.gate or read.forks) and not is_guard and (purpose not in _SHAPES or basis in (_THRESHOLD, _CUTOFF)):
            if (of_type := _TYPES[kind]) and read.is_answer:
                answer[0] = read.answer(frames, of_type(answer[0]), basis == _CHOICE)
            else:
                read.watch(frames, basis == _CHOICE)
        return read.number

    def _first_read(self, frames: list[FrameType], purpose: int, basis: int) -> Read:
        number = self._number_of(_place_of(frames[0] if frames else None))
        tell = functools.partial(self._tell, number, basis)
        read = Read(frames, number, purpose, basis, tell, functools.partial(self._note, basis))
        if purpose not in (_VALUE, _SELECTION):
            tell(_PURPOSES[purpose])
        if _PURPOSES[purpose] in ("value", "count"):
            for each in sorted(read.first.decides):
                tell("part" if each == "shape" and basis == _CUTOFF else each)
        return read

    def _note(self, basis: int, side: Side, outcome: str) -> None:
        line = Line(side.code.co_filename, side.start.lineno)
        self._tell(
            self._number_of(Place(None, line) if _is_package(line.filename) else Place(line, None)), basis, outcome
        )

    def _tell(self, number: int, basis: int, decides: str) -> None:
        if basis == _KERNEL and (package := self._places[number].package) and engines.reads_tokens(package.filename):
            basis = _CHOICE
        if (key := (number, decides, basis)) not in self._reported:
            self._reported.add(key)
            lines = {name: line._asdict() for name, line in self._places[number]._asdict().items() if line}
            # The backward pass has no line, and repeats what the forward pass has rested on.
            if lines or not any(each[1:] == key[1:] for each in self._reported - {key}):
                self._report({"decides": decides, "basis": _BASES[basis], **lines})

    def _number_of(self, place: Place) -> int:
        with self._lock:
            if place not in self._numbers:
                self._numbers[place] = len(self._places)
                self._places.append(place)
            return self._numbers[place]


_watcher = Watcher()
_listeners: list[object] = []  # The observer may be calling any of them.


def listen_to(observer: ctypes.CDLL) -> None:
    def listen(function: Callable[..., int]) -> None:
        _listeners.append(_Listener(function))
        observer.moonpool_values_listen(_listeners[-1])

    listen(_watcher.on_read)
    after("torch._dynamo.decorators", lambda module: listen(module.disable(_watcher.on_read)))  # It must not be traced.
    atexit.register(observer.moonpool_values_listen, None)


def watch(report: Callable[[dict[str, object]], None]) -> None:
    """Reports each line once for each kind of guess."""
    _watcher.start(report)
