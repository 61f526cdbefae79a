"""Expressions inside a formula, parsed into plain data. Nothing is ever evaluated as Python."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS, Association

MAX_DEPTH = 40
# The functions that give several columns.
SPLINES = ("ns", "bs", "ps", "poly", "fpca")

# Over a subject's clusters; the integral of a curve; and a factor for one cluster, which cannot be written.
SUMMARIES, SIGNAL, IN_SLOT = ("sum", "mean", "min", "max"), "signal", "in_slot"
MAX_POSITIONS = 2_000

HISTORY = ("first", "last")
RESPONSES = ("Surv", "Interval")
# What has happened so far: how many events, and when a clock was last reset. Only the first can be written.
HAPPENED = ("count", "since")

# Each function's arguments after the first, in order, with their defaults. They must be constants.
FUNCTIONS: dict[str, dict[str, Any]] = {
    "ns": {"df": None, "knots": None, "boundary": None},
    "bs": {"df": None, "knots": None, "degree": 3, "boundary": None},
    "ps": {"df": None, "knots": None, "boundary": None},
    "fpca": {"components": 2, "df": None, "knots": None, "boundary": None},
    "poly": {"degree": 1, "raw": False},
    "C": {"reference": None},
    **{name: {} for name in ("I", "log", "exp", "sqrt", "center", "scale", "offset", *HISTORY)},
    **{name: {} for name in ("count", "strata", "missing")},
    **{name: {option.name: None for option in fields(form)} for name, form in ASSOCIATIONS.items()},
}
_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**",
    ast.BitAnd: "&", ast.And: "&", ast.BitOr: "|", ast.Or: "|",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_HABITS = {
    "factor": "C(x)",
    "as.factor": "C(x)",
    "relevel": "C(x, reference='level')",
    "cr": "ns(x, 3)",
    "log2": "I(log(x) / log(2))",
    "log10": "I(log(x) / log(10))",
}
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`([^`]+)`""")


