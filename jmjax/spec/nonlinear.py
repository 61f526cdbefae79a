"""A marker whose right side is a curve: an expression in parameters that have formulas of their own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jmjax.errors import ModelError, unknown
from jmjax.kernels.associations import ASSOCIATIONS
from jmjax.kernels.bends import Bend, Combine, Number, Read
from jmjax.kernels.links import LINKS
from jmjax.kernels.nonlinear.ode import ODE
from jmjax.kernels.nonlinear.shapes import SHAPES, Argument, Shape
from jmjax.kernels.nonlinear.trees import Call, OfScalars
from jmjax.spec.expressions import FUNCTIONS, SPLINES, Expression, column, parse_expression
from jmjax.spec.formula import Formula, split_formula
from jmjax.spec.parts import check_choice, is_number
from jmjax.spec.registry import ADVICE, REGISTERED

ARITHMETIC = ("+", "-", "*", "/", "**")
MAX_PARAMETERS = 20
BAR = re.compile(r"\|\s*(`[^`]*`|[\w.]+)\s*\)")
WORD, CALLED = re.compile(r"\w+"), re.compile(r"(\w+)\s*\(")


@dataclass(frozen=True)
class Nonlinear:
    response: Expression
    expression: Expression
    # Each parameter's, in the order of `formulas`.
    links: Mapping[str, str]
    start: Mapping[str, float]
    # The registered functions that it calls, as they were when the marker was made.
    own: Mapping[str, OfScalars]

    @classmethod
    def of(
        cls, formula: str, names: Sequence[str], links: Mapping[str, str], start: Mapping[str, Any]
    ) -> "Nonlinear":
        """`names` are the keys of `formulas` that the family does not have."""
        left, right = split_formula(formula)
        expression = parse_expression(right, free_calls=True)
        own = {
            node.name: _registered(node)
            for node in expression.walk()
            if node.kind == "call" and node.name not in (*SHAPES, *FUNCTIONS)
        }
        passed = _passed(expression)
        chosen = {
            name: links.get(name, passed[name].link if name in passed else "identity") for name in names
        }
        return cls(parse_expression(left, response=True), expression, chosen, start, own)

    def __post_init__(self) -> None:
        if len(self.links) > MAX_PARAMETERS:
            raise ModelError(f"A curve may have up to {MAX_PARAMETERS} parameters; got {len(self.links)}.")
        for node in self.expression.walk():
            self._check(node)
        for name, link in self.links.items():
            check_choice(f"link for {name!r}:", link, LINKS)
        for name, value in self.start.items():
            check_choice("parameter in start=:", name, self.links)
            with np.errstate(all="ignore"):
                if not (is_number(value) and np.isfinite(LINKS[self.links[name]].apply(np.float64(value)))):
                    raise ModelError(
                        f"start= of {name!r} must be a number that its {self.links[name]} link allows; "
                        f"got {value!r}."
                    )

    @cached_property
    def data(self) -> list[Expression]:
        """The largest pieces that hold no parameter, and that any formula could hold."""

        def pieces(node: Expression) -> Iterator[Expression]:
            if self._is_data(node):
                yield from [node] * bool(node.columns())
            else:
                yield from (piece for below in node.arguments for piece in pieces(below))

        return list(dict.fromkeys(pieces(self.expression)))

    @property
    def formula(self) -> Formula:
        """With no terms: it only says what the curve reads."""
        return Formula(self.response, (), (), (), (), tuple(self.data))

    @property
    def meaning(self) -> object:
        """Equal for two markers whose parameters' terms mean the same."""
        return self.expression, self.links, self.own

    @property
    def passed(self) -> dict[str, Argument]:
        return _passed(self.expression)

    @property
    def solved(self) -> list[Expression]:
        """The calls of differential equations."""
        return self.expression.calls(
            *(name for name, own in self.own.items() if isinstance(own.function, ODE))
        )

    def bend(self, read: Callable[[Expression], Bend | None]) -> Bend:
        """`read` gives each parameter's predictor, and each piece of data unless it is to be split."""

        def convert(node: Expression) -> Bend:
            if node.kind == "constant":
                return Number(
                    int(node.name) if node.name % 1 == 0 and abs(node.name) < 2**31 else float(node.name)
                )
            found = read(node) if node.kind == "column" or (self._is_data(node) and node.columns()) else None
            if found is not None:
                link = self.links.get(node.name, "identity") if node.kind == "column" else "identity"
                return found if link == "identity" else Call(LINKS[link].inverse, (found,))
            arguments = tuple(map(convert, node.arguments))
            if node.kind == "operator":
                return Combine(node.name, arguments)
            if node.is_call("I"):
                return arguments[0]
            return Call(self.own.get(node.name) or SHAPES[node.name].function, arguments, node.options)

        return convert(self.expression)

    @cached_property
    def of_inputs(self) -> Bend:
        """Of the parameters' predictors, followed by the data."""
        return self.of_inputs_from(0)

    def of_inputs_from(self, first: int) -> Bend:
        inputs = [*map(column, self.links), *self.data]
        return self.bend(lambda node: Read(first + inputs.index(node)))

    def _is_data(self, node: Expression) -> bool:
        known = all(below.name in FUNCTIONS for below in node.walk() if below.kind == "call")
        return known and not node.columns() & self.links.keys()

    def _check(self, node: Expression) -> None:
        whole = self.expression.text
        if node.is_call(*ASSOCIATIONS, *SPLINES, "C", "offset", "strata", "count"):
            raise ModelError(f"{node.text} belongs in a parameter's formula, not in the curve {whole!r}.")
        if node.kind == "call" and node.name in SHAPES:
            _check_call(node, SHAPES[node.name])
        if self._is_data(node) and (node.columns() or node.kind == "constant"):
            return
        if any(below.is_text for below in node.arguments):
            raise ModelError(f"In {node.text}, text can only be compared with a column, by == or !=.")
        if node.kind == "operator" and node.name not in ARITHMETIC:
            raise ModelError(
                f"{node.text} jumps as a parameter moves, so it cannot be fitted. Write change_points() for "
                "a change of slope, or expit() for a step."
            )
        if node.kind == "call" and node.name not in (*SHAPES, *self.own, "I"):
            raise ModelError(f"In {node.text}, {node.name}() takes columns of the data alone.")


