"""Follows a number that the host is reading through the job's source, to see what it will decide. Nothing is run.

A walk goes from the read to the end of its function, once more round each loop, and on through the callers. With an
unclear number it finds the branches, shapes and exits of loops that rest on it. With a known one it finds how likely
those exits are, where each test that has nothing to do with the number counts as a toss of a coin.
"""

import ast
import contextlib
import enum
import functools
import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from moonpool._fake import sources
from moonpool._fake.sources import MISSING, Spot, name_of


@dataclass(frozen=True)
class Known:
    value: Any


@dataclass(frozen=True)
class Odds:
    of_true: float


@dataclass(frozen=True)
class Several:
    items: tuple["Value", ...]


class Unclear(enum.IntEnum):
    """What is made of several takes the last."""

    GUARD = 1  # whether it is finite, which stand-ins answer rightly
    VALUE = 2
    MASK = 3
    SIZED = 4  # Its length rests on the number too.


Value = Known | Odds | Several | Unclear | None  # None has nothing to do with the number.
Key = tuple[ast.AST | None, str]  # a function's variable, or an attribute of anything
Loop = ast.For | ast.AsyncFor | ast.While

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq},
    **{ast.NotEq: operator.ne, ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b},
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.BitOr: operator.or_, ast.BitAnd: operator.and_},
    ast.USub: operator.neg,
    ast.Pow: lambda a, b: float(a) ** b,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {each.__name__: each for each in (abs, bool, float, int, max, min, round)}
_GUARDS = "isfinite", "isinf", "isnan"
_FORM = "dtype", "device", "is_cuda", "requires_grad", "ndim", "dim", "isinstance", "type", "hasattr", "is_tensor"
_LENGTHS = "shape", "size", "numel", "len"
_SELECTIONS = "nonzero", "flatnonzero", "argwhere", "unique"
_ADDITIONS = "append", "extend", "add", "insert", "update"
_TRAINING = "step", "backward", "update", "train", "optim"
# Each takes sizes, in those of its arguments.
_SIZES = {
    **dict.fromkeys(("empty", "zeros", "ones", "rand", "randn", "arange", "randperm", "eye"), slice(None)),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "view", "expand", "repeat"), slice(None)),
    **dict.fromkeys(("narrow", "topk", "reshape", "split", "chunk", "pad", "randint", "linspace"), slice(-1, None)),
    **dict.fromkeys(("full", "new_full"), slice(1)),
}
# Of the functions that are given the number, a walk enters so many, so deep, and of such a length.
_MOST_CALLS, _MOST_NESTED, _MOST_LINES = 16, 2, 60


class Exit(NamedTuple):
    depth: int  # of its frame, from the read outwards
    loop: Loop
    node: ast.stmt  # a break, a return, a raise, an `if` that skips whole turns, or the loop for its own test


@dataclass
class Findings:
    decides: set[str] = field(default_factory=set)  # "branch" and "shape"
    keys: set[Key] = field(default_factory=set)  # all that have held something unclear
    unclear: set[Exit] = field(default_factory=set)
    odds: dict[Exit, float] = field(default_factory=dict)
    skipping: float = 0  # the odds that it fails, or skips the rest of a turn
    marks: list[float] = field(default_factory=list)  # what it was compared with
    innermost: Loop | None = None  # of the loops around the read


class State(NamedTuple):
    odds: float  # of getting here
    values: dict[Key, Value]

    def part(self, share: float) -> "State | None":
        return State(self.odds * share, dict(self.values)) if share else None


@dataclass
class Turn:
    loop: Loop
    counts: bool
    broken: list[State | None] = field(default_factory=list)
    continued: list[State | None] = field(default_factory=list)


def _truth(value: Value) -> float:
    return float(bool(value.value)) if isinstance(value, Known) else value.of_true if isinstance(value, Odds) else 0.5


def _is_flag(value: Value) -> bool:
    return isinstance(value, Odds) or (isinstance(value, Known) and isinstance(value.value, bool))


def _sways(value: Value) -> bool:
    return isinstance(value, Unclear) and value is not Unclear.GUARD


