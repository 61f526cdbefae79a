"""Simulated cohorts, as tables in the user's own columns."""

import abc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.design import Design, check_categories
from jmjax.data.history import check_reach
from jmjax.data.inverse import encode, solve
from jmjax.data.planned import MAX_SUBJECTS, Planned, design_of, jittered, plan
from jmjax.data.rows import Rows
from jmjax.data.tables import refuse
from jmjax.data.transforms import BASES, learns
from jmjax.errors import ModelError
from jmjax.kernels.baselines import BASELINES
from jmjax.kernels.joint import Parameters
from jmjax.predict.belief import Belief
from jmjax.simulate.cohort import Drawn, draw
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import as_list, is_count, is_number, refuse_unknown

Tables = tuple[pd.DataFrame | None, pd.DataFrame, dict[str, pd.DataFrame]]
POSTERIOR_DRAWS = 4096
CENSORED_WORDS, EVENT_WORDS = ("alive", "censored", "none", "no"), ("dead", "death", "died")


class Fitted(dict[str, dict[str, float]]):
    """Parameters with the design of the result that they came from, if any, which holds their knots."""

    def __init__(self, values: Any = (), design: Design | None = None) -> None:
        super().__init__(values)
        self.design = design


def design_for(spec: ModelSpec, parameters: Any, planned: Planned) -> Design:
    """The fitted one that the parameters came from, if it is of this model; otherwise the plan's."""
    design = parameters.design if isinstance(parameters, Fitted) else None
    same = ("markers", "events", "id", "time", "covariance", "rank", "origin")
    if design is not None and all(getattr(design.spec, name) == getattr(spec, name) for name in same):
        _check_within(design, planned)
        return design
    learnt = [call.text for call in spec.calls(*BASES) if learns(call)]
    learnt += [f"the baseline of {name!r}" for name, e in spec.events.items() if BASELINES[e.baseline].spline]
    if learnt:
        warnings.warn(
            f"The knots or centres of {', '.join(dict.fromkeys(learnt))} are taken from the planned cohort. "
            "A fit's coefficients mean something else with those: use fit.simulate, or give run_study or "
            "power the fit itself.",
            stacklevel=3,
        )
    return design_of(spec, planned)


def _check_within(design: Design, planned: Planned) -> None:
    check_categories(design, planned.cohort)
    check_reach(design, "The end of follow-up", planned.end)


@dataclass(frozen=True)
class Options:
    visit_times: Any = None
    follow_up: Any = None
    n: int | None = None
    dropout: float = 0.0
    jitter: float = 0.0
    missed: float = 0.0
    seed: Any = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        refuse_unknown("simulate", {k: v for k, v in given.items() if k not in names}, names)
        options = cls(**{name: value for name, value in given.items() if value is not None})
        if options.n is not None and not (is_count(options.n) and options.n <= MAX_SUBJECTS):
            raise ModelError(f"n must be a whole number from 1 to {MAX_SUBJECTS:,}; got {options.n!r}.")
        for name, what, most in (
            ("dropout", "rate", np.inf),
            ("jitter", "time", np.inf),
            ("missed", "share", 1),
        ):
            if not (is_number(value := getattr(options, name)) and 0 <= value <= most):
                raise ModelError(f"{name} must be a {what}, from 0 up{' to 1' * (most == 1)}; got {value!r}.")
        if options.seed is not None and not all(
            is_count(part, 0) for part in as_list(options.seed) or [None]
        ):
            raise ModelError(
                f"seed must be a whole number from 0 up, or a list of them; got {options.seed!r}."
            )
        return options


class SimulatingModel:
    spec: ModelSpec

    def simulate(
        self, parameters: Mapping[str, Mapping[str, float]], subjects: Any, **options: Any
    ) -> Tables:
        """A cohort under these parameters: `(visits, subjects, tables)`, which this model fits as they are.

        Args:
            parameters: `{part: {term: value}}`, with every term.
            subjects: a table of covariates, or how many if the model has none.
            visit_times: a list of times, or a table with the id, the time and any covariates that change.
            follow_up: the time at which follow-up ends, or a column of them.
            n: draw this many subjects from the table, with replacement.
            dropout: the rate at which subjects are censored earlier.
            jitter: each visit but the first is moved by up to this much either way.
            missed: the chance of missing each visit but the first.
            seed: a whole number, or a list of them.
        """
        chosen = Options.read(options)
        planned = plan(self.spec, subjects, chosen.visit_times, chosen.follow_up)
        design = design_for(self.spec, parameters, planned)
        truth = read_parameters(design, parameters)
        return _simulate(design, planned, lambda _: truth, chosen)


