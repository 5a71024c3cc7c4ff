"""Finds the tests in the job's own source, such as `rank == 5`, that come out otherwise on a played rank."""

import ast
import functools
import linecache
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from moonpool._fake import reports
from moonpool._fake.ranks import roster
from moonpool._fake.source import spots
from moonpool._fake.source.expressions import OPERATORS
from moonpool._fake.source.syntax import name_of, pairs_of
from moonpool._runtime import layout

Names = Mapping[str, object]
Formula = Callable[[int], Any]  # of the rank

_NOT_OWN = sysconfig.get_path("stdlib"), str(layout.PACKAGE)
_CONVERSIONS: dict[str, Callable[..., Any]] = {"int": int, "range": range}

_reported: set[tuple[str, int]] = set()


class _Unknown(Exception):
    pass


@functools.cache
def _terms(plan_size: int, per_machine: int) -> dict[str, Formula]:
    """By the names that variables, attributes, getters and the environment have for them."""
    meanings: dict[str, Formula] = {
        "rank global_rank world_rank ddp_rank process_index slurm_procid": lambda rank: rank,
        "local_rank ddp_local_rank local_process_index slurm_localid": lambda rank: rank % per_machine,
        "node_rank group_rank slurm_nodeid": lambda rank: rank // per_machine,
        "world_size ddp_world_size num_processes slurm_ntasks": lambda _: plan_size,
        "local_world_size": lambda _: per_machine,
        "is_last_process": lambda rank: rank == plan_size - 1,
    }
    return {name: formula for names, formula in meanings.items() for name in names.split()}


def _word_of(node: ast.expr) -> str:
    if isinstance(node, ast.Call) and name_of(node) in ("get", "getenv") and node.args:
        word = getattr(node.args[0], "value", "")
    elif isinstance(node, ast.Call):
        word = "" if node.args or node.keywords else name_of(node).removeprefix("get_")
    else:
        word = getattr(getattr(node, "slice", None), "value", getattr(node, "attr", getattr(node, "id", "")))
    return word.lower().lstrip("_") if isinstance(word, str) else ""


def _is_plain(held: object) -> bool:
    return type(held) in (int, bool, range) or (
        isinstance(held, list | tuple | set | frozenset) and all(type(each) is int for each in held)
    )


class _Reader:
    """Turns one file's expressions into formulas. A name that is assigned once stands for what it was given."""

    def __init__(self, tree: ast.Module, terms: dict[str, Formula], names: Names) -> None:
        self._terms, self._names = terms, names
        self._given: dict[str, ast.expr | None] = {}
        for node in (each for each in ast.walk(tree) if isinstance(each, ast.Assign)):
            for target, value in pairs_of(node.targets[0], node.value):
                if isinstance(target, ast.Name):
                    self._given[target.id] = None if target.id in self._given else value

    def formula(self, node: ast.expr, depth: int = 0) -> Formula:
        inner = functools.partial(self.formula, depth=depth + 1)
        held = spots.look_up(node, self._names)
        if term := self._terms.get(_word_of(node)):
            if type(held) is not int or held == term(roster.own_rank or 0):  # An adapter has a `rank` too.
                return term
        elif isinstance(node, ast.Name) and (given := self._given.get(node.id)) and depth < 16:
            try:
                return inner(given)
            except _Unknown:
                pass
        if _is_plain(held):
            return lambda _: held
        function, operands = self._parts(node)
        parts = [inner(each) for each in operands]
        return lambda rank: function(*(each(rank) for each in parts))

    @staticmethod
    def _parts(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
        if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)], [node.left, node.right]
        if isinstance(node, ast.UnaryOp) and type(node.op) in OPERATORS:
            return OPERATORS[type(node.op)], [node.operand]
        if isinstance(node, ast.BoolOp):
            joined = all if isinstance(node.op, ast.And) else any
            return lambda *values: joined(values), node.values
        if isinstance(node, ast.Compare) and all(type(each) in OPERATORS for each in node.ops):
            tests = [OPERATORS[type(each)] for each in node.ops]
            sides = [node.left, *node.comparators]
            return lambda *values: all(test(*values[at : at + 2]) for at, test in enumerate(tests)), sides
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return lambda *values: values, node.elts
        if isinstance(node, ast.Call) and name_of(node) in _CONVERSIONS:
            return _CONVERSIONS[name_of(node)], node.args
        raise _Unknown


def _tests_in(node: ast.AST) -> Iterator[ast.expr]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Compare | ast.BoolOp) or getattr(child, "attr", "") == "is_last_process":
            assert isinstance(child, ast.expr)
            yield child
        if not isinstance(child, ast.Assert):
            yield from _tests_in(child)


def _first_to_differ(formula: Formula, plan: roster.Plan) -> int | None:
    seen = {bool(formula(rank)) for rank in plan.places}
    others = range(plan.world_size if len(seen) == 1 else 0)
    return next((rank for rank in others if bool(formula(rank)) not in seen), None)


def _look_in(filename: str, names: Names, plan: roster.Plan) -> None:
    text, terms = "".join(linecache.getlines(filename)), _terms(plan.world_size, plan.per_machine)
    tree = any(word in text.lower() for word in terms) and spots.tree_of(filename, False)
    reader = tree and _Reader(tree, terms, names)
    for test in _tests_in(tree) if tree else ():
        try:
            rank = _first_to_differ(reader.formula(test), plan) if reader else None
        except (_Unknown, TypeError, ValueError, ArithmeticError):
            continue
        if rank is not None and (filename, rank) not in _reported:
            _reported.add((filename, rank))
            reports.send("own_work", peer=rank, filename=filename, line=test.lineno)


def look(frame: FrameType | None = None) -> None:
    """`frame` is the thread's own, whose callers' variables then count too. Rank 0 looks for all."""
    plan = roster.plan
    if not plan or roster.own_rank != 0 or len(plan.places) == plan.world_size:
        return
    files: dict[str, ChainMap[str, Any]] = {}
    for module in list(sys.modules.values()):
        name = (getattr(module, "__dict__", None) or {}).get("__file__")
        if isinstance(name, str) and name.endswith(".py") and "-packages" not in name and not name.startswith(_NOT_OWN):
            files[name] = ChainMap(vars(module))
    while frame:
        if frame.f_code.co_filename in files:
            files[frame.f_code.co_filename].maps.insert(-1, dict(spots.names_of(frame)))
        frame = frame.f_back
    for name, names in files.items():
        _look_in(name, names, plan)