def _blurred(values: Iterable[Value]) -> Unclear | None:
    flat = (_blurred(each.items) if isinstance(each, Several) else each for each in values)
    return max((each if isinstance(each, Unclear) else Unclear.VALUE for each in flat if each), default=None)


def _several(values: Iterable[Value]) -> Several | None:
    return Several(items) if any(items := tuple(values)) else None


def _mixed(shares: list[tuple[float, Value]]) -> Value:
    values = [value for _, value in shares]
    if all(each == values[0] for each in values):
        return values[0]
    rows = [each.items for each in values if isinstance(each, Several)]
    if len(rows) == len(values) and len(set(map(len, rows))) == 1:
        columns = zip(*rows, strict=True)
        return _several(_mixed([(share, each) for (share, _), each in zip(shares, c, strict=True)]) for c in columns)
    if not all(each is None or _is_flag(each) for each in values):
        return _blurred(values)
    return Odds(sum(share * _truth(value) for share, value in shares) / sum(share for share, _ in shares))


def _is_plain(value: object) -> bool:
    if type(value) in (list, tuple, set, frozenset):
        return all(isinstance(each, int) for each in value)  # type: ignore[attr-defined]
    return isinstance(value, int | float)


def _is_tensor(value: object) -> bool:
    return any(each.__name__ == "Tensor" for each in type(value).__mro__)


def trains(block: list[ast.stmt]) -> bool:
    calls = (name_of(each) for node in block for each in ast.walk(node) if isinstance(each, ast.Call))
    return any(word in name for name in calls for word in _TRAINING)


