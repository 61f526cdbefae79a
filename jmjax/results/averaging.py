"""`average`: predictions from a weighted mixture of models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.design import Design
from jmjax.data.history import read_history
from jmjax.data.split import Given, Tables
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.predict import mixture
from jmjax.predict.belief import Belief
from jmjax.results.base import Result
from jmjax.results.comparison import by_name, compare
from jmjax.results.forecasts import Quantiles, Request, Tabulate
from jmjax.results.plotting import ScorePlotting
from jmjax.results.scoring import Scoring
from jmjax.results.validation import check_same_events
from jmjax.spec.parts import as_list, check_choice, is_number

# Each criterion's column in `compare`, and what makes it the log of a weight.
CRITERIA = {"aic": ("aic", -0.5), "bic": ("bic", -0.5), "loo": ("elpd_loo", 1.0)}
# No formula can name this column.
_LAST_VISIT = "`last visit`"


def average(*results: Any, weights: Any = "equal", **named: Any) -> "Average":
    """A mixture of fits or posteriors of the same events: `average(a, b)` or `average(small=a, large=b)`.

    Args:
        results, named: the models, as `compare` takes them. Their markers may differ.
        weights: `"equal"`; a list, or a mapping from the names; the result of `cross_validate` on models of
            these names, for stacking; or, where `compare` allows, `"aic"` or `"bic"` for fits and `"loo"`
            for posteriors.
    """
    for name, given in named.items():
        if not isinstance(given, Result):
            raise ModelError(
                f"{name}= is neither a fit nor a posterior, and average's only option is weights=."
            )
    members = by_name("average", results, named)
    if not all(isinstance(member, Result) for member in members.values()):
        raise ModelError("average takes results of fit() or of sample(), and nothing else.")
    specs = {name: member.design.spec for name, member in members.items()}
    check_same_events(specs)
    if len({spec.time for spec in specs.values() if spec.markers}) > 1:
        raise ModelError("These models time their visits by different columns. Give all the same time=.")
    shares = _read_weights(members, weights)
    shares = shares / shares.max()
    return Average(members, tuple((shares / shares.sum()).tolist()))


def _read_weights(members: dict[str, Result], weights: Any) -> Float[Array, " model"]:
    if isinstance(weights, str):
        return _weights_by_rule(members, weights)
    if hasattr(weights, "stacking_weights"):
        weights = weights.stacking_weights(*members)
    if isinstance(weights, Mapping | pd.Series):
        if set(weights.keys()) != set(members):
            raise ModelError(f"weights must name exactly the models: {', '.join(map(repr, members))}.")
        weights = [weights[name] for name in members]
    values = list(weights) if isinstance(weights, list | tuple) or np.ndim(weights) == 1 else []
    if len(values) != len(members) or not all(map(is_number, values)) or min(values) < 0 or not any(values):
        raise ModelError(
            f"weights must be {len(members)} numbers, none below 0 and not all 0; got {repr(weights)[:80]}."
        )
    return np.array(values, float)


def _weights_by_rule(members: dict[str, Result], rule: str) -> Float[Array, " model"]:
    if rule == "stacking":
        raise ModelError("Stacking needs out-of-fold risks: give weights= the result of jm.cross_validate.")
    check_choice("weights", rule, ["equal", *CRITERIA])
    if rule == "equal":
        return np.ones(len(members))
    table, (column, scale) = compare(members), CRITERIA[rule]
    if column not in table:
        raise ModelError('weights="aic" and "bic" are for fits, and "loo" is for posteriors.')
    logs = scale * table[column].to_numpy()
    return np.exp(logs - logs.max())


@dataclass(frozen=True, repr=False, eq=False)
class Average(Scoring, ScorePlotting):
    """Estimates are weighted means. Intervals are the mixture's, so they widen where the models disagree."""

    members: dict[str, Result]
    _shares: tuple[float, ...]

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.members, self._shares, strict=True))

    @property
    def _used(self) -> list[tuple[Result, float]]:
        return [(self.members[name], weight) for name, weight in self.weights.items() if weight > 0]

    @property
    def _designs(self) -> Sequence[Design]:
        return [member.design for member, _ in self._used]

    @property
    def _beliefs(self) -> Sequence[tuple[Belief, float]]:
        return [(member._belief, weight) for member, weight in self._used]

    def _events(self, tabulate: Tabulate, request: Request) -> Quantiles:
        asked = self._for_members(request)
        answers = [(member._events(tabulate, asked), weight) for member, weight in self._used]
        return _mix(answers, request.probabilities)

    def _markers(
        self, request: Request, markers: str | Sequence[str] | None, measurement: bool, back_transform: bool
    ) -> Quantiles:
        """Each marker is averaged over the models that have it."""
        names, asked, answers = self._choose(markers, back_transform), self._for_members(request), []
        for member, weight in self._used:
            if own := [name for name in names if name in member.design.spec.markers]:
                answers.append((member._markers(asked, own, measurement, back_transform), weight))
        return _mix(answers, request.probabilities)

    def _categories(self, request: Request, markers: str | Sequence[str] | None) -> Quantiles:
        """Each marker is averaged over the models in which it is ordinal."""
        asked, answers, levels = self._for_members(request), [], dict[str, object]()
        for member, weight in self._used:
            own = {
                name: marker.levels
                for name, marker in member.design.spec.markers.items()
                if marker.is_ordinal and (markers is None or name in as_list(markers))
            }
            for name in (name for name in own if levels.setdefault(name, own[name]) != own[name]):
                raise ModelError(f"The models have different levels for {name!r}, which cannot be averaged.")
            if own:
                answers.append((member._categories(asked, list(own)), weight))
        if not levels or set(as_list(markers) if markers is not None else ()) - levels.keys():
            raise ModelError(
                "Only a marker that is ordinal in some model has categories. Use predict_markers."
            )
        return _mix(answers, request.probabilities)

    def _choose(self, markers: Any, back_transform: bool) -> list[str]:
        scales: dict[str, set[object]] = {}
        for name, marker in (pair for design in self._designs for pair in design.spec.markers.items()):
            side = marker.column if back_transform else marker.parsed.response
            scales.setdefault(name, set()).add((side, marker.codes))
        if not scales:
            raise ModelError("No model with any weight has markers, so there are no trajectories.")
        names = as_list(markers) or [markers]
        for name in list(scales) if markers is None else names:
            check_choice("marker", name, scales)
            if len(scales[name]) > 1:
                raise ModelError(
                    f"The models have different left sides for {name!r}, which cannot be averaged. Leave it "
                    "out of markers=, or use back_transform=True if they transform one column."
                )
        return list(scales) if markers is None else names

    def _for_members(self, request: Request) -> Request:
        """Models of different markers would each have their own last visit, so they are given the latest."""
        request = replace(request, probabilities=mixture.outline(request.probabilities))
        designs, visits, subjects = self._designs, request.visits, request.subjects
        if (
            request.landmark is not None
            or len({(frozenset(d.spec.measured), d.changing) for d in designs}) == 1
        ):
            return request
        histories = [read_history(design, visits, subjects, None, request.tables) for design in designs]
        each = [pd.Series(history.landmark, history.past.cohort.ids) for history in histories]
        latest = pd.concat(each, axis=1, join="inner").max(axis=1)
        specs = [design.spec for design in designs]
        visits, subjects, tables = given = Tables(specs, Given(visits, subjects, request.tables)).of(
            latest.index
        )
        roster = Tables(specs, given).roster
        timed = roster.frame.assign(**{_LAST_VISIT: latest.reindex(roster.ids).to_numpy()})
        visits, subjects = (timed, None) if subjects is None else (visits, timed)
        return replace(request, visits=visits, subjects=subjects, tables=tables, landmark=_LAST_VISIT)

    def __repr__(self) -> str:
        width = max(len(str(name)) for name in self.members)
        rows = [f"  {name!s:{width}}  {weight:.3f}" for name, weight in self.weights.items()]
        return "\n".join([f"Average of {len(rows)} models, with weights", *rows])