def _passed(expression: Expression) -> dict[str, Argument]:
    """What the built-in curves say of each name that is an argument by itself."""
    return {
        given.name: argument
        for node in expression.calls(*SHAPES)
        for given, argument in zip(
            node.arguments, SHAPES[node.name].for_count(len(node.arguments)), strict=False
        )
        if given.kind == "column" and argument.unit
    }


def _check_call(node: Expression, shape: Shape) -> None:
    given = dict(node.options)
    if (
        len(shape.for_count(len(node.arguments))) != len(node.arguments)
        or given.keys() - shape.options.keys()
    ):
        names = [a.name for a in shape.arguments] + ["..."] * bool(shape.repeated)
        raise ModelError(
            f"Write {node.text} as {node.name}({', '.join(names + [f'{o}=' for o in shape.options])})."
        )
    for option, meaning in shape.options.items():
        if not (is_number(given.get(option)) and given[option] > 0):
            raise ModelError(
                f"{node.text} needs {option}=, a number above 0 in the data's time unit: {meaning}."
            )


def _registered(node: Expression) -> OfScalars:
    functions = {name: own for name, own in REGISTERED.items() if callable(own) and not isinstance(own, type)}
    if node.name not in functions:
        raise ModelError(
            unknown("function", node.name, [*SHAPES, *functions]) + ADVICE.format(name=node.name)
        )
    function, numbers = functions[node.name], [1.0] * len(node.arguments)
    try:
        value = jax.eval_shape(lambda *each: function(*each, **dict(node.options)), *numbers)
    except Exception as error:  # A user's code may raise anything.
        reason = str(error).partition("\n")[0]
        raise ModelError(
            f"{node.text} must be a JAX function of {len(numbers)} numbers, and raised: {reason}"
        ) from error
    if getattr(value, "shape", None) != ():
        raise ModelError(f"{node.text} must give one number when each argument is one; got {value}.")
    return OfScalars(function)


def find_curve(
    formula: str,
    formulas: Mapping[str, str],
    of_family: Sequence[str],
    links: Mapping[str, str],
    start: Mapping[str, Any],
) -> Nonlinear | None:
    """`of_family` are the family's parameters, but for the location. A misspelt one makes no curve."""
    right = split_formula(formula)[1]
    words = set(WORD.findall(right))
    names = [name for name in formulas if name not in of_family and name in words]
    if not names:
        if start:
            raise ModelError(
                f"start= is for the parameters of a curve, and {formula!r} has none in formulas=."
            )
        for name in sorted(set(CALLED.findall(right)) & {*SHAPES, *REGISTERED} - FUNCTIONS.keys()):
            raise ModelError(
                f"{name}() makes {formula!r} a curve. Give each of its parameters a formula, as in "
                "formulas={'rate': '~ 1 + (1 | id)'}."
            )
        return None
    if BAR.search(right):
        raise ModelError(
            f"A random effect belongs in a parameter's formula, not in the curve {right.strip()!r}."
        )
    curve = Nonlinear.of(formula, names, links, start)
    read = curve.expression.columns()
    for name in (name for name in formulas if name in of_family and name in read):
        raise ModelError(f"{name!r} is a parameter of the family, so the curve's needs another name.")
    for name in (name for name in names if name not in read or not name.isidentifier()):
        raise ModelError(f"{name!r} has a formula, and is not a name in {curve.expression.text!r}.")
    return curve
