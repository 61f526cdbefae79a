"""Formulas: `response ~ terms + (terms | id)`. formulaic expands the terms once the bars are cut out."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from formulaic import SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.formula import Formula as FormulaicFormula
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import Factor, Token

from jmjax.errors import ModelError
from jmjax.spec.expressions import Expression, column, parse_expression

MAX_LENGTH = 20_000
MAX_TERMS = 2_000

# A product of factors; the empty product is the intercept.
Term = tuple[Expression, ...]


@dataclass(frozen=True)
class RandomTerms:
    terms: tuple[Term, ...]
    group: str
    independent: bool


@dataclass(frozen=True)
class Formula:
    response: Expression
    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    random: tuple[RandomTerms, ...]

    def factors(self) -> Iterator[Expression]:
        """Every factor on the right side."""
        for term in (*self.terms, self.offsets, *(term for bar in self.random for term in bar.terms)):
            yield from term


@functools.lru_cache(maxsize=512)
def parse_formula(text: str) -> Formula:
    if len(text) > MAX_LENGTH:
        raise ModelError(f"A formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    try:
        tildes = [token.source_start or 0 for token in tokenize(text) if _has_operator(token, "~")]
        if len(tildes) != 1 or not text[: tildes[0]].strip():
            raise ModelError(f"{text!r} needs one ~, with the response on its left.")
        split = text.index("~", tildes[0])
        fixed, random = _cut_bars(text[split + 1 :])
        response = parse_expression(text[:split], response=True)
        terms = _terms(fixed)
    except (FormulaicError, SyntaxError, RecursionError) as error:
        raise ModelError(f"Cannot read the formula {text!r}: {str(error).splitlines()[0]}") from error
    offsets = [term for term in terms if len(term) == 1 and term[0].is_call("offset")]
    formula = Formula(
        response,
        tuple(term for term in terms if term not in offsets),
        tuple(term[0].arguments[0] for term in offsets),
        random,
    )
    if any(node.is_call("offset") for factor in (response, *formula.factors()) for node in factor.walk()):
        raise ModelError(f"In {text!r}, offset() must be a term of its own.")
    return formula


def _has_operator(token: Token, symbol: str) -> bool:
    return token.kind is Token.Kind.OPERATOR and symbol in token.token


def _cut_bars(text: str) -> tuple[str, tuple[RandomTerms, ...]]:
    """Take out each `(terms | id)`, leaving the fixed part."""
    tokens = list(tokenize(text))
    kept, random, resume = [], [], 0
    opened: list[int] = []
    for index, token in enumerate(tokens):
        if token.token == "(":
            opened.append(index)
        elif token.token == ")" and opened:
            opened.pop()
        elif _has_operator(token, "|"):
            after = [following.token for following in tokens[index + 2 : index + 4]]
            before = tokens[opened[0] - 1] if opened and opened[0] else None
            added = (before is None or before.token == "+") and (
                len(after) == 1 or after[1:] in (["+"], ["-"])
            )
            if len(opened) != 1 or after[:1] != [")"] or token.token not in ("|", "||") or not added:
                raise ModelError(
                    f"In {text.strip()!r}, add random effects in brackets with one grouping column, "
                    "as in year + (year | id)."
                )
            terms = _terms(text[(tokens[opened[0]].source_start or 0) + 1 : token.source_start])
            if not terms:
                raise ModelError(f"In {text.strip()!r}, a bracket of random effects has no terms.")
            random.append(RandomTerms(terms, tokens[index + 1].token, token.token == "||"))
            kept.append(text[resume : (before or tokens[opened[0]]).source_start])
            resume = (tokens[index + 2].source_start or 0) + 1
    fixed = "".join([*kept, text[resume:]]).strip()
    return fixed or ("1" if random else ""), tuple(random)


def _terms(text: str) -> tuple[Term, ...]:
    if not text.strip():
        raise ModelError("A formula has nothing where its terms should be. Write 1 for an intercept alone.")
    if _expanded_size(list(tokenize(text))) > MAX_TERMS:
        raise ModelError(f"{text.strip()[:80]!r} expands to more than {MAX_TERMS:,} terms.")
    parsed = FormulaicFormula(text)
    if not isinstance(parsed, SimpleFormula):
        raise ModelError(f"Cannot read the terms {text.strip()!r}.")
    return tuple(tuple(_factor(factor) for factor in term.factors if factor.expr != "1") for term in parsed)


def _factor(factor: Factor) -> Expression:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        raise ModelError(f"{factor.expr} is not a term. Put arithmetic inside I(), as in I(2 * year).")
    return (
        column(factor.expr)
        if factor.eval_method is Factor.EvalMethod.LOOKUP
        else parse_expression(factor.expr)
    )


def _expanded_size(tokens: list[Token]) -> float:
    """An upper bound on the number of terms, found without expanding them. Also refuses `year^2`."""
    # For each open bracket: finished summands, and the product before the current operand.
    levels: list[tuple[float, float, str]] = []
    total, product, operator, operand = 0.0, 1.0, ":", 1.0

    def joined() -> float:
        return min(product * operand + (product + operand if operator == "*" else 0), 1e9)

    for previous, token in zip([None, *tokens], tokens, strict=False):
        if previous is not None and previous.token in ("^", "**"):
            operand = min(operand ** min(int(token.token), 20), 1e9) if token.token.isdigit() else operand
        elif token.token == "(":
            levels.append((total, product, operator))
            total, product, operator = 0.0, 1.0, ":"
        elif token.token == ")" and levels:
            operand = total + joined()
            total, product, operator = levels.pop()
        elif token.kind is not Token.Kind.OPERATOR:
            operand = 1.0
        elif token.token in ("^", "**"):
            if operand == 1 and previous is not None:
                name = "year" if previous.token == ")" else previous.token
                raise ModelError(
                    f"In a formula, {name}{token.token}2 crosses a term with itself and is not a square. "
                    f"Write I({name}**2) or poly({name}, 2)."
                )
        elif token.token[0] in "+-":
            total, product, operator = total + joined(), 1.0, ":"
        else:
            product, operator = joined(), ":" if token.token == ":" else "*"
    return total + joined()
