"""Works out an expression of the job's source from its variables, or as it would be if one of them had another value.

It calls none of the job's functions, and computes only with plain numbers and strings, so it allocates nothing.
"""

import ast
import builtins
import ctypes
import numbers
import operator
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NamedTuple

OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.BitAnd: operator.and_,
    ast.Not: operator.not_,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (int, float, min, max, abs, round, range)}
_COLLECTIONS = list, tuple, set, frozenset, dict
_MOST_ITEMS = 1000

Slot = tuple[int, object]  # What holds a variable, by its id, and the variable's name there.


class UnknownError(Exception):
    pass


class Variable(NamedTuple):
    value: int
    holder: object  # a dictionary or an object; None for a function's local variable


class Scope(NamedTuple):
    owner: int  # the id of what holds `names`
    names: Mapping[str, object]
    globals: dict[str, object]
    # A function that the loop calls has no frame. Its variables stand for expressions, or None if they are unknown.
    aliases: Mapping[str, "tuple[ast.expr, Scope | None] | None"] = {}
    turn: tuple[int, ...] = ()  # of each loop over a table that is being read item by item

    def slot_of(self, name: str) -> Slot:
        return self.owner if name in self.names else id(self.globals), name


def scope_of(frame: FrameType) -> Scope:
    names = frame.f_locals
    if names is frame.f_globals:
        return Scope(id(names), {}, names)
    copy = dict(names)
    forget_locals(frame, names)
    return Scope(id(frame.f_code), copy, frame.f_globals)


def forget_locals(frame: FrameType, names: object) -> None:
    """Before Python 3.13 a frame keeps the dictionary that f_locals has made, which would keep old tensors alive."""
    if isinstance(names, dict) and frame.f_code.co_flags & 1:  # CO_OPTIMIZED: it is a function's.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)  # Or its next line would fill it again.
        names.clear()


def _plain(value: Any) -> Any:
    items = value if isinstance(value, _COLLECTIONS) and len(value) <= _MOST_ITEMS else [value]
    if all(item is None or isinstance(item, numbers.Real | str | range) for item in items):
        return value
    raise UnknownError


class Evaluator:
    """It notes the integer variables that it reads, and all the numbers that it comes across."""

    def __init__(self, supposed: Mapping[Slot, int] | None = None) -> None:
        self._supposed = supposed or {}
        self.variables: dict[Slot, Variable] = {}
        self.numbers: set[int] = set()

    def value(self, node: ast.expr, scope: Scope) -> Any:
        try:
            value = self._value(node, scope)
            for item in value if isinstance(value, _COLLECTIONS) and len(value) <= _MOST_ITEMS else [value]:
                if isinstance(item, int | float) and abs(item) < 1 << 62:
                    self.numbers.add(int(item))
            return value
        except Exception:  # A property of the job's may raise anything.
            raise UnknownError from None

    def plain(self, node: ast.expr, scope: Scope) -> Any:
        return _plain(self.value(node, scope))

    def _read(self, slot: Slot, holder: object, value: object) -> object:
        if type(value) is int:
            self.variables[slot] = Variable(value, holder)
        return self._supposed.get(slot, value)

    def _name(self, name: str, scope: Scope) -> object:
        if name in scope.aliases:
            if not (alias := scope.aliases[name]):
                raise UnknownError
            return self.value(alias[0], alias[1] or scope._replace(aliases={**scope.aliases, name: None}))
        if name in scope.names:
            return self._read(scope.slot_of(name), None, scope.names[name])
        return self._read(scope.slot_of(name), scope.globals, scope.globals[name])

    def _value(self, node: ast.expr, scope: Scope) -> object:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name, scope)
            case ast.Attribute(owner, name):
                holder = self.value(owner, scope)
                if hasattr(type(holder), "__torch_function__"):
                    raise UnknownError
                return self._read((id(holder), name), holder, getattr(holder, name))
            case ast.Subscript(owner, index) if isinstance(holder := self.value(owner, scope), Mapping):
                key = self.plain(index, scope)
                if key in holder:
                    return self._read((id(holder), key), holder, holder[key])
            case ast.Subscript(owner, index) if isinstance(holder := self.value(owner, scope), list | tuple):
                return holder[self.plain(index, scope)]
            case ast.Call(ast.Attribute(owner, "items"), [], []) if type(holder := self.value(owner, scope)) is dict:
                return list(holder.items())
            case ast.Call(ast.Name("zip" | "enumerate" | "sorted" | "reversed" as name), arguments, []):
                tables = [self.value(each, scope) for each in arguments]
                if all(isinstance(each, _COLLECTIONS) and len(each) <= _MOST_ITEMS for each in tables):
                    return list(getattr(builtins, name)(*tables))
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return [self.plain(item, scope) for item in items]
            case ast.UnaryOp(op, operand):
                return OPERATORS[type(op)](self.plain(operand, scope))
            case ast.BinOp(left, op, right):
                return OPERATORS[type(op)](self.plain(left, scope), self.plain(right, scope))
            case ast.Compare(left, ops, others):
                values = [self.plain(each, scope) for each in (left, *others)]
                return all(OPERATORS[type(op)](*values[at : at + 2]) for at, op in enumerate(ops))
            case ast.BoolOp(op, operands):
                for operand in operands:
                    if bool(result := self.plain(operand, scope)) == isinstance(op, ast.Or):
                        break
                return result
            case ast.IfExp(test, chosen, other):
                return self.value(chosen if self.plain(test, scope) else other, scope)
            case ast.Call(ast.Name("len"), [sized], []):
                return len(self.value(sized, scope))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*(self.plain(each, scope) for each in arguments))
        raise UnknownError