class Simulating(abc.ABC):
    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    def simulate(self, subjects: Any, **options: Any) -> Tables:
        """As `JointModel.simulate`: at a fit's estimates, or at one of a posterior's draws for each seed."""
        chosen, belief = Options.read(options), self._belief
        planned = plan(self.design.spec, subjects, chosen.visit_times, chosen.follow_up)
        _check_within(self.design, planned)

        def parameters(random: np.random.Generator) -> Parameters:
            one = (
                belief.best[0]
                if belief.best
                else belief.draws(POSTERIOR_DRAWS)[random.integers(POSTERIOR_DRAWS)]
            )
            return Parameters(one.coefficients, one.factor @ one.factor.T)

        return _simulate(self.design, planned, parameters, chosen)


def read_parameters(design: Design, given: Any) -> Parameters:
    if not (isinstance(given, Mapping) and all(isinstance(terms, Mapping) for terms in given.values())):
        raise ModelError(f"parameters must be {{part: {{term: value}}}}; got {repr(given)[:80]}.")
    layout = design.layout
    needed = "; ".join(f"{part}: {', '.join(terms)}" for part, terms in layout.nest(layout.names).items())
    values = layout.flatten(given, f"The terms are {needed[:2000]}.")
    for (part, term), value, kind in zip(layout.names, values, layout.kinds, strict=True):
        if not is_number(value) or (kind in ("scale", "shape") and value <= 0):
            raise ModelError(f"{term} of {part!r} cannot be {value!r}.")
    reported = np.array(values, float)
    if not layout.in_range(reported):
        raise ModelError(
            "The standard deviations and correlations under 'ranef' are not those of any covariance."
        )
    return layout.parameters_from_reported(reported)


def _simulate(
    design: Design,
    planned: Planned,
    parameters: Callable[[np.random.Generator], Parameters],
    options: Options,
) -> Tables:
    spec, random = design.spec, np.random.default_rng(options.seed)
    if (early := planned.entry < design.origin).any():
        problem = f"subjects: follow-up starts before the origin, {design.origin:g},"
        refuse(problem, planned.cohort.ids[early], "Start it later.", "subject")
    truth = parameters(random)
    if options.n is not None:
        planned = planned.take(spec, random.integers(len(planned.end), size=options.n))
    planned = jittered(planned, spec, options.jitter * random.uniform(-1, 1, len(planned.cohort.time)))
    drawn = draw(design, planned, truth, options.dropout, options.missed, random)
    subjects = planned.subjects.assign(**_outcome_columns(design, planned, drawn)).reset_index(drop=True)
    if planned.visits is None:
        return None, subjects, {}
    visits, kept = planned.visits.assign(**drawn.columns).reset_index(drop=True), drawn.held
    # A missed visit's row stays only for the covariates on it.
    if set(visits.columns) - {spec.id, spec.time, *spec.measured}:
        visits = visits.assign(**{name: visits[name].where(drawn.attended) for name in drawn.columns})
    else:
        kept = kept & drawn.attended
    return visits[kept].reset_index(drop=True), subjects, {}


def _outcome_columns(design: Design, planned: Planned, drawn: Drawn) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    flags: dict[str, list[str]] = {}
    advice = "Give each event that is not terminal a time column of its own, and write it plainly in Surv()."
    for name, outcome in drawn.outcomes.items():
        *start, stop, flag = design.spec.events[name].parsed.response.arguments
        known = design.spec.covariates.union(*(each.columns() for each in start)) - {design.spec.time}
        unknown = sorted(stop.columns() - known)
        if len(unknown) != 1 or not flag.columns():
            raise ModelError(f"The outcome of {name!r} cannot be written back. {advice}")
        time = solve(
            stop, unknown[0], outcome.stop, Rows.of_subjects(planned.cohort), design.evaluator, advice
        )
        if not np.allclose(columns.setdefault(unknown[0], time), time, rtol=1e-12, atol=0):
            raise ModelError(
                f"{unknown[0]!r} cannot hold the times of two events that can both happen. {advice}"
            )
        flags.setdefault(min(flag.columns()), []).append(name)
    for column, names in flags.items():
        usual = planned.subjects[column].dropna().unique().tolist() if column in planned.subjects else []
        # With a third value about, the one left over may name an event that the model does not have.
        if len(usual) > 2 or any(str(value).casefold() in EVENT_WORDS for value in usual):
            usual = [value for value in usual if str(value).casefold() in CENSORED_WORDS]
        expressions = [design.spec.events[name].parsed.response.arguments[-1] for name in names]
        columns[column] = encode(expressions, np.array([drawn.outcomes[n].status for n in names]), usual)
    return columns
