"""Changes a running loop as a debugger would: it sets the loop's counter, or ends the loop.

Python allows both only from a trace function, so one is installed until they are done.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from moonpool._fake.expressions import forget_locals

_UNBOUND = object()


class _Change(Protocol):
    def at_line(self, frame: FrameType) -> bool:
        """Whether it is done."""

    def at_return(self, frame: FrameType) -> None: ...


class _Tracer:
    def __init__(self) -> None:
        self.changes: dict[FrameType, list[_Change]] = {}
        self._touched: list[FrameType] = []
        self._before: Callable[..., Any] | None = None

    def add(self, frame: FrameType, change: _Change) -> None:
        if sys.gettrace() != self._at_call:
            self._before = sys.gettrace()
        self.changes.setdefault(frame, []).append(change)
        frame.f_trace = self._at_event
        sys.settrace(self._at_call)

    def _at_call(self, *_: object) -> None:
        """A frame's variables can be forgotten only outside its own events, after which Python reads them back."""
        while self._touched:
            frame = self._touched.pop()
            forget_locals(frame, frame.f_locals)
        if not self.changes:
            sys.settrace(self._before)

    def _at_event(self, frame: FrameType, event: str, _: object) -> Any:
        changes = self.changes.get(frame, [])
        if event == "line":
            changes[:] = [change for change in changes if not change.at_line(frame)]
            self._touched += [frame] * (frame not in self._touched)
        elif event == "return":
            while changes:
                changes.pop().at_return(frame)
            self._touched = [each for each in self._touched if each is not frame]
        if changes:
            return self._at_event
        self.changes.pop(frame, None)
        frame.f_trace = None
        return None


_tracer = _Tracer()


def are_pending() -> bool:
    return bool(_tracer.changes)


def _names_with(name: str, frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) else frame.f_globals


def lines_of(statement: ast.stmt) -> range:
    """For a loop, those of its head."""
    last = statement.iter if isinstance(statement, ast.For) else statement
    return range(statement.lineno, (last.end_lineno or statement.lineno) + 1)


class _Assignment:
    def __init__(self, name: str, value: int, after: ast.stmt, loop: ast.stmt) -> None:
        self._name, self._value, self._after, self._loop = name, value, lines_of(after), loop
        self._has_begun = False

    def at_line(self, frame: FrameType) -> bool:
        if frame.f_lineno in self._after:
            self._has_begun = True
        elif self._has_begun:
            _names_with(self._name, frame)[self._name] = self._value
            return True
        return not self._loop.lineno <= frame.f_lineno <= (self._loop.end_lineno or 0)

    def at_return(self, frame: FrameType) -> None:
        pass


def assign(frame: FrameType, name: str, value: int, after: ast.stmt, loop: ast.stmt) -> None:
    """Sets a variable once the statement `after` has next given it a value, if that is before the loop ends."""
    _tracer.add(frame, _Assignment(name, value, after, loop))


class _Nothing:
    """Whatever is made of it is empty."""

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __call__(self, *_: object, **__: object) -> "_Nothing":
        return self

    __getattr__ = __getitem__ = __call__


def _root_of(node: ast.expr) -> ast.Name | None:
    while isinstance(node, ast.Call | ast.Attribute | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node if isinstance(node, ast.Name) else None


class _Exhaustion:
    """Nothing can reach a loop's iterator. So the loop is begun again, while the name that it runs over is empty."""

    def __init__(self, loop: ast.For, root: ast.Name) -> None:
        self._loop, self._root = loop, root
        self._hidden: list[object] = []

    def at_line(self, frame: FrameType) -> bool:
        is_at_head = frame.f_lineno in lines_of(self._loop)
        if self._hidden and not is_at_head:
            self.at_return(frame)
            return True
        if is_at_head and not self._hidden:
            names = _names_with(self._root.id, frame)
            frame.f_lineno = self._root.lineno  # type: ignore[misc]
            self._hidden.append(names.get(self._root.id, _UNBOUND))
            names[self._root.id] = _Nothing()
        return not self._loop.lineno <= frame.f_lineno <= (self._loop.end_lineno or 0)

    def at_return(self, frame: FrameType) -> None:
        if self._hidden:
            names, value = _names_with(self._root.id, frame), self._hidden.pop()
            if value is not _UNBOUND:
                names[self._root.id] = value
            elif names is frame.f_globals:
                del names[self._root.id]


class _Break:
    def __init__(self, loop: ast.While, following: ast.stmt) -> None:
        self._loop, self._following = loop, following

    def at_line(self, frame: FrameType) -> bool:
        if frame.f_lineno == self._loop.body[0].lineno:
            frame.f_lineno = self._following.lineno  # type: ignore[misc]
        return not self._loop.lineno <= frame.f_lineno <= (self._loop.end_lineno or 0)

    def at_return(self, frame: FrameType) -> None:
        pass


def can_end(loop: ast.stmt, following: ast.stmt | None) -> bool:
    if isinstance(loop, ast.For):
        return bool(_root_of(loop.iter)) and loop.body[0].lineno not in lines_of(loop)
    return following is not None


def end(frame: FrameType, loop: ast.stmt, following: ast.stmt | None) -> None:
    """Ends a loop after its present turn. `following` is the statement after it, if there is one."""
    if isinstance(loop, ast.For) and (root := _root_of(loop.iter)):
        _tracer.add(frame, _Exhaustion(loop, root))
    elif isinstance(loop, ast.While) and following:
        _tracer.add(frame, _Break(loop, following))
