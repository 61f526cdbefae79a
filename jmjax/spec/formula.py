"""Formulas: `response ~ terms + (terms | id)`. formulaic expands the terms once the bars are cut out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from formulaic import SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Token

from jmjax.errors import ModelError
from jmjax.spec.expressions import HISTORY, RESPONSES, Expression, column, parse_expression

MAX_LENGTH = 20_000
MAX_TERMS = 2_000
MAX_FACTORS = 6
_POWERS = ("^", "**")
_VARIABLE_KINDS = (Token.Kind.NAME, Token.Kind.PYTHON)

# A product of factors; the empty product is the intercept.
Term = tuple[Expression, ...]


@dataclass(frozen=True)
class RandomTerms:
    terms: tuple[Term, ...]
    group: str
    independent: bool
    # The column that tells apart the clusters within the group, as in `id:lesion`.
    cluster: str | None = None


@dataclass(frozen=True)
class Formula:
    response: Expression
    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    random: tuple[RandomTerms, ...]
    strata: tuple[Expression, ...]
    # Factors that the part reads through its other arguments.
    beside: tuple[Expression, ...] = ()
    # Those of its terms that each latent class has to itself. None leaves it to the default.
    by_class: tuple[Term, ...] | None = None
    # Whether they were written in `by_state()`, for latent states.
    by_state: bool = False

    def trajectory(self) -> Iterator[Expression]:
        """Every factor of the fixed and random terms."""
        for term in (*self.terms, *(term for bar in self.random for term in bar.terms)):
            yield from term

    def factors(self) -> Iterator[Expression]:
        """Every factor on the right side."""
        return itertools.chain(self.trajectory(), self.offsets, self.strata, self.beside)

    def calls(self, *names: str) -> list[Expression]:
        """Every call of these functions, on either side and at any depth."""
        return [call for call in self._every_call if call.name in names]

    @functools.cached_property
    def _every_call(self) -> list[Expression]:
        return [
            node for side in (self.response, *self.factors()) for node in side.walk() if node.kind == "call"
        ]


def split_formula(text: str) -> tuple[str, str]:
    """Its left and right sides."""
    if len(text) > MAX_LENGTH:
        raise ModelError(f"A formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    tildes = [token.source_start or 0 for token in _tokens(text) if _has_operator(token, "~")]
    if len(tildes) != 1 or not text[: tildes[0]].strip():
        raise ModelError(f"{text!r} needs one ~, with the response on its left.")
    split = text.index("~", tildes[0])
    return text[:split], text[split + 1 :]


@functools.lru_cache(maxsize=512)
def parse_formula(text: str) -> Formula:
    left, right = split_formula(text)
    response = parse_expression(left, response=True)
    fixed, random = _cut_bars(right)
    terms, by_class = _with_classes(fixed)
    apart = [term[0] for term in terms if len(term) == 1 and term[0].is_call("offset", "strata")]
    formula = Formula(
        response,
        tuple(term for term in terms if len(term) != 1 or term[0] not in apart),
        tuple(factor.arguments[0] for factor in apart if factor.name == "offset"),
        random,
        tuple(factor.arguments[0] for factor in apart if factor.name == "strata"),
        by_class=by_class,
        by_state=any(token.token.startswith("by_state(") for token in _tokens(fixed)),
    )
    for call in formula.calls("offset", "strata"):
        raise ModelError(f"In {text!r}, {call.name}() must be a term of its own.")
    for call in (call for call in formula.calls("missing") if call is not response):
        raise ModelError(f"{call.text} can only be a marker's whole left side.")
    for call in formula.calls(*HISTORY):
        if call.arguments[0].calls(*HISTORY):
            raise ModelError(f"In {call.text}, first() and last() cannot hold one another.")
    return _with_components(formula) if formula.calls("fpca") else formula


def misplaced_components(call: Expression) -> ModelError:
    return ModelError(
        f"{call.text} is all that differs between subjects. Write it once, in a marker's main formula, as "
        f"(0 + {call.text} | id), with no other random effect, value() or ranef()."
    )


def _with_components(formula: Formula) -> Formula:
    """`fpca()` is marked with the left side, so that equal calls in two markers differ."""
    call, *others = formula.calls("fpca", "value", "ranef")
    measured = formula.response.columns() and not formula.response.is_call(*RESPONSES)
    own, clusters = ([bar for bar in formula.random if bool(bar.cluster) == below] for below in (False, True))
    if others or not measured or [bar.terms for bar in own] != [((call,),)]:
        raise misplaced_components(formula.calls("fpca")[0])
    marked = replace(call, options=(*call.options, ("of", formula.response)))
    return replace(formula, random=(replace(own[0], terms=((marked,),)), *clusters))


@contextlib.contextmanager
def _reading(text: str, stood_for: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # On malformed text formulaic raises Python's errors as well as its own.
        reason = re.sub(r"x\d+", lambda name: stood_for.get(name[0], name[0]), str(error).partition("\n")[0])
        raise ModelError(f"Cannot read {text.strip()!r} as a formula: {reason}") from error


def _tokens(text: str) -> list[Token]:
    with _reading(text, {}):
        return list(tokenize(text))


def _symbol(token: Token) -> str:
    """An operator or bracket, or nothing for an operand, whose backticked name could look like one."""
    return token.token if token.kind in (Token.Kind.OPERATOR, Token.Kind.CONTEXT) else ""


def _has_operator(token: Token, symbol: str) -> bool:
    return symbol in _symbol(token)


def _cut_bars(text: str) -> tuple[str, tuple[RandomTerms, ...]]:
    """Take out each `(terms | id)`, leaving the fixed part."""
    tokens = _tokens(text)
    symbols, starts = [_symbol(token) for token in tokens], [token.source_start or 0 for token in tokens]
    kept, random, resume = [], [], 0
    opened: list[int] = []
    for index, symbol in enumerate(symbols):
        if symbol == "(":
            opened.append(index)
        elif symbol == ")" and opened:
            opened.pop()
        elif "|" in symbol:
            if len(opened) != 1 or not _is_added_bracket(symbols, opened[0], index):
                raise ModelError(
                    f"In {text.strip()!r}, add random effects in brackets with one grouping column, "
                    "as in year + (year | id)."
                )
            terms = _terms(text[starts[opened[0]] + 1 : starts[index]])
            if not terms:
                raise ModelError(f"In {text.strip()!r}, a bracket of random effects has no terms.")
            closing, bar = (
                symbols.index(")", index),
                RandomTerms(terms, tokens[index + 1].token, symbol == "||"),
            )
            # `id/lesion` stands for both `id` and `id:lesion`.
            random += [bar] * (symbols[index + 2] != ":")
            random += [replace(bar, cluster=tokens[index + 3].token)] if closing > index + 2 else []
            kept.append(text[resume : starts[max(opened[0] - 1, 0)]])
            resume = starts[closing] + 1
    fixed = "".join([*kept, text[resume:]]).strip()
    return fixed or ("1" if random else ""), tuple(random)


def _with_classes(text: str) -> tuple[tuple[Term, ...], tuple[Term, ...] | None]:
    """All the terms, and those in `by_class()` or `by_state()`, with an intercept unless it says `0 +`."""
    tokens = _tokens(text)
    found = [k for k, token in enumerate(tokens) if token.token.startswith(("by_class(", "by_state("))]
    if not found:
        return _terms(text), None
    k, symbols = found[0], [*map(_symbol, tokens), "+"]
    word, _, inside = tokens[k].token.partition("(")
    nested = symbols[:k].count("(") > symbols[:k].count(")")
    if found[1:] or nested or symbols[k - 1] != "+" or symbols[k + 1] not in ("+", "-"):
        raise ModelError(f"In {text!r}, add {word}() once, around its terms: age + {word}(year).")
    own = _terms(inside[:-1])
    for factor in (f for term in own for f in term if f.is_call("offset", "strata")):
        raise ModelError(f"{factor.text} has no coefficient, so it cannot be in {word}().")
    after = text[tokens[k + 1].source_start :] if tokens[k + 1 :] else ""
    terms = _terms(text[: tokens[k - 1].source_start] + after if k else "1" + after)
    added = [term for term in own if term and set(term) not in map(set, terms)]
    return tuple(sorted([*terms, *added], key=len)), own


def _is_added_bracket(symbols: list[str], opening: int, bar: int) -> bool:
    """Whether the symbols run `+ ( ... | group ) +`, where either end may be the formula's own."""
    closing = bar + 2 + 2 * (symbols[bar + 2 : bar + 4] in ([":", ""], ["/", ""]))
    return (
        (opening == 0 or symbols[opening - 1] == "+")
        and symbols[bar] in ("|", "||")
        and symbols[bar + 1 : bar + 2] + symbols[closing : closing + 1] == ["", ")"]
        and symbols[closing + 1 : closing + 2] in ([], ["+"], ["-"])
    )


