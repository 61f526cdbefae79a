"""Simulated cohorts, as tables in the user's own columns."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, cast

import numpy as np
import pandas as pd

from jmjax.data.design import Design
from jmjax.data.follow_up import check_entries
from jmjax.data.layout import Name
from jmjax.data.planned import MAX_SUBJECTS, Planned, jittered, plan
from jmjax.data.tables import refuse
from jmjax.errors import ModelError
from jmjax.kernels.joint import Parameters
from jmjax.predict.belief import Belief, over_states
from jmjax.results.parameters import (
    Nested,
    check_nested,
    check_within,
    design_for,
    read_parameters,
    same_model,
    with_design,
    without_unused,
)
from jmjax.simulate.cohort import Drawn, check_possible, draw
from jmjax.simulate.recording import Recorder
from jmjax.spec.model import ModelSpec
from jmjax.spec.parts import as_list, check_choice, is_count, is_number, refuse_unknown

Tables = tuple[pd.DataFrame | None, pd.DataFrame, dict[str, pd.DataFrame]]
POSTERIOR_DRAWS = 4096
TRUE_CLASS, TRUE_STATE = "true_class", "true_state"


@dataclass(frozen=True)
class Options:
    visit_times: Any = None
    follow_up: Any = None
    n: int | None = None
    dropout: float = 0.0
    jitter: float = 0.0
    missed: float = 0.0
    knots: str = "given"
    seed: Any = None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        refuse_unknown("simulate", {k: v for k, v in given.items() if k not in names}, names)
        options = cls(**{name: value for name, value in given.items() if value is not None})
        check_choice("knots=", options.knots, ["given", "planned"])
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


@dataclass(frozen=True)
class Simulator:
    """All that is the same for every seed, so that a study prepares it once."""

    design: Design
    planned: Planned
    options: Options
    parameters: Callable[[np.random.Generator], Parameters]

    def __post_init__(self) -> None:
        if self.design.spec.events and (early := self.planned.entry < self.design.origin).any():
            problem = f"subjects: follow-up starts before the origin, {self.design.origin:g},"
            refuse(problem, self.planned.cohort.ids[early], "Start it later.", "subject")
        planned = self.planned
        check_entries(
            self.design.spec, planned.following(self.design.origin, planned.end, True), planned.cohort
        )

    @classmethod
    def at(
        cls, spec: ModelSpec, values: Nested, subjects: Any, options: Options, spare: Collection[Name] = ()
    ) -> "Simulator":
        """`spare` are terms that the model need not have."""
        planned = plan(spec, subjects, options.visit_times, options.follow_up)
        design = design_for(spec, values, planned, options.knots == "planned")
        truth = read_parameters(design, without_unused(design, values, spare))
        return cls(design, planned, options, lambda _: truth)

    def __call__(self, seed: Any, n: int | None = None) -> Tables:
        planned, drawn = self.draw(seed, n)
        check_possible(self.design, drawn)
        return self.tables(planned, drawn, drawn.columns)

    def draw(self, seed: Any, n: int | None = None) -> tuple[Planned, Drawn]:
        spec, planned, options = self.design.spec, self.planned, self.options
        random = np.random.default_rng(seed)
        truth = self.parameters(random)
        if size := n or options.n:
            planned = planned.take(spec, random.integers(len(planned.end), size=size))
        planned = jittered(spec, planned, options.jitter * random.uniform(-1, 1, len(planned.cohort.time)))
        drawn = draw(self.design, planned, truth, options.dropout, options.missed, random)
        return drawn.planned, drawn

    def tables(self, planned: Planned, drawn: Drawn, measured: Mapping[str, Any]) -> Tables:
        spec = self.design.spec
        recorder, further = Recorder(self.design.single, planned, drawn.paths, drawn.end, drawn.checks), {}
        subjects = planned.subjects.assign(**recorder.subject_columns())
        if spec.classes > 1 and TRUE_CLASS not in spec.columns:
            subjects[TRUE_CLASS] = drawn.classes + 1
        subjects.index = pd.RangeIndex(len(subjects))
        for name in spec.tables:
            subject, columns = recorder.table(name)
            further[name] = pd.DataFrame({spec.id: subjects[spec.id].array.take(subject), **columns})
        if planned.schedule is None:
            return None, subjects, further
        # A missed visit's row stays only for the covariates on it.
        if set(planned.schedule.columns) - {spec.id, spec.time, *spec.measured}:
            if self.options.missed and spec.missing_flags:
                raise ModelError(
                    "With covariates in visit_times, missed= leaves empty cells that missing() would take "
                    "for its own. Leave missed= out."
                )
            kept = drawn.held
            measured = {name: pd.Series(v).where(drawn.attended).to_numpy() for name, v in measured.items()}
        else:
            kept = drawn.held & drawn.attended
        visits: Any = planned.visits(spec, kept, measured)
        if drawn.states is not None and TRUE_STATE not in spec.columns:
            visits[TRUE_STATE] = drawn.states[kept] + 1
        # The order is kept, unless that would change a covariate's reference.
        for marker in (m for m in spec.markers.values() if m.codes and m.column not in spec.covariates):
            visits[marker.column] = pd.Categorical(visits[marker.column], marker.codes, ordered=True)
        return visits, subjects, further


def read_values(spec: ModelSpec, given: Any) -> Nested:
    """`parameters` as the user gave them, which may be a fit."""
    if isinstance(given, Simulating):
        if not same_model(given.design.spec, spec):
            raise ModelError(
                "That fit is of another model. To carry its estimates and knots over, give fit.parameters, "
                "with the terms that differ put right."
            )
        return with_design(given.design, cast(Any, given).parameters, everywhere=True)
    check_nested(given)
    return given


class SimulatingModel:
    spec: ModelSpec

    def simulate(self, parameters: "Nested | Simulating", subjects: Any, **options: Any) -> Tables:
        """A cohort under these parameters: `(visits, subjects, tables)`, which this model fits as they are.

        Args:
            parameters: `{part: {term: value}}`, with every term; or a fit of this model.
            subjects: a table of covariates, or how many if the model has none.
            visit_times: a list of times, or a table with the id, the time and any covariates that change,
                or the name of a recurrent event at which, and at entry, the markers are measured.
            follow_up: the time at which follow-up ends, or a column of them.
            n: draw this many subjects from the table, with replacement.
            dropout: the rate at which subjects are censored earlier.
            jitter: each visit but the first is moved by up to this much either way.
            missed: the chance of missing each visit but the first.
            knots: `"planned"` lets plain numbers be the coefficients of knots and centres from the plan.
            seed: a whole number, or a list of them.
        """
        chosen = Options.read(options)
        return Simulator.at(self.spec, read_values(self.spec, parameters), subjects, chosen)(chosen.seed)


class Simulating(abc.ABC):
    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    def simulate(self, subjects: Any, **options: Any) -> Tables:
        """As `JointModel.simulate`: at a fit's estimates, or at one of a posterior's draws for each seed."""
        simulator = self._simulator(subjects, Options.read(options))
        return simulator(simulator.options.seed)

    def _simulator(self, subjects: Any, chosen: Options) -> Simulator:
        belief = over_states(self._belief)
        planned = plan(self.design.spec, subjects, chosen.visit_times, chosen.follow_up)
        check_within(self.design, planned)

        def parameters(random: np.random.Generator) -> Parameters:
            one = (
                belief.best[0]
                if belief.best
                else belief.draws(POSTERIOR_DRAWS)[random.integers(POSTERIOR_DRAWS)]
            )
            return one.parameters

        return Simulator(belief.design.whole, planned, chosen, parameters)
