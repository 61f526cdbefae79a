"""The `priors=` argument: distributions for single terms, shrinkage for groups, and both as text."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

import jax
import numpy as np

from jmjax.errors import ModelError, unknown
from jmjax.runtime.precision import float64
from jmjax.spec.parts import is_number

MAX_TEXT = 200
# The NumPyro distributions that text may name.
DISTRIBUTIONS = (
    *("Normal", "StudentT", "Cauchy", "Laplace", "Logistic", "Uniform", "TruncatedNormal", "TruncatedCauchy"),
    *("HalfNormal", "HalfCauchy", "Exponential", "Gamma", "InverseGamma", "LogNormal", "Weibull", "Beta"),
)


@dataclass(frozen=True)
class _Positive:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not (is_number(value) and 1e-12 <= value <= 1e12) and (value, field.default) != (None, None):
                raise ModelError(
                    f"{type(self).__name__}: {field.name} must be a number above 0; got {value!r}."
                )


@dataclass(frozen=True)
class Ridge(_Positive):
    """Normal around zero, for each term's effect per standard deviation. `scale` is estimated if None."""

    scale: float | None = None


@dataclass(frozen=True)
class Lasso(_Positive):
    """Laplace around zero, for each term's effect per standard deviation. `scale` is estimated if None."""

    scale: float | None = None


@dataclass(frozen=True)
class Horseshoe(_Positive):
    """The regularised horseshoe (Piironen and Vehtari 2017), for effects per standard deviation.

    `expected` is a guess at how many of the terms matter, by default a fifth. `slab` is the scale of those.
    """

    expected: float | None = None
    slab: float = 2.0


@dataclass(frozen=True)
class LKJ(_Positive):
    """For the random effects' correlations. 1 is uniform, and more favours weaker correlations."""

    concentration: float = 1.0


@dataclass(frozen=True, repr=False)
class Scalar:
    """A NumPyro distribution for one number, with its support."""

    distribution: Any
    lower: float
    upper: float
    text: str

    def __repr__(self) -> str:
        return self.text


Shrinkage = Ridge | Lasso | Horseshoe
Choice = Scalar | Shrinkage | LKJ
Choices = Mapping[str, Mapping[str | tuple[str, ...], Choice]]
_OWN = {kind.__name__: kind for kind in (Ridge, Lasso, Horseshoe, LKJ)}


def read_priors(given: Any, parts: Collection[str]) -> Choices | None:
    """None for no priors, and an empty mapping for the defaults."""
    if given is None:
        return None
    if isinstance(given, str) and given == "default":
        return {}
    example = "{'death': {'value(bili)': 'Normal(0, 1)'}}"
    if not isinstance(given, Mapping) or not all(isinstance(terms, Mapping) for terms in given.values()):
        raise ModelError(f"priors must be 'default', or a mapping such as {example}; got {given!r}.")
    choices: dict[str, dict[Any, Choice]] = {}
    for part, terms in given.items():
        if part not in parts:
            raise ModelError("priors: " + unknown("part", part, parts))
        for key, prior in terms.items():
            try:
                names = key if isinstance(key, tuple) else [key]
                if not (names and all(isinstance(name, str) for name in names)):
                    raise ModelError("Name the terms in text.")
                choices.setdefault(part, {})[key] = _read_choice(prior)
            except ModelError as error:
                raise ModelError(f"The prior of {key!r} in {part!r}: {error}") from None
    return choices


def _read_choice(prior: Any) -> Choice:
    if isinstance(prior, Choice):
        return prior
    import numpyro.distributions as dist

    with float64():
        if isinstance(prior, str):
            return _parse(prior.strip())
        if isinstance(prior, dist.LKJ | dist.LKJCholesky):
            cholesky = prior.base_dist if isinstance(prior, dist.LKJ) else prior
            return LKJ(np.asarray(cholesky.concentration).tolist())
        if not isinstance(prior, dist.Distribution):
            raise ModelError(f"Give a NumPyro distribution, or text such as 'Normal(0, 1)'; got {prior!r}.")
        return scalar(prior)