def _terms(text: str) -> tuple[Term, ...]:
    tokens = _tokens(text)
    if not tokens:
        raise ModelError("A formula has nothing where its terms should be. Write 1 for an intercept alone.")
    _refuse_arithmetic(text.strip(), tokens)
    if _expanded_size(tokens) > MAX_TERMS:
        raise ModelError(f"{text.strip()[:80]!r} expands to more than {MAX_TERMS:,} terms.")
    written = {k: _factor(token) for k, token in enumerate(tokens) if token.kind in _VARIABLE_KINDS}
    terms = _expand(text, tokens, written)
    if any(len(term) > MAX_FACTORS for term in terms):
        raise ModelError(f"In {text.strip()[:80]!r}, a term has more than {MAX_FACTORS} factors.")
    kept = set(itertools.chain(*terms))
    for lost in (factor for factor in written.values() if factor not in kept):
        raise ModelError(
            f"In {text.strip()!r}, {lost.text} is in no term, because - removes terms. "
            "Leave it out, or write a difference as I(a - b)."
        )
    return _with_constants(terms)


def _with_constants(terms: tuple[Term, ...]) -> tuple[Term, ...]:
    """A `ps()` has no constant, so `x:ps(t)` brings `x` with it, and is the whole coefficient of `x`.

    A coefficient function's constant is that of its signal.
    """
    complete = list(terms)
    for term in complete:
        if sum(factor.is_call("ps") for factor in term) > 1:
            raise ModelError(
                f"{':'.join(f.text for f in term)}: a term may hold one ps(). Use ns() for the rest."
            )
        for basis in (factor for factor in term if factor.is_call("ps") or factor.weighs_signal):
            place = term.index(basis)
            others = (*term[:place], *basis.arguments * basis.weighs_signal, *term[place + 1 :])
            if others and set(others) not in map(set, complete):
                complete.append(others)
    return tuple(sorted(complete, key=len)) if len(complete) > len(terms) else terms


