"""Population curves and a treatment's effects, as tables."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.comparators.naive import markers_alone, needed_by
from jmjax.data.cohort import Cohort
from jmjax.data.design import Design, apply
from jmjax.data.history import check_reach, read_times
from jmjax.data.inverse import undo_left_side
from jmjax.data.markers import MarkerDesign
from jmjax.data.population import read_populations, treatment_values
from jmjax.data.rows import Rows
from jmjax.data.split import Given
from jmjax.errors import DataError, FitError, ModelError
from jmjax.infer.maximum_likelihood import maximise
from jmjax.kernels.arrays import Array
from jmjax.predict.belief import Belief, NormalBelief
from jmjax.predict.mixed import by_class, has_ratios
from jmjax.predict.population import standardise
from jmjax.predict.ratios import mean_predictor
from jmjax.results.baselines import baseline_table, read_baseline_times
from jmjax.results.curves import curve_table
from jmjax.results.forecasts import choose_markers
from jmjax.results.predicting import check_flags, tails
from jmjax.results.tables import ratio_kinds
from jmjax.runtime.collectives import of_whole_tables
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration
from jmjax.spec.latent import CLASS_PART
from jmjax.spec.parts import check_choice, refuse_unknown
from jmjax.spec.switching import has_states

DEFAULT_TIMES = 25
_ARGUMENTS = ("visits", "subjects", "tables", "times", "level")


class Population(abc.ABC):
    design: Design

    @property
    @abc.abstractmethod
    def _belief(self) -> Belief: ...

    @of_whole_tables
    def mean_trajectory(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        times: Any = None,
        at: Mapping[str, Any] | None = None,
        by: str | None = None,
        markers: str | Sequence[str] | None = None,
        naive: bool = True,
        back_transform: bool = False,
        level: float | None = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """`marker, curve, time, estimate, lower, upper`: the mean of each marker's left side.

        `curve` is `joint` (corrected for dropout: had everybody stayed), `survivors` (among those still free
        of terminal events) or `naive` (from a mixed model of that marker alone, fitted to these tables).
        Latent states have no curve of survivors.

        Args:
            visits, subjects, tables, times, at, by, level: as in `mean_risk`.
            markers, back_transform: as in `predict_markers`.
            naive: whether to fit the naive models, when there are visits.
        """
        names = [*_ARGUMENTS, "at", "by", "markers", "naive", "back_transform"]
        refuse_unknown("mean_trajectory", extra, names)
        check_flags(naive=naive, back_transform=back_transform)
        design, probabilities, curves = self.design.single, tails(level), []
        chosen, times = choose_markers(design, markers), _read_times(design, times, from_origin=False)
        for marker in chosen if back_transform else ():
            if len(marker.spec.parsed.response.columns()) > 1:
                raise ModelError(f"A mean of {marker.spec.parsed.response.text} cannot be back-transformed.")
        populations = list(self._populations(Given(visits, subjects, tables), at, by))
        alone, events = {}, design.spec.events.values()
        with_survivors = any(event.terminal for event in events) and not has_states(design.spec.latent)
        if naive and visits is not None and design.spec.events and not _is_class(design, by):
            alone = _fit_alone(design, visits, subjects, chosen)
        for labels, cohort, belief in populations:
            joint = standardise(belief, cohort, times, chosen, None, bool(probabilities), with_survivors)
            for k, marker in enumerate(chosen):
                own = {"joint": joint.mean[:, k]}
                if with_survivors:
                    own["survivors"] = joint.survivors[:, k]
                if alone:
                    found = standardise(
                        alone[marker.name], cohort, times, [marker], None, bool(probabilities)
                    )
                    own["naive"] = found.mean[:, 0]
                for curve, values in own.items():
                    if back_transform:
                        values = undo_left_side(
                            marker.spec, values, Rows(cohort, np.zeros(1, int)), design.evaluator
                        )
                    curves.append((_labels({"marker": marker.name, "curve": curve}, labels), values))
        return curve_table(curves, times, probabilities)

    @of_whole_tables
    def mean_risk(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        times: Any = None,
        at: Mapping[str, Any] | None = None,
        by: str | None = None,
        level: float | None = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """`event, time, estimate, lower, upper`: cumulative incidence from the origin, on average.

        For a recurrent event or a transition, it is the chance of at least one. All start in the first state.

        Args:
            visits, subjects, tables: whose covariates to average over. Outcomes play no part. They can be
                left out if `at` sets every covariate.
            times: by default evenly spaced over the fitted follow-up.
            at: covariates to set for everybody, each to one value or several: `{"age": [50, 70]}`.
                One that changes over time must be set.
            by: a covariate whose groups are averaged apart. It and those of `at` are added to the table.
                `"class"` gives each latent class's curve, among those who are likely to be in it.
            level: of the intervals, which carry the parameters' uncertainty. None leaves them out.
        """
        refuse_unknown("mean_risk", extra, [*_ARGUMENTS, "at", "by"])
        events, probabilities, curves = _events(self.design), tails(level), []
        times = _read_times(self.design, times)
        for labels, cohort, belief in self._populations(Given(visits, subjects, tables), at, by, False):
            risk = standardise(belief, cohort, times, intervals=bool(probabilities)).risk
            curves += [(_labels({"event": name}, labels), risk[:, k]) for k, name in enumerate(events)]
        return curve_table(curves, times, probabilities)

    def _populations(
        self, given: Given, at: Any, by: Any, markers: bool = True
    ) -> Iterator[tuple[dict[str, Any], Cohort, Belief]]:
        design, apart = self.design.single, _is_class(self.design, by)
        for labels, cohort in read_populations(design, given, at, None if apart else by, markers):
            for k, belief in enumerate(by_class(self._belief) if apart else [self._belief]):
                yield labels | {CLASS_PART: k + 1} if apart else labels, cohort, belief

    @of_whole_tables
    def treatment_effects(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        treatment: str,
        values: Sequence[Any] | None = None,
        times: Any = None,
        at: Mapping[str, Any] | None = None,
        level: float | None = 0.95,
        **extra: Any,
    ) -> pd.DataFrame:
        """`part, contrast, measure, effect, time, estimate, lower, upper`.

        For an event, `measure` is `hazard_ratio` or `risk_difference`, and `effect` is `direct` (with the
        markers as they would be untreated), `mediated` (the rest, through the markers) or `total`. For a
        marker it is the `total` effect's `mean_difference`. An accelerated event has a `time_ratio`, a
        logit in discrete time an `odds_ratio`, and under cure the ratio's name starts with `latency_`.
        Latent classes have no one ratio.

        Args:
            treatment: a covariate.
            values: the reference, then those to compare with it. By default its categories or its two values.
            visits, subjects, tables, times, at, level: as in `mean_risk`, but with one value each in `at`.
        """
        refuse_unknown("treatment_effects", extra, [*_ARGUMENTS, "treatment", "values", "at"])
        design, belief, probabilities, curves = self.design.single, self._belief, tails(level), []
        times, markers = _read_times(design, times), design.layout.markers
        check_choice("covariate", treatment, design.spec.covariates - {design.spec.time})
        given = Given(visits, subjects, tables)
        values = treatment_values(design, given, treatment) if values is None else values
        setting = {**(at or {}), treatment: values} if isinstance(at, Mapping | None) else at
        arms = list(read_populations(design, given, setting, None))
        if len({labels[treatment] for labels, _ in arms}) != max(len(arms), 2):
            raise ModelError("values= needs two or more different values, and at= one for each covariate.")
        (reference, control), intervals = arms[0], bool(probabilities)
        untreated = standardise(belief, control, times, markers, None, intervals)
        for labels, treated in arms[1:]:
            contrast = {"contrast": f"{labels[treatment]} vs {reference[treatment]}"}
            whole = standardise(belief, treated, times, markers, None, intervals)
            worlds = ((control, control), (treated, control), (treated, treated))
            risks = (
                untreated.risk,
                standardise(belief, treated, times, (), control, intervals).risk,
                whole.risk,
            )
            logs = [
                mean_predictor(belief, own, times, through) for own, through in worlds if has_ratios(design)
            ]
            for k, name in enumerate(design.spec.events):
                measures: dict[str, Sequence[Array]] = dict.fromkeys(
                    _ratio_names(design, name, treatment) if logs else (), logs
                )
                for measure, found in (measures | {"risk_difference": risks}).items():
                    for effect, first, last in (("total", 0, 2), ("direct", 0, 1), ("mediated", 1, 2)):
                        change = found[last][:, k] - found[first][:, k]
                        row = {"part": name, **contrast, "measure": measure, "effect": effect}
                        curves.append((row, np.exp(change) if found is logs else change))
            for k, marker in enumerate(markers):
                row = {"part": marker.name, **contrast, "measure": "mean_difference", "effect": "total"}
                curves.append((row, whole.mean[:, k] - untreated.mean[:, k]))
        return curve_table(curves, times, probabilities)

    def baseline_hazard(
        self, times: Any = None, level: float | None = 0.95, *, cumulative: bool = False, **extra: Any
    ) -> pd.DataFrame:
        """`event, time, estimate, lower, upper`: the hazard where every term of its formula is zero.

        `times` are on each baseline's own clock. With `strata()` there is a `stratum` column too. Under cure
        it is the hazard of those who are not cured. `cumulative` gives its integral.
        """
        refuse_unknown("baseline_hazard", extra, ["times", "level", "cumulative"])
        check_flags(cumulative=cumulative)
        _events(self.design)
        return baseline_table(self._belief, read_baseline_times(self.design, times), tails(level), cumulative)


def _is_class(design: Design, by: Any) -> bool:
    """A covariate of that name comes first."""
    return by == CLASS_PART and design.spec.classes > 1 and by not in design.spec.covariates


def _ratio_names(design: Design, name: str, treatment: str) -> list[str]:
    """What `exp` of a difference in its predictor is. There is none if the baseline differs too."""
    event = design.spec.events[name]
    if treatment in event.baseline_columns:
        return []
    return ["latency_" * bool(event.cure) + f"{ratio_kinds(design)[name]}_ratio"]


def _events(design: Design) -> list[str]:
    if not design.spec.events:
        raise ModelError("This model has no events, so it has no hazard and no risks.")
    return list(design.spec.events)


def _spaced(design: Design, count: int) -> Float[Array, " time"]:
    if not design.spec.events:
        raise ModelError("This model has no follow-up to span. Give times=.")
    return design.origin + design.span * np.linspace(0, 1, count)


def _read_times(design: Design, times: Any, from_origin: bool = True) -> Float[Array, " time"]:
    times = _spaced(design, DEFAULT_TIMES) if times is None else read_times("times", times)
    check_reach(design, "A time", times, None if from_origin else -np.inf)
    return times


def _fit_alone(design: Design, visits: Any, subjects: Any, markers: list[MarkerDesign]) -> dict[str, Belief]:
    beliefs: dict[frozenset[str], Belief] = {}
    needs = {marker.name: needed_by(design.spec, marker.name) for marker in markers}
    for name, parts in needs.items():
        if parts in beliefs:
            continue
        alone = markers_alone(design, parts)
        try:
            with Progress(None) as progress:
                estimate, _ = maximise(apply(alone, visits, subjects), Integration(), progress)
            if estimate.problem:
                raise FitError(estimate.problem)
        except (DataError, FitError) as error:
            raise type(error)(f"The naive model of {name!r} failed; naive=False skips it. {error}") from None
        beliefs[parts] = NormalBelief(alone, estimate.free, estimate.approximation)
    return {name: beliefs[parts] for name, parts in needs.items()}


def _labels(own: dict[str, Any], covariates: dict[str, Any]) -> dict[str, Any]:
    """A covariate that shares its name with one of the table's columns gets an underscore."""
    taken = {*own, "time", "estimate", "lower", "upper"}
    return own | {name + "_" * (name in taken): value for name, value in covariates.items()}