def scalar(distribution: Any, text: str | None = None) -> Scalar:
    if distribution.shape() != () or distribution.is_discrete or type(distribution).__name__ == "Delta":
        raise ModelError("It must be a continuous distribution of one number.")
    distribution = jax.tree.map(lambda leaf: np.asarray(leaf, float), distribution)
    lower, upper = _support(distribution)
    if not lower < upper or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(distribution)):
        raise ModelError("It must cover a range of values.")
    return Scalar(distribution, lower, upper, text or _describe(distribution))


def _support(distribution: Any) -> tuple[float, float]:
    if type(distribution).__name__ == "TransformedDistribution":
        # NumPyro gives the last transform's whole range, even where the base fills only part of it.
        ends = np.array(_support(distribution.base_dist))
        for transform in distribution.transforms:
            ends = np.sort(transform(ends))
        return float(ends[0]), float(ends[1])
    support = getattr(distribution.support, "base_constraint", distribution.support)
    return float(getattr(support, "lower_bound", -np.inf)), float(getattr(support, "upper_bound", np.inf))


def _describe(distribution: Any) -> str:
    kind = type(distribution).__name__
    values = [f"{name}={float(getattr(distribution, name)):g}" for name in distribution.arg_constraints]
    if kind not in DISTRIBUTIONS and hasattr(distribution, "base_dist"):
        values.insert(0, _describe(distribution.base_dist))
    return f"{kind}({', '.join(values)})"


def _parse(text: str) -> Choice:
    """A call with plain numbers for arguments. Nothing in it is run."""
    import numpyro.distributions as dist

    match = re.fullmatch(r"(?:dist\.|jm\.)?(\w+)\s*(\(.*\))?", text) if len(text) <= MAX_TEXT else None
    try:
        call = ast.parse("call" + (match[2] or "()"), mode="eval").body if match else None
        if not (match and isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise ValueError
        arguments = [ast.literal_eval(node) for node in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
        if not all(map(is_number, [*arguments, *keywords.values()])) or "validate_args" in keywords:
            raise ValueError
    except (SyntaxError, ValueError, TypeError):
        raise ModelError(
            f"Write a name and numbers, such as 'Normal(0, 1)'; got {text[:MAX_TEXT]!r}."
        ) from None
    names = {name.casefold(): name for name in (*DISTRIBUTIONS, *_OWN, "Flat")}
    name = names.get(match[1].replace("_", "").casefold())
    if name is None:
        raise ModelError(unknown("distribution", match[1], names.values()))
    if name == "Flat":
        if arguments or keywords:
            raise ModelError("Flat() takes no arguments. For a range, write Uniform(low, high).")
        return scalar(dist.ImproperUniform(dist.constraints.real, (), ()), "Flat()")
    try:
        if name in _OWN:
            return _OWN[name](*arguments, **keywords)
        made = getattr(dist, name)(*map(float, arguments), **keywords, validate_args=True)
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{text} has wrong arguments. {error}") from None
    return scalar(made, name + (match[2] or "()"))


def match_terms(key: str | tuple[str, ...], terms: Sequence[str]) -> dict[str, bool]:
    """The terms that a key picks, and whether it names each outright and not through a `*`.

    A key is a name, several in a tuple or joined by `+`, or a pattern in which `*` is any text.
    """
    found: dict[str, bool] = {}
    for name in key if isinstance(key, tuple) else [key] if key in terms else _summands(key):
        # A category or a spline stands for all of its columns.
        named = [name] if name in terms else [t for t in terms if re.sub(r"\[[^]]*\]", "", t) == name]
        matched = named or [term for term in terms if fnmatchcase(term, re.sub(r"([\[?])", r"[\1]", name))]
        if not matched:
            raise ModelError(unknown("term", name, terms))
        found |= {term: bool(named) or found.get(term, False) for term in matched}
    return found


def _summands(key: str) -> list[str]:
    """Split at each `+` outside brackets."""
    names, depth = [""], 0
    for letter in key:
        depth += (letter in "([") - (letter in ")]")
        if letter == "+" and not depth:
            names.append("")
        else:
            names[-1] += letter
    return [name.strip() for name in names]