def _pairs(target: ast.expr, node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
    if isinstance(target, ast.Tuple) and isinstance(node, ast.Tuple) and len(target.elts) == len(node.elts):
        return list(zip(target.elts, node.elts, strict=True))
    return [(target, node)]


def _jumps(block: list[ast.stmt]) -> bool:
    return bool(block) and isinstance(block[-1], ast.Break | ast.Continue | ast.Return)


class Walk:
    """`first` is what a walk with an unclear number has found. Functions in files that `is_closed` are not entered."""

    def __init__(self, is_closed: Callable[[str], bool], first: Findings | None = None) -> None:
        self.is_closed, self.first, self.found = is_closed, first, Findings()
        self.changed: set[Key] = set()  # since the read, so that the frame no longer tells
        self.flags: dict[Key, Value] = {}  # as they were at the read
        self.seen: set[Loop] = set()
        self.calls = 0
        self.last = (
            max(first.unclear, key=lambda way: (way.depth, way.loop.end_lineno)).loop
            if first and first.unclear
            else None
        )
        self.is_over = False  # Nothing is asked of a known number beyond the last loop that it may end.

    def through(self, frames: Iterable[tuple[FrameType, Spot | None, bool]], value: Value) -> Findings:
        """With each frame comes whether its branches and shapes are worth naming."""
        state: State | None = State(1, {})
        for depth, (frame, spot, is_named) in enumerate(frames):
            if (
                self.is_over
                or not state
                or not (value or any(held and not key[0] for key, held in state.values.items()))
            ):
                break
            if not spot:
                value = _blurred([value])
                continue
            body = Body(self, spot.function, functools.partial(_names, frame), depth, is_named)
            body.trail, body.given = spot.trail, (spot.expression, value)
            state, value = body.run(state)
        return self.found

    def join(self, *given: State | None) -> State | None:
        states = [each for each in given if each]
        if len(states) < 2:
            return states[0] if states else None
        keys = {key for each in states for key in each.values}
        values = {key: _mixed([(s.odds, s.values.get(key, self.flags.get(key))) for s in states]) for key in keys}
        return State(sum(each.odds for each in states), values)


def _names(frame: FrameType) -> Mapping[str, object]:
    return ChainMap(dict(sources.names_of(frame)), frame.f_globals)


class Body:
    """The part of a walk that is in one function."""

    def __init__(
        self, walk: Walk, function: sources.Function, names: Callable[[], Mapping[str, object]], depth: int, named: bool
    ) -> None:
        self._walk, self._found, self._function, self._depth, self._is_named = walk, walk.found, function, depth, named
        self._find_names = names
        self._names: Mapping[str, object] | None = None
        self.trail: frozenset[ast.AST] = frozenset()  # It is empty once the walk has come to `given`.
        self.given: tuple[ast.expr | None, Value] = None, None
        self.nested = 0  # calls that the walk has entered
        self._turns: list[Turn] = []
        self._returned: list[State | None] = []
        self._yielded: Value = None

    def run(self, state: State) -> tuple[State | None, Value]:
        end = self._walk.join(self._block(self._function.body, state), *self._returned)
        if not end:
            return None, self._yielded
        result = self._yielded or end.values.get((self._function, "return"))
        return State(end.odds, {key: held for key, held in end.values.items() if key[0] is not self._function}), result

    # Statements. One that is swayed runs or not as an unclear value decides.

    def _block(self, block: list[ast.stmt], state: State | None, is_swayed: bool = False) -> State | None:
        follows_jump = False
        # Among the work of a step, a count of steps or a test of it is a reason of its own.
        goes_deep = is_swayed and not trains(block)
        for node in block:
            if not state or (self.trail and node not in self.trail):
                continue
            if isinstance(node, ast.If):
                state, test = self._if(node, state, goes_deep)
                follows_jump |= _sways(test) and (_jumps(node.body) or _jumps(node.orelse))
            elif isinstance(node, ast.Break | ast.Return | ast.Raise | ast.Continue):
                self._jump(node, state, is_swayed or (follows_jump and not isinstance(node, ast.Raise)))
                return None
            elif isinstance(node, ast.For | ast.AsyncFor | ast.While):
                state = self._loop(node, state)
            elif isinstance(node, ast.AugAssign):
                self._update(node, state, goes_deep)
            else:
                state = self._statement(node, state, is_swayed)
        return state

    def _holds_read(self, block: list[ast.stmt]) -> bool:
        return not self.trail.isdisjoint(block)

    def _if(self, node: ast.If, state: State, is_swayed: bool) -> tuple[State | None, Value]:
        for block in node.body, node.orelse:
            if self._holds_read(block):
                return self._block(block, state), None
        turn = self._turns[-1].loop.body if self._turns and not self.trail and not node.orelse else []
        test = self._test(node.test, state)
        is_swayed |= _sways(test)
        # A flag from an earlier turn that skips all of this one is as good as an end.
        if turn[:1] == [node] and ((skips := isinstance(node.body[0], ast.Continue)) or len(turn) == 1):
            self._leave(node, state.odds * (_truth(test) if skips else 1 - _truth(test)), _sways(test))
        for each in (node.body + node.orelse) if is_swayed else ():
            for target, source in _pairs(each.targets[0], each.value) if isinstance(each, ast.Assign) else ():
                if isinstance(source, ast.Constant | ast.Name):
                    self._assign(target, Unclear.VALUE, state)  # Patience is reset on one side only.
        taken = self._block(node.body, state.part(_truth(test)), is_swayed)
        return self._walk.join(taken, self._block(node.orelse, state.part(1 - _truth(test)), is_swayed)), test

    def _jump(self, node: ast.Break | ast.Return | ast.Raise | ast.Continue, state: State, is_swayed: bool) -> None:
        if isinstance(node, ast.Return):
            self._put((self._function, "return"), self._result(node.value, state, is_swayed), state)
            self._returned.append(state)
        self.trail = frozenset()
        if isinstance(node, ast.Continue | ast.Raise):
            self._found.skipping += state.odds
        if not self._turns:
            return
        if isinstance(node, ast.Continue):
            return self._turns[-1].continued.append(state)
        if isinstance(node, ast.Break):
            self._turns[-1].broken.append(state)
        self._leave(node, state.odds, is_swayed)

    def _result(self, node: ast.expr | None, state: State, is_swayed: bool) -> Value:
        if isinstance(node, ast.Tuple):
            return _several(self._result(each, state, is_swayed) for each in node.elts)
        if not isinstance(node, ast.Constant):
            return self._value(node, state)
        if is_swayed:
            return Unclear.VALUE
        return Known(node.value) if self._is_followed((self._function, "return")) else None

    def _leave(self, node: ast.stmt, odds: float, is_swayed: bool) -> None:
        way = Exit(self._depth, self._turns[-1].loop, node)
        if self._turns[-1].counts and (not self._walk.first or way in self._walk.first.unclear):
            self._found.odds[way] = self._found.odds.get(way, 0) + odds
            if is_swayed:
                self._found.unclear.add(way)

    def _loop(self, node: Loop, start: State) -> State | None:
        if self._holds_read(node.orelse):
            return self._block(node.orelse, start)
        is_around = self._holds_read(node.body) or (isinstance(node, ast.While) and node.test in self.trail)
        # A later loop counts if it goes on until a new number says otherwise, and not if this one is its length.
        counts = is_around or (isinstance(node, ast.While) and not self.nested and self._renews(node, start))
        self._turns.append(turn := Turn(node, counts and node not in self._walk.seen))
        self._walk.seen.add(node)
        state: State | None = start
        if self._holds_read(node.body):
            state = self._walk.join(self._block(node.body, state), *turn.continued)
            turn.continued.clear()
        if is_around:
            self._found.innermost = self._found.innermost or node
        ended = None
        if state and isinstance(node, ast.While):
            test = self._test(node.test, state)
            stays = _truth(Known(node.test.value) if isinstance(node.test, ast.Constant) else test)
            self._leave(node, state.odds * (1 - stays), _sways(test))
            ended = state.part(1 - stays)
            state = state.part(stays)
        elif state and not isinstance(node, ast.While):
            self._assign(node.target, _blurred([self._value(node.iter, state)]), state)
            ended = state.part(0.5)
            state = state.part(0.5)
        state = self._walk.join(self._block(node.body, state), *turn.continued, ended)
        self._turns.pop()
        if node is self._walk.last:
            self._walk.is_over = True
            return None
        if state and is_around:  # Later turns read other numbers.
            state.values.update({key: _blurred([held]) for key, held in state.values.items() if not _is_flag(held)})
        return self._walk.join(self._block(node.orelse, state), *turn.broken)

    def _renews(self, loop: ast.While, state: State) -> bool:
        stored = (each for each in ast.walk(loop) if isinstance(getattr(each, "ctx", None), ast.Store))
        tested = {self._key(each) for each in ast.walk(loop.test)}
        return any(key in tested and state.values.get(key) for key in map(self._key, stored) if key)

    def _statement(self, node: ast.stmt, state: State, is_swayed: bool) -> State | None:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            pairs = [pair for target in targets for pair in _pairs(target, node.value)]
            values = {source: self._value(source, state) for source in dict.fromkeys(each for _, each in pairs)}
            for target, source in pairs:
                if is_swayed and isinstance(source, ast.Constant | ast.Name):
                    self._assign(target, Unclear.VALUE, state)
                else:
                    self._assign(target, values[source] or self._kept(self._key(target), source, state), state)
        elif isinstance(node, ast.Expr):
            self._value(node.value, state)
        elif isinstance(node, ast.Assert):
            self._test(node.test, state)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            parts = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
            blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
            blocks = [each.body for each in parts if each in self.trail] or blocks
            if not any(map(self._holds_read, blocks)):
                self.trail = frozenset()
            after: State | None = state
            for block in blocks:
                after = self._block(block, after, is_swayed)
            return after
        self.trail = frozenset()
        return state

    def _update(self, node: ast.AugAssign, state: State, is_swayed: bool) -> None:
        function, parts = _OPERATORS.get(type(node.op)), [node.target, node.value]
        value = self._apply(function, parts, state)
        if is_swayed and isinstance(node.value, ast.Constant):
            value = Unclear.VALUE
        elif not value and self._is_followed(self._key(node.target)):
            value = _applied(function, [self._operand(each, state) for each in parts])
        self._assign(node.target, value, state)
        self.trail = frozenset()

    # Variables

    def _key(self, node: ast.AST) -> Key | None:
        if isinstance(node, ast.Name):
            return self._function, node.id
        return (None, node.attr) if isinstance(node, ast.Attribute) else None

    def _is_followed(self, key: Key | None) -> bool:
        return bool(self._walk.first and key in self._walk.first.keys)

    def _kept(self, key: Key | None, node: ast.expr, state: State) -> Value:
        """A flag or a counter that the number's branches set."""
        return self._operand(node, state) if self._is_followed(key) else None

    def _put(self, key: Key, value: Value, state: State) -> None:
        if value:
            self._found.keys.add(key)
        if value or key in state.values or self._is_followed(key):
            state.values[key] = value
        else:
            self._walk.changed.add(key)

    def _assign(self, target: ast.expr, value: Value, state: State) -> None:
        if key := self._key(target):
            self._flag(target)
            self._put(key, value, state)
        elif isinstance(target, ast.Subscript) and value:
            self._assign(target.value, min(_blurred([value]) or Unclear.VALUE, Unclear.MASK), state)
        elif isinstance(target, ast.Tuple | ast.List):
            items = value.items if isinstance(value, Several) else ()
            for at, each in enumerate(target.elts):
                self._assign(each, items[at] if len(items) == len(target.elts) else _blurred([value]), state)

    def _look_up(self, node: ast.expr) -> object:
        if self._names is None:
            self._names = self._find_names()
        return sources.look_up(node, self._names)

    def _flag(self, node: ast.expr) -> Value:
        key = self._key(node)
        if key and self._is_followed(key) and key not in self._walk.flags:
            held = self._look_up(node)
            self._walk.flags[key] = Known(held) if isinstance(held, bool) else None
        return self._walk.flags.get(key) if key else None

    def _operand(self, node: ast.expr, state: State) -> Known | None:
        """What has nothing to do with the number, if it is a plain number itself."""
        if isinstance(node, ast.BinOp | ast.UnaryOp):
            parts = [self._operand(each, state) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
            return _applied(_OPERATORS.get(type(node.op)), parts)
        if self._key(node) in self._walk.changed or self._key(node) in state.values:
            return None
        held = self._look_up(node)
        return Known(held) if _is_plain(held) else None

    # Expressions

    def _decide(self, what: str) -> None:
        if self._is_named:
            self._found.decides.add(what)

    def _test(self, node: ast.expr, state: State) -> Value:
        if value := self._value(node, state):
            self._decide("branch")
        self.trail = frozenset()
        return _blurred([value]) if isinstance(value, Several) else value

    def _apply(self, function: Callable[..., Any] | None, nodes: list[ast.expr], state: State) -> Value:
        values = [self._value(each, state) for each in nodes]
        if any(values) and all(isinstance(each, Known | None) for each in values):
            operands = [value or self._operand(node, state) for node, value in zip(nodes, values, strict=True)]
            self._found.marks += [
                each.value
                for each, value in zip(operands, values, strict=True)
                if isinstance(each, Known) and not value and isinstance(each.value, int | float)
            ]
            return _applied(function, operands) or Unclear.VALUE
        return _blurred(values)

    def _value(self, node: ast.AST | None, state: State) -> Value:
        if node is None or isinstance(node, ast.Constant | ast.Lambda):
            return None
        is_read = node is self.given[0]
        if self.trail and is_read:
            self.trail = frozenset()
            return self.given[1]
        if is_read and self._turns and self._walk.first:
            self._turns[-1].counts = False  # The next number decides from here on.
        if isinstance(node, ast.Name | ast.Attribute):
            return self._variable(node, state)
        if isinstance(node, ast.Call):
            return self._call(node, state)
        if isinstance(node, ast.Compare):
            return self._comparison(node, state)
        if isinstance(node, ast.BoolOp):
            return self._either(node, state)
        if isinstance(node, ast.BinOp):
            return self._apply(_OPERATORS.get(type(node.op)), [node.left, node.right], state)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            value = self._value(node.operand, state)
            return Odds(1 - _truth(value)) if isinstance(value, Known | Odds) else value
        if isinstance(node, ast.UnaryOp):
            return self._apply(_OPERATORS.get(type(node.op)), [node.operand], state)
        if isinstance(node, ast.Subscript):
            return self._item(node, state)
        if isinstance(node, ast.Tuple):
            return _several(self._value(each, state) for each in node.elts)
        if isinstance(node, ast.IfExp):
            return self._choice(node, state)
        if isinstance(node, ast.NamedExpr):
            self._assign(node.target, value := self._value(node.value, state), state)
            return value
        if isinstance(node, ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp):
            return self._comprehension(node, state)
        made = _blurred([self._value(each, state) for each in ast.iter_child_nodes(node)])
        if isinstance(node, ast.Yield | ast.YieldFrom):
            self._yielded = self._yielded or made
        return made

    def _variable(self, node: ast.Name | ast.Attribute, state: State) -> Value:
        if isinstance(node, ast.Attribute) and (owner := self._value(node.value, state)):
            return _part_of(owner, node.attr)
        key = self._key(node)
        return state.values[key] if key in state.values else self._flag(node)

    def _comparison(self, node: ast.Compare, state: State) -> Value:
        function = _OPERATORS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        value = self._apply(function, [node.left, *node.comparators], state)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            return value if isinstance(getattr(node.comparators[0], "value", None), bool) and _sways(value) else None
        if value and ast.dump(node.left) == ast.dump(node.comparators[0]):
            return Unclear.GUARD
        return max(value, Unclear.MASK) if isinstance(value, Unclear) and _sways(value) else value

    def _either(self, node: ast.BoolOp, state: State) -> Value:
        first = next((at for at, each in enumerate(node.values) if each in self.trail), 0)  # The rest did not decide.
        values = [self._value(each, state) for each in node.values[first:]]
        goes_on, is_or = 1.0, isinstance(node.op, ast.Or)
        for value in values:
            goes_on *= 1 - _truth(value) if is_or else _truth(value)
        if goes_on and (any(map(_sways, values)) or not any(isinstance(each, Known | Odds) for each in values)):
            return _blurred(each for each in values if isinstance(each, Unclear))
        return Odds(1 - goes_on if is_or else goes_on)

    def _choice(self, node: ast.IfExp, state: State) -> Value:
        for side in node.body, node.orelse:
            if side in self.trail:
                return self._value(side, state)
        test = self._value(node.test, state)
        if test:
            self._decide("branch")
        sides = [self._value(each, state) for each in (node.body, node.orelse)]
        if isinstance(test, Known | Odds) and _truth(test) in (0, 1):
            at = 0 if _truth(test) else 1
            return sides[at] or self._operand((node.body, node.orelse)[at], state)
        return _blurred([test, *sides])

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, state: State) -> Value:
        inner, values = State(state.odds, dict(state.values)), []
        for each in node.generators:
            values.append(source := _blurred([self._value(each.iter, inner)]))
            self._assign(each.target, source and Unclear.VALUE, inner)
            values += [Unclear.SIZED for test in each.ifs if _sways(_blurred([self._value(test, inner)]))]
        return _blurred([*values, self._value(node.value if isinstance(node, ast.DictComp) else node.elt, inner)])

    def _item(self, node: ast.Subscript, state: State) -> Value:
        whole, index = self._value(node.value, state), _blurred([self._value(node.slice, state)])
        if not index:
            return _blurred([whole])
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        is_cut = any(isinstance(each, ast.Slice) and self._value(each, state) for each in parts)
        if not is_cut and index < Unclear.MASK:
            return _blurred([whole, index])
        if not whole and _is_tensor(self._look_up(node.value)):
            self._decide("shape")
        return Unclear.SIZED

    def _call(self, node: ast.Call, state: State) -> Value:
        name, is_method = name_of(node), isinstance(node.func, ast.Attribute)
        if not is_method and name in _FUNCTIONS and not node.keywords:
            return self._apply(_FUNCTIONS[name], node.args, state)
        owner = self._value(node.func.value, state) if isinstance(node.func, ast.Attribute) else None
        values = [self._value(each, state) for each in node.args]
        named = {each.arg or "": self._value(each.value, state) for each in node.keywords}
        given = _blurred([owner, *values, *named.values()])
        if not given:
            return None
        if not owner and (entered := self._enter(node, values, named, state)):
            return entered[0]
        if name == "range":
            self._decide("branch")
        is_sent = name in ("cuda", "to") or "device" in named
        sizes = [*values[_SIZES[name]], named.get("size"), named.get("k")] if name in _SIZES and not owner else []
        if any(sizes) or (is_sent and given is Unclear.SIZED):
            self._decide("shape")
        if any(sizes) or is_sent:  # The observer tells if it is read again.
            return Unclear.SIZED if given is Unclear.SIZED else None
        if name in _SELECTIONS or (name == "where" and len(values) == 1):
            return Unclear.SIZED
        if isinstance(node.func, ast.Attribute) and name in _ADDITIONS and self._key(node.func.value):
            self._assign(node.func.value, Unclear.VALUE, state)
        return _part_of(given, name)

    def _enter(self, node: ast.Call, values: list[Value], named: dict[str, Value], state: State) -> list[Value]:
        """Walks through a short function, such as an early stopper's, and gives its result if it has."""
        called = self._look_up(node.func) if self._walk.calls < _MOST_CALLS else None
        owner = self._look_up(node.func.value) if isinstance(node.func, ast.Attribute) else MISSING
        if not isinstance(called, FunctionType | type):
            owner, called = called, vars(type(called)).get("__call__")
        if not isinstance(called, FunctionType) or self._walk.is_closed(called.__code__.co_filename):
            return []
        function = sources.definition_of(called.__code__)
        if not function or self.nested == _MOST_NESTED or (function.end_lineno or 0) - function.lineno > _MOST_LINES:
            return []
        parameters, names = [each.arg for each in function.args.posonlyargs + function.args.args], {}
        if parameters[:1] == ["self"]:
            names[parameters.pop(0)] = owner
        nodes = dict(zip(parameters, node.args, strict=False)) | {each.arg or "": each.value for each in node.keywords}
        names |= dict.fromkeys(called.__code__.co_varnames[len(names) :], MISSING)
        names |= {name: self._look_up(each) for name, each in nodes.items()}
        is_named = self._is_named and "-packages" not in called.__code__.co_filename
        body = Body(self._walk, function, lambda: ChainMap(names, called.__globals__), self._depth, is_named)
        body.nested = self.nested + 1
        self._walk.calls += 1
        given = dict(zip(parameters, values, strict=False)) | named
        inner = State(state.odds, state.values | {(function, name): value for name, value in given.items() if value})
        end, result = body.run(inner)
        state.values.update(end.values if end else {})
        return [result]


def _applied(function: Callable[..., Any] | None, operands: Iterable[Value]) -> Known | None:
    numbers = [each.value if isinstance(each, Known) else MISSING for each in operands]
    if function and all(each is not MISSING for each in numbers):
        with contextlib.suppress(ArithmeticError, TypeError, ValueError):
            return Known(function(*numbers))
    return None


def _part_of(value: Value, name: str) -> Value:
    """What an attribute, a method or a function of that name makes of it."""
    if name in _FORM or name in _LENGTHS:
        return Unclear.VALUE if name in _LENGTHS and value is Unclear.SIZED else None
    return Unclear.GUARD if name in _GUARDS else _blurred([value])


def exits_of(loop: Loop) -> Iterator[ast.stmt]:
    """Its breaks and returns."""
    waiting = [(each, False) for each in loop.body]
    while waiting:
        node, is_nested = waiting.pop()
        if isinstance(node, ast.Return) or (isinstance(node, ast.Break) and not is_nested):
            yield node
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            inner = [each for child in ast.iter_child_nodes(node) for each in _statements(child)]
            waiting += [(each, is_nested or isinstance(node, ast.For | ast.AsyncFor | ast.While)) for each in inner]


def _statements(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, ast.stmt):
        return [node]
    return node.body if isinstance(node, ast.ExceptHandler | ast.match_case) else []
