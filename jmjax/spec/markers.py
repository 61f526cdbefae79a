"""`Marker`: what is measured at visits."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from jmjax.errors import ModelError, unknown
from jmjax.kernels.families import Family
from jmjax.kernels.families.monotone import MONOTONE
from jmjax.kernels.families.ordinal import Categorical
from jmjax.spec.expressions import HISTORY, RESPONSES, Expression, column, constant
from jmjax.spec.formula import Formula, parse_formula
from jmjax.spec.nonlinear import Nonlinear, find_curve
from jmjax.spec.parts import check_choice, check_knots, check_text, check_whole, is_number, refuse_unknown
from jmjax.spec.predictors import check_predictor, parse_right_side
from jmjax.spec.registry import ADVICE, families
from jmjax.spec.scales import check_levels, check_scale, family_on_scale, scores_of
from jmjax.spec.serial import check_serial, obstacle, read_grid

MAX_CLUSTERS = 50


def _by_parameter(argument: str, given: Any) -> dict[str, Any]:
    if given is not None and not (isinstance(given, Mapping) and all(isinstance(k, str) for k in given)):
        raise ModelError(f"{argument}= must map parameters' names to values; got {given!r}.")
    return dict(given or {})


def number_or_column(argument: str, given: Any) -> Expression:
    if not (is_number(given) or (isinstance(given, str) and given)):
        raise ModelError(f"{argument}= must be a number or a column's name; got {given!r}.")
    return column(given) if isinstance(given, str) else constant(float(given))


@dataclass(init=False)
class Marker:
    """A repeated measurement: `Marker("log(bili) ~ year + (year | id)", family="gaussian")`.

    Args:
        formula: of the family's location. It may read a trait or another marker with `value()`.
        family, link: the distribution, and its location's link.
        formulas, links: for other parameters, by name: `formulas={"sigma": "~ age + (1 | id)"}`. Names that
            the family lacks are the parameters of a curve, which is then the right side of `formula`.
        start: values from which to search for a curve's parameters, if the default search fails.
        trials: of a binomial family, a number or a column.
        quantile: of the quantile family; by default the median.
        levels: of an ordinal family, from lowest to highest. Numbers and ordered categories need none.
        nonproportional: of an ordinal family, a formula whose effects differ between the thresholds.
        lower_limit, upper_limit: a number or a column, on the raw scale. A value at or past it is censored.
        knots: of `link="ispline"`.
        serial: a process beside the random effects and the noise: `"ar1"`, `"brownian"` or `"iou"`.
        shared: whether that process is part of `value()`.
        grid: its knots, or their number, if it is shared or the marker is not plainly Gaussian.
        max_clusters: the most that a subject may have in `(1 | id:lesion)`; by default, the most in the data.
    """

    formula: str
    family: str
    link: str | None
    formulas: Mapping[str, str]
    links: Mapping[str, str]
    start: Mapping[str, float]
    trials: int | str | None
    quantile: float | None
    levels: tuple[str | float, ...] | None
    nonproportional: str | None
    lower_limit: float | str | None
    upper_limit: float | str | None
    knots: tuple[float, ...] | None
    serial: str | None
    shared: bool | None
    grid: int | list[float] | None
    max_clusters: int | None
    # Whether its density is taken in each latent state. Its model decides, in `switching.settled`.
    switches = False

    def __init__(
        self,
        /,
        formula: str,
        family: str = "gaussian",
        *,
        link: str | None = None,
        formulas: Mapping[str, str] | None = None,
        links: Mapping[str, str] | None = None,
        start: Mapping[str, float] | None = None,
        trials: int | str | None = None,
        quantile: float | None = None,
        levels: Sequence[str | float] | None = None,
        nonproportional: str | None = None,
        lower_limit: float | str | None = None,
        upper_limit: float | str | None = None,
        knots: Sequence[float] | None = None,
        serial: str | None = None,
        shared: bool = False,
        grid: int | Sequence[float] | None = None,
        max_clusters: int | None = None,
        **extra: Any,
    ) -> None:
        refuse_unknown("Marker", extra, [field.name for field in fields(Marker)])
        check_text(formula, "y ~ year + (1 | id)")
        if not isinstance(family, str) or family not in families():
            raise ModelError(unknown("family", family, families()) + ADVICE.format(name=family))
        self.formula, self.family, self.link = formula, family, link
        self.formulas, self.links = _by_parameter("formulas", formulas), _by_parameter("links", links)
        self.start = {n: float(x) if is_number(x) else x for n, x in _by_parameter("start", start).items()}
        self.trials, self.quantile = trials, quantile
        self.levels = None if levels is None else check_levels(levels)
        self.nonproportional, self.lower_limit, self.upper_limit = nonproportional, lower_limit, upper_limit
        self.knots = None if knots is None else check_knots(knots, "a link")
        check_scale(self, self._main)
        self.serial, self.shared, self.grid = serial, None if shared is False else shared, read_grid(grid)
        self._check_parameters()
        self._check_formula()
        check_serial(self)
        self.max_clusters = max_clusters
        if max_clusters is not None:
            self.max_clusters = check_whole("max_clusters", max_clusters, 1, MAX_CLUSTERS)
            if not self.cluster:
                raise ModelError(f"max_clusters= is for (1 | id:lesion), and {formula!r} has no clusters.")

    @property
    def arguments(self) -> dict[str, Any]:
        """The first two, and any other that is given."""
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in given.items() if value is not None and value != {}}

    @property
    def is_ordinal(self) -> bool:
        return isinstance(families()[self.family], Categorical)

    @property
    def codes(self) -> tuple[str | float, ...] | None:
        """The levels that 1, 2, 3 and so on stand for, unless they stand for themselves."""
        return self.levels if self.levels and scores_of(self.levels) != self.levels else None

    @property
    def is_monotone(self) -> bool:
        """Whether its link is estimated."""
        return self.family == "gaussian" and isinstance(self.link, str) and self.link in MONOTONE

    @property
    def has_grid(self) -> bool:
        """Whether it has a process in its predictor, which is taken at knots, instead of in its errors."""
        return bool(self.serial and (self.shared or self.switches or obstacle(self)))

    @property
    def left_open(self) -> list[str]:
        """The arguments that fitting takes from the data."""
        needed = ["levels"] * self.is_ordinal + ["lower_limit", "upper_limit"] * self.is_monotone
        return [name for name in needed + ["knots"] * (self.link == "ispline") if getattr(self, name) is None]

    @property
    def limits(self) -> list[Expression | None]:
        given = {"lower_limit": self.lower_limit, "upper_limit": self.upper_limit}
        return [None if limit is None else number_or_column(name, limit) for name, limit in given.items()]

    @functools.cached_property
    def curve(self) -> Nonlinear | None:
        others = list(family_on_scale(self).roles)[1:]
        return find_curve(self.formula, self.formulas, others, self.links, self.start)

    @property
    def curve_parameters(self) -> Mapping[str, str]:
        """With their links."""
        return self.curve.links if self.curve else {}

    @property
    def _family_links(self) -> dict[str, str]:
        return {name: link for name, link in self.links.items() if name not in self.curve_parameters}

    @property
    def _main(self) -> Formula:
        return self.curve.formula if self.curve else parse_formula(self.formula)

    @functools.cached_property
    def distribution(self) -> Family:
        """The family, with this marker's choices."""
        family = family_on_scale(self)
        chosen = {
            **self._family_links,
            next(iter(family.roles)): family.link if self.is_monotone else self.link or family.link,
        }
        changed = [(name, link) for name, link in chosen.items() if link != family.roles[name].link]
        return replace(family, chosen_links=tuple(sorted(changed)))

    @functools.cached_property
    def own_texts(self) -> dict[str, str]:
        """The formulas of the parameters that are parts. A share has one even if it is constant."""
        _, *others = self.distribution.roles.items()
        texts = {name: "~ 1" for name, p in others if p.link not in ("identity", "log")} | dict(self.formulas)
        if self.nonproportional is not None:
            texts |= {name: self.nonproportional for name, role in others if role.shifts_threshold}
        return {name: texts[name] for name in (*self.curve_parameters, *dict(others)) if name in texts}

    @functools.cached_property
    def own_formulas(self) -> dict[str, Formula]:
        return {
            name: parse_right_side(text, f"The formula of {name!r}") for name, text in self.own_texts.items()
        }

    @property
    def known(self) -> dict[str, Expression]:
        """The family's parameters that are read from the data."""
        roles = self.distribution.roles
        return {name: number_or_column(name, getattr(self, name)) for name in roles if roles[name].is_known}

    @functools.cached_property
    def parsed(self) -> Formula:
        """Its factors include those of its other arguments."""
        beside = [factor for formula in self.own_formulas.values() for factor in formula.factors()]
        if self.nonproportional is not None:
            beside += parse_right_side(self.nonproportional, "nonproportional=").factors()
        beside += [*self.known.values(), *filter(None, self.limits)]
        beside += [column(self.cluster)] if self.cluster else []
        parsed = replace(self._main, beside=(*self._main.beside, *beside))
        return replace(parsed, response=column(f"missing({self.misses})")) if self.misses else parsed

    @functools.cached_property
    def cluster(self) -> str | None:
        """The column that tells a subject's clusters apart, if it has random effects by them."""
        bars = (bar for formula in (self._main, *self.own_formulas.values()) for bar in formula.random)
        return next((bar.cluster for bar in bars if bar.cluster), None)

    @property
    def misses(self) -> str | None:
        """The column whose empty cells it models, if its left side is `missing(column)`."""
        left = self._main.response
        return left.arguments[0].name if left.is_call("missing") else None

    @functools.cached_property
    def column(self) -> str:
        """The measurement: the left side's first column. Others, as in `dose / weight`, may be covariates."""
        return next(node.name for node in self.parsed.response.walk() if node.kind == "column")

    def _check_parameters(self) -> None:
        roles = family_on_scale(self).roles
        location, *others = roles
        # Thresholds, and the shape of a link, are the same for all.
        unknowns = [
            name for name in others if name in family_on_scale(self).parameters and not roles[name].is_known
        ]
        unknowns += self.curve_parameters
        for name in (*self.formulas, *self.links):
            if name not in unknowns:
                hint = " The main formula and link= are the location's." * (name == location)
                raise ModelError(unknown(f"{self.family} parameter", name, unknowns) + hint)
        for name, link in {**self._family_links, location: self.link}.items():
            estimated = list(MONOTONE) * (self.family == "gaussian" and name == location)
            if link is not None:
                check_choice(
                    f"{self.family} link", link, [roles[name].link, *roles[name].other_links, *estimated]
                )
        if (self.trials is None) == ("trials" in roles):
            raise ModelError(
                f"A {self.family} marker {'needs' if 'trials' in roles else 'takes no'} trials=."
            )

    def _check_formula(self) -> None:
        parsed, formula = self._main, self.formula
        if parsed.response.is_call(*RESPONSES) or not parsed.response.columns():
            raise ModelError(f"The left side of the marker {formula!r} must be a measured column.")
        texts = [formula, *self.own_texts.values()]
        for each, text in zip([parsed, *self.own_formulas.values()], texts, strict=True):
            check_predictor(each, text)
            if not (each.terms or each.random or (self.curve and text == formula)):
                raise ModelError(f"{text!r} has no terms. Write ~ 1 for an intercept alone.")
        if self.misses and (self.family != "bernoulli" or parsed.response.arguments[0].kind != "column"):
            raise ModelError(f"{parsed.response.text} takes a marker's plain column, and family='bernoulli'.")
        if self.column not in self.parsed.response.columns(stop_at=HISTORY):
            raise ModelError(f"The left side of {formula!r} must read {self.column!r} at the visit itself.")