def _mix(answers: list[tuple[Quantiles, float]], wanted: Sequence[float]) -> Quantiles:
    """The rows that are given by every model that has their event or marker."""
    tables = [table for (table, _), _ in answers]
    _, part, *_, column = tables[0].columns
    for name in {name for table in tables for name in table.columns.symmetric_difference(tables[0].columns)}:
        raise ModelError(f"Only some models predict by {name!r}. Leave such markers out of markers=.")
    stacked = pd.concat(tables, ignore_index=True)
    member = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    row = stacked.groupby(list(stacked.columns[:-1]), sort=False, dropna=False).ngroup().to_numpy()
    first = np.unique(row, return_index=True)[1]
    # A model without a row has no weight in it, and borrows another's numbers.
    source, weights = np.tile(first[:, None], len(tables)), np.zeros((len(first), len(tables)))
    source[row, member], weights[row, member] = np.arange(len(row)), np.array([w for _, w in answers])[member]
    table = stacked.iloc[first]
    expected = sum(table[part].isin(own[part].unique()).to_numpy(int) for own in tables)
    order = table.groupby(["id", "landmark"], sort=False).ngroup().to_numpy().argsort(kind="stable")
    kept = order[((weights > 0).sum(1) == expected)[order]]
    source, weights = source[kept], weights[kept] / weights[kept].sum(1, keepdims=True)
    values = stacked[column].to_numpy()[source]
    mean = np.clip((values * weights).sum(1), values.min(1), values.max(1))
    outlines = np.concatenate([quantiles for (_, quantiles), _ in answers])
    table = table.iloc[kept].assign(**{column: mean}).reset_index(drop=True)
    return table, mixture.quantiles(outlines, source, weights, wanted)
