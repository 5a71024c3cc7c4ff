"""Finds where a running frame stands in its source, and what its names hold, without running any of the job's code."""

import ast
import ctypes
import dis
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from moonpool._fake.source.syntax import name_of

Function = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
MISSING = object()

_SCOPES = ast.Module, ast.FunctionDef, ast.AsyncFunctionDef
_BESIDE_OPERAND = "JUMP", "TO_BOOL", "UNARY_NOT", "COPY", "EXTENDED_ARG"
# These give the job the very number that they read.
_READERS = "item", "bool", "int", "float", "is_nonzero", "equal", "allclose", "any", "all"
_TABLES_OF_A_MODULE = "_modules", "_parameters", "_buffers"


class Spot(NamedTuple):
    function: Function
    trail: frozenset[ast.AST]  # the expression, and all that is around it in the function
    expression: ast.expr
    is_answer: bool  # If it reads one number, that number is its value.


@functools.cache
def tree_of(filename: str, is_main: bool) -> ast.Module | None:
    text = "".join(linecache.getlines(filename))
    if filename == "<string>" and is_main and sys.argv[:1] == ["-c"]:
        text = sys.orig_argv[-len(sys.argv)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError):  # The file has changed, or is no Python.
        return None


def _trail(node: ast.AST, line: int, end: tuple[int | None, int | None] | None) -> list[ast.AST]:
    """Down to the outermost expression that ends there, or without an end, to the first one on the line."""
    for child in ast.iter_child_nodes(node):
        if not getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            continue
        if isinstance(child, ast.expr) and isinstance(getattr(child, "ctx", ast.Load()), ast.Load):
            is_part = isinstance(child, ast.BoolOp | ast.IfExp) or isinstance(getattr(child, "op", None), ast.Not)
            if not end or ((child.end_lineno, child.end_col_offset) == end and not is_part):
                return [node, child]
        if below := _trail(child, line, end):
            return [node, *below]
    return []


def _narrowed(trail: list[ast.AST], line: int, column: int) -> list[ast.AST]:
    """Several expressions may end in one place, as `a < b()` and `b()` do."""
    last = trail[-1]
    assert isinstance(last, ast.expr)
    for child in ast.iter_child_nodes(last):
        inner = child.value if isinstance(child, ast.keyword) else child
        if not isinstance(inner, ast.expr) or (last.lineno, last.col_offset) >= (line, column):
            continue
        if (inner.end_lineno, inner.end_col_offset) == (last.end_lineno, last.end_col_offset):
            return _narrowed([*trail, inner], line, column)
    return trail


def spot_of(frame: FrameType) -> Spot | None:
    """None without source, or in a lambda or a comprehension that has a frame of its own."""
    code = frame.f_code
    tree = tree_of(code.co_filename, frame.f_globals.get("__name__") == "__main__")
    if not tree:
        return None
    done = [each for each in dis.get_instructions(code) if each.offset <= frame.f_lasti]
    last = done[-1]
    while len(done) > 1 and any(word in done[-1].opname for word in _BESIDE_OPERAND):
        done.pop()  # A tensor's truth is being tested, and what came before gave the tensor.
    at, trail = getattr(done[-1], "positions", None), []  # Python 3.10 knows only lines.
    if at and at.col_offset is not None and last.opname != "FOR_ITER":
        trail = _trail(tree, at.end_lineno, (at.end_lineno, at.end_col_offset))
    is_exact = bool(trail)
    trail = _narrowed(trail, at.lineno, at.col_offset) if at and trail else _trail(tree, frame.f_lineno or 0, None)
    function = next((each for each in reversed(trail) if isinstance(each, _SCOPES)), None)
    if not function or getattr(function, "name", "<module>") != code.co_name:
        return None
    expression = trail[-1]
    assert isinstance(expression, ast.expr)
    is_read = isinstance(expression, ast.Call) and name_of(expression) in _READERS
    is_answer = is_exact and (is_read or last is not done[-1] or last.opname == "COMPARE_OP")
    return Spot(function, frozenset(trail[trail.index(function) :]), expression, is_answer)


@functools.cache
def definition_of(code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree_of(code.co_filename, True) or ast.Pass()):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == code.co_firstlineno:
                return node
    return None


def names_of(frame: FrameType) -> Mapping[str, object]:
    """Before Python 3.13 a frame keeps the copy that it makes of its variables, which would keep tensors alive."""
    variables = frame.f_locals
    names = dict(variables)
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        for name in frame.f_code.co_varnames + frame.f_code.co_cellvars + frame.f_code.co_freevars:
            variables.pop(name, None)
    return names


def look_up(node: ast.AST, names: Mapping[str, object]) -> object:
    """What a literal, a name, an attribute or an item holds now, or MISSING."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return names.get(node.id, MISSING)
    if isinstance(node, ast.Attribute) and (owner := look_up(node.value, names)) is not MISSING:
        tables = [inspect.getattr_static(owner, each, None) for each in _TABLES_OF_A_MODULE]
        held = next((each[node.attr] for each in tables if isinstance(each, dict) and node.attr in each), MISSING)
        return inspect.getattr_static(owner, node.attr, held)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        table = look_up(node.value, names)
        return table.get(node.slice.value, MISSING) if type(table) is dict else MISSING
    return MISSING
