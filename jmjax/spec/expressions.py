"""Expressions inside a formula, parsed into plain data. Nothing is ever evaluated as Python."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS

MAX_DEPTH = 40

# Each function's arguments after the first, in order. They must be constants.
TRANSFORMS: dict[str, tuple[str, ...]] = {
    "ns": ("df", "knots", "boundary"),
    "bs": ("df", "knots", "degree", "boundary"),
    "poly": ("degree", "raw"),
    "C": ("reference",),
    **dict.fromkeys(["I", "log", "exp", "sqrt", "center", "scale", "first", "last", "offset"], ()),
}
_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**",
    ast.BitAnd: "&", ast.And: "&", ast.BitOr: "|", ast.Or: "|",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
}  # fmt: skip
_HABITS = {"factor": "C(x)", "as.factor": "C(x)", "cr": "ns(x, 3)", "log10": "I(log(x) / log(10))"}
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

    def walk(self, stop_at: tuple[str, ...] = ()) -> Iterator["Expression"]:
        """This node and those below it, not looking inside calls of `stop_at`."""
        yield self
        if not self.is_call(*stop_at):
            for argument in self.arguments:
                yield from argument.walk(stop_at)

    def columns(self, stop_at: tuple[str, ...] = ()) -> set[str]:
        return {node.name for node in self.walk((*stop_at, *ASSOCIATIONS)) if node.kind == "column"}


def column(name: str) -> Expression:
    return Expression("column", name, text=name)


def parse_expression(text: str, response: bool = False) -> Expression:
    """Parse arithmetic, comparisons and listed calls. With `response`, the whole may be `Surv(...)`."""
    quoted: dict[str, str] = {}

    def hide(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        quoted[key := f"_quoted_{len(quoted)}_"] = match[1]
        return key

    def convert(node: ast.AST, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise ModelError(f"An expression is nested more than {MAX_DEPTH} deep.")
        shown = re.sub(r"_quoted_\d+_", lambda key: f"`{quoted.get(key[0])}`", ast.unparse(node))

        def build(kind: str, name: str, *below: ast.AST, options: tuple[Any, ...] = ()) -> Expression:
            return Expression(kind, name, tuple(convert(child, depth + 1) for child in below), options, shown)

        match node:
            case ast.Name() | ast.Attribute() if name := _dotted_name(node):
                return column(quoted.get(name, name))
            case ast.Constant(value=str() | int() | float() as value):
                return Expression("constant", value, text=shown)
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign):
                return build(
                    "operator", "-" if isinstance(sign, ast.USub) else "+", ast.Constant(0), node.operand
                )
            case ast.BinOp(op=ast.BitXor()):
                raise ModelError(f"In {text!r}, write a power with ** instead of ^, as in I(year**2).")
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return build("operator", _OPERATORS[type(node.op)], node.left, node.right)
            case ast.BoolOp(values=[*rest, last]):
                left = rest[0] if len(rest) == 1 else ast.BoolOp(node.op, rest)
                return build("operator", _OPERATORS[type(node.op)], left, last)
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return build("operator", _OPERATORS[type(op)], node.left, right)
            case ast.Compare():
                raise ModelError(f"In {text!r}, bracket each comparison, as in (a > 0) & (a < 2).")
            case ast.Call(func=ast.Name(id="Surv"), keywords=[]) if response and depth == 0:
                return build("call", "Surv", *node.args)
            case ast.Call() if name := _dotted_name(node.func):
                return build("call", name, *node.args[:1], options=_options(name, node, shown))
        raise ModelError(
            f"{shown!r} cannot appear in a formula, which holds only columns, constants, arithmetic, "
            "comparisons and jmjax's own functions."
        )

    try:
        return convert(ast.parse(_QUOTED.sub(hide, text).strip(), mode="eval").body, 0)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ModelError(f"Cannot read {text.strip()!r}. A name with spaces needs `backticks`.") from error


def _dotted_name(node: ast.AST) -> str | None:
    """R-style names such as `alk.phos` are plain names here, never attribute access."""
    if isinstance(node, ast.Attribute):
        owner = _dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _options(function: str, call: ast.Call, shown: str) -> tuple[tuple[str, Any], ...]:
    signatures = {**TRANSFORMS, **dict.fromkeys(ASSOCIATIONS, ())}
    if function in _HABITS:
        raise ModelError(f"Unknown function {function!r}. Write {_HABITS[function]} instead.")
    if function not in signatures:
        raise ModelError(unknown("function", function, signatures))
    names = signatures[function]
    if not 1 <= len(call.args) <= 1 + len(names):
        raise ModelError(f"Write {shown} as {function}({', '.join(['x', *names])}).")
    given = dict(zip(names, call.args[1:], strict=False))
    for keyword in call.keywords:
        if keyword.arg in given:
            raise ModelError(f"{shown} gives {keyword.arg} twice.")
        if keyword.arg is None or keyword.arg not in names:
            raise ModelError(unknown(f"argument of {function}():", keyword.arg, names))
        given[keyword.arg] = keyword.value
    return tuple(sorted((name, _constant(node, shown)) for name, node in given.items()))


def _constant(node: ast.AST, shown: str) -> Any:
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List() | ast.Tuple():
            return tuple(_constant(item, shown) for item in node.elts)
    raise ModelError(
        f"In {shown}, {ast.unparse(node)} must be a number, quoted text, True, False or a [list]."
    )