@dataclass(frozen=True)
class Expression:
    """A `column` or `constant` held in `name`, or the `call` or `operator` of that name."""

    kind: str
    name: Any
    arguments: tuple["Expression", ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    text: str = field(default="", compare=False)

    def is_call(self, *names: str) -> bool:
        return self.kind == "call" and self.name in names

    @property
    def is_text(self) -> bool:
        return self.kind == "constant" and isinstance(self.name, str)

    @property
    def weighs_signal(self) -> bool:
        """Whether it is a coefficient function: each column is the integral of a spline times a curve."""
        return self.is_call("ps", "ns", "bs") and self.arguments[0].is_call(SIGNAL)

    @property
    def form(self) -> Association:
        """Of a call that is an association."""
        return _form(self.name, self.options)

    @property
    def key(self) -> str:
        """Of a call in `HAPPENED`, however its event's name was quoted."""
        return f"{self.name}({self.arguments[0].name})"

    @property
    def label(self) -> str:
        """Its text, which for `fpca()` goes on to the left side that it is learnt from."""
        owner = dict(self.options).get("of")
        return f"{self.text} of {owner.text}" if owner else self.text

    def walk(self, stop_at: tuple[str, ...] = ()) -> Iterator["Expression"]:
        """This node and those below it, not looking inside calls of `stop_at`."""
        yield self
        if not self.is_call(*stop_at):
            for argument in self.arguments:
                yield from argument.walk(stop_at)

    def calls(self, *names: str) -> list["Expression"]:
        return [node for node in self.walk() if node.is_call(*names)]

    def columns(self, stop_at: tuple[str, ...] = ()) -> set[str]:
        return {
            node.name for node in self.walk((*stop_at, *ASSOCIATIONS, *HAPPENED)) if node.kind == "column"
        }


@functools.lru_cache(maxsize=256)
def _form(name: str, options: tuple[tuple[str, Any], ...]) -> Association:
    """One object for equal calls, since modules are slow to make and to compare."""
    return ASSOCIATIONS[name](**dict(options))


def column(name: str) -> Expression:
    return Expression("column", name, text=name)


def call(name: str, argument: Expression) -> Expression:
    return Expression(
        "call", name, (argument,), tuple(FUNCTIONS.get(name, {}).items()), f"{name}({argument.text})"
    )


def constant(value: float) -> Expression:
    return Expression("constant", value, text=f"{value:g}")


def operate(symbol: str, left: Expression, right: Expression) -> Expression:
    return Expression("operator", symbol, (left, right), text=f"({left.text} {symbol} {right.text})")


def parse_expression(text: str, response: bool = False, free_calls: bool = False) -> Expression:
    """Parse arithmetic, comparisons and listed calls. With `response`, the whole may be `Surv(...)`.

    With `free_calls`, any other name may be called too, and it is for the caller to know it.
    """
    parser = _Parser(text.strip(), free_calls)
    try:
        tree = ast.parse(parser.source, mode="eval").body
        return parser.convert(tree, 0, response)
    except ModelError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ModelError(
            f"Cannot read {text.strip()!r}. A name with spaces, or one such as `class` that Python reserves, "
            "needs `backticks`."
        ) from error


class _Parser:
    """Python's grammar reads the text, with a stand-in for each backticked name."""

    def __init__(self, text: str, free_calls: bool) -> None:
        self.text, self.free_calls = text, free_calls
        self.backticked: dict[str, str] = {}
        self.source = _QUOTED.sub(self._stand_in, text)

    def _stand_in(self, match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        self.backticked[key := f"_quoted_{len(self.backticked)}_"] = match[1]
        return key

    def convert(self, node: ast.AST, depth: int, response: bool = False) -> Expression:
        if depth > MAX_DEPTH:
            raise ModelError(f"An expression is nested more than {MAX_DEPTH} deep.")
        shown = re.sub(r"_quoted_\d+_", lambda key: f"`{self.backticked.get(key[0])}`", ast.unparse(node))

        def below(*children: ast.AST) -> tuple[Expression, ...]:
            return tuple(self.convert(child, depth + 1) for child in children)

        match node:
            case ast.Name() | ast.Attribute() if name := _dotted_name(node):
                return column(self.backticked.get(name, name))
            case ast.Constant(value=str() | int() | float()):
                return Expression("constant", _constant(node, shown), text=shown)
            case ast.Call(func=ast.Name(id=name), keywords=[]) if response and name in RESPONSES:
                return Expression("call", name, below(*node.args), text=shown)
            case ast.Call(func=ast.Name(id=name), args=[_, *_]) if self.free_calls and name not in FUNCTIONS:
                named = {str(keyword.arg): _constant(keyword.value, shown) for keyword in node.keywords}
                return Expression("call", name, below(*node.args), tuple(sorted(named.items())), shown)
            case ast.Call(func=ast.Name(id=name)) if name in SUMMARIES:
                if len(node.args) != 1 or node.keywords:
                    raise ModelError(f"{name}() goes over a subject's clusters, as in {name}(value(size)).")
                return Expression("call", name, below(*node.args), text=shown)
            case ast.Call(func=ast.Name(id=name)) if name == SIGNAL:
                named = {str(keyword.arg): _constant(keyword.value, shown) for keyword in node.keywords}
                return _signal(below(*node.args), named, shown)
            case ast.Call() if name := _dotted_name(node.func):
                options = _options(name, node, shown)
                if name in ASSOCIATIONS:
                    _check_form(name, options, len(node.args), shown)
                return Expression("call", name, below(node.args[0]), options, shown)
            case _ if operation := self._operation(node):
                return Expression(
                    "operator", _OPERATORS[type(operation[0])], below(*operation[1:]), text=shown
                )
        raise ModelError(
            f"{shown!r} cannot appear in a formula, which holds only columns, constants, arithmetic, "
            "comparisons and jmjax's own functions."
        )

    def _operation(self, node: ast.AST) -> tuple[ast.AST, ast.AST, ast.AST] | None:
        """The operator and its two operands, if the node is an operation that formulas have."""
        match node:
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
                return ast.Sub() if isinstance(sign, ast.USub) else ast.Add(), ast.Constant(0), node.operand
            case ast.BinOp(op=ast.BitXor()):
                raise ModelError(f"In {self.text!r}, write a power with ** instead of ^, as in I(year**2).")
            case _ if _is_misleading_logic(node):
                raise ModelError(
                    f"In {self.text!r}, write each comparison in full and in brackets, "
                    "as in (status == 1) | (status == 2)."
                )
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return node.op, node.left, node.right
            case ast.BoolOp(values=[*rest, last]):
                return node.op, rest[0] if len(rest) == 1 else ast.BoolOp(node.op, rest), last
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return op, node.left, right
        return None


def _signal(arguments: tuple[Expression, ...], named: dict[str, Any], shown: str) -> Expression:
    """`signal(ecg1, ecg50)` of numbered columns, or `signal(value(m), s, at=[0, 1])` of a marker."""
    usage = f"Write {shown} as signal(x1, x50) of numbered columns, or as signal(value(m), s, at=[0, 1])."
    if len(arguments) != 2 or arguments[1].kind != "column" or named.keys() - {"at"}:
        raise ModelError(usage)
    (first, last), given = arguments, named.get("at", ())
    at = given if isinstance(given, tuple) else (given,)
    if any(type(x) not in (int, float) for x in at) or any(a >= b for a, b in itertools.pairwise(at)):
        raise ModelError(f"In {shown}, at= must be numbers that rise.")
    if first.is_call(*ASSOCIATIONS) and len(at) in (1, 2):
        return Expression("call", SIGNAL, (first,), (("at", at), ("over", last.name)), shown)
    start, stop = (
        re.fullmatch(r"(.*?)([0-9]+)", each.name) if each.kind == "column" else None for each in arguments
    )
    if not (start and stop and start[1] == stop[1]):
        raise ModelError(usage)
    numbers = range(int(start[2]), int(stop[2]) + 1)
    if not 2 <= numbers.stop - numbers.start <= MAX_POSITIONS:
        raise ModelError(f"{shown} must name the first and the last of 2 to {MAX_POSITIONS:,} columns.")
    if len(at) == 2:
        at = tuple(at[0] + (at[1] - at[0]) * k / (len(numbers) - 1) for k in range(len(numbers)))
    if len(at) not in (0, len(numbers)):
        raise ModelError(f"In {shown}, at= must give the first and last positions, or all {len(numbers)}.")
    columns = tuple(column(f"{start[1]}{k:0{len(start[2])}}") for k in numbers)
    return Expression("call", SIGNAL, columns, (("at", at or tuple(numbers)),), shown)


def _check_form(name: str, options: tuple[tuple[str, Any], ...], unnamed: int, shown: str) -> None:
    if unnamed > 1:
        raise ModelError(f"In {shown}, name each argument after the marker, as in {name}(m, lag=1).")
    try:
        ASSOCIATIONS[name](**dict(options))
    except ModelError as error:
        raise ModelError(f"In {shown}, {error}") from None


def _is_misleading_logic(node: ast.AST) -> bool:
    """`a == 1 | b` would mean `a == (1 | b)`, and `a == 1 or 2` would always hold."""
    if isinstance(node, ast.Compare):
        sides = (node.left, *node.comparators)
        simple = len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn)
        return not simple or any(isinstance(side, ast.BinOp) and _joined(side) for side in sides)
    return any(isinstance(operand, ast.Constant) for operand in _joined(node))


def _joined(node: ast.AST) -> list[ast.expr]:
    """The operands of an `&`, `|`, `and` or `or`."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        return [node.left, node.right]
    return node.values if isinstance(node, ast.BoolOp) else []


def _dotted_name(node: ast.AST) -> str | None:
    """R-style names such as `alk.phos` are plain names here, never attribute access."""
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _options(function: str, node: ast.Call, shown: str) -> tuple[tuple[str, Any], ...]:
    """Every argument after the first, defaults included, so that equal calls are equal however written."""
    if function in RESPONSES:
        raise ModelError(f"{shown} must be an event's whole left side, with no argument names.")
    if function in _HABITS:
        raise ModelError(f"Unknown function {function!r}. Write {_HABITS[function]} instead.")
    if function not in FUNCTIONS:
        raise ModelError(unknown("function", function, [*FUNCTIONS, *RESPONSES, *SUMMARIES, SIGNAL]))
    names = FUNCTIONS[function]
    if not 1 <= len(node.args) <= 1 + len(names):
        raise ModelError(f"Write {shown} as {function}({', '.join(['x', *names])}).")
    given = dict(zip(names, node.args[1:], strict=False))
    for keyword in node.keywords:
        if keyword.arg in given:
            raise ModelError(f"{shown} gives {keyword.arg} twice.")
        if keyword.arg is None or keyword.arg not in names:
            raise ModelError(unknown(f"argument of {function}():", keyword.arg, names))
        given[keyword.arg] = keyword.value
    return tuple((names | {name: _constant(value, shown) for name, value in given.items()}).items())


def _constant(node: ast.AST, shown: str) -> Any:
    match node:
        case ast.Constant(value=int() | float() as value) if value > sys.float_info.max:
            raise ModelError(f"In {shown[:80]}, a number is too large.")
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float())):
            return -_constant(node.operand, shown)
        case ast.List() | ast.Tuple():
            return tuple(_constant(item, shown) for item in node.elts)
    raise ModelError(
        f"In {shown}, {ast.unparse(node)} must be a number, quoted text, True, False or a [list]."
    )