def _factor(token: Token) -> Expression:
    return column(token.token) if token.kind is Token.Kind.NAME else parse_expression(token.token)


def _expand(text: str, tokens: list[Token], written: dict[int, Expression]) -> tuple[Term, ...]:
    """formulaic sees a stand-in for each factor: never the user's code, and one name for equal calls."""
    stand_ins = {factor: f"x{k}" for k, factor in enumerate(dict.fromkeys(written.values()))}
    factors = {name: factor for factor, name in stand_ins.items()}
    words = [
        stand_ins[written[k]] if k in written else token.token.replace("in", "%in%")
        for k, token in enumerate(tokens)
    ]
    with _reading(text, {name: factor.text for name, factor in factors.items()}):
        expanded = SimpleFormula(DefaultFormulaParser().get_terms(" ".join(words)).root)
        return tuple(tuple(factors[f.expr] for f in term.factors if f.expr != "1") for term in expanded)


def _refuse_arithmetic(text: str, tokens: list[Token]) -> None:
    """Outside a call, `year^2`, `year*year` and `year - 2` would all quietly mean `year`."""
    symbols = [_symbol(token) for token in tokens]
    for index, token in enumerate(tokens):
        if symbols[index] in ("[", "]") or token.token == ".":
            raise ModelError(f"In {text!r}, name each term, and group terms with round brackets.")
        crossed = index > 1 and symbols[index - 1] in ("*", ":") and not symbols[index]
        if crossed and token.token == tokens[index - 2].token:
            raise _not_a_square(token.token)
        if symbols[index] in _POWERS and index > 0:
            if not symbols[index - 1]:
                raise _not_a_square(tokens[index - 1].token)
            if not _crosses_terms(tokens[:index]):
                raise ModelError(f"In {text!r}, a power crosses terms. Write a square as I((year - 1)**2).")
        is_exponent = index > 0 and symbols[index - 1] in _POWERS
        if is_exponent and token.token not in map(str, range(2, MAX_FACTORS + 1)):
            raise ModelError(f"In {text!r}, a power of terms must be a whole number from 2 to {MAX_FACTORS}.")
        if token.kind is Token.Kind.VALUE and token.token not in ("0", "1") and not is_exponent:
            raise ModelError(f"{token.token} is not a term. Put arithmetic inside I(), as in I(2 * year).")


def _not_a_square(name: str) -> ModelError:
    return ModelError(
        f"In a formula, {name}^2 and {name}*{name} cross a term with itself, and are not its square. "
        f"Write I({name}**2) or poly({name}, 2)."
    )


def _crosses_terms(tokens: list[Token]) -> bool:
    """Whether the bracket that ends these tokens holds several variables."""
    depth, variables = 0, set()
    for token in reversed(tokens):
        depth += (_symbol(token) == ")") - (_symbol(token) == "(")
        if depth <= 0:
            break
        if token.kind in _VARIABLE_KINDS:
            variables.add(token.token)
    return len(variables) > 1


def _expanded_size(tokens: list[Token]) -> float:
    """An upper bound on the number of terms, found without expanding them."""
    # For each open bracket: finished summands, and the product before the current operand.
    levels: list[tuple[float, float, str]] = []
    total, product, operator, operand = 0.0, 1.0, ":", 1.0

    def joined() -> float:
        return min(product * operand + (product + operand if operator == "*" else 0), 1e9)

    symbols = [_symbol(token) for token in tokens]
    for previous, symbol, token in zip(["", *symbols], symbols, tokens, strict=False):
        if previous in _POWERS:
            operand = min(operand ** int(token.token), 1e9)
        elif symbol == "(":
            levels.append((total, product, operator))
            total, product, operator = 0.0, 1.0, ":"
        elif symbol == ")" and levels:
            operand = total + joined()
            total, product, operator = levels.pop()
        elif not symbol:
            operand = 1.0
        elif symbol[0] in "+-":
            total, product, operator = total + joined(), 1.0, ":"
        elif symbol not in _POWERS:
            product, operator = joined(), ":" if symbol == ":" else "*"
    return total + joined()
