"""From a request to one model's table of predictions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jmjax.data.design import Design
from jmjax.data.history import IN_SEVERAL_CALLS, History, check_reach, read_history, read_times
from jmjax.data.inverse import undo_left_side
from jmjax.data.markers import MarkerDesign
from jmjax.data.tables import refuse
from jmjax.data.views import View, marker_views
from jmjax.errors import DataError, ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.families.ordinal import Chance
from jmjax.kernels.systems import EVENT_FREE
from jmjax.predict.belief import Belief
from jmjax.predict.choosing import is_plain, path_forecaster, risk_forecaster
from jmjax.predict.cure import CureForecaster
from jmjax.predict.forecast import Forecast, Forecaster
from jmjax.predict.markers import MarkerForecaster
from jmjax.predict.risk import EndingForecaster
from jmjax.predict.switching import (
    StateForecaster,
    SwitchingCure,
    SwitchingEndings,
    SwitchingMarkers,
)
from jmjax.runtime.memory import require
from jmjax.spec import processes, systems
from jmjax.spec.parts import as_list, check_choice
from jmjax.spec.switching import count_states

MAX_ROWS = 100_000_000
# At the peak, with the arrays that it is made from.
ROW_BYTES = 200

# A table without its interval, and each row's quantiles.
Quantiles = tuple[pd.DataFrame, Float[Array, "row probability"]]


@dataclass(frozen=True)
class Request:
    visits: Any
    subjects: Any
    landmark: Any
    times: Any
    within: Any
    # Of the quantiles. There may be none.
    probabilities: Sequence[float]
    draws: int | None
    tables: Any = None
    # For markers: covariates to set, each to one value or several.
    at: Any = None


Tabulate = Callable[[Belief, Request], Quantiles]


def risk_table(belief: Belief, request: Request) -> Quantiles:
    spec = belief.design.spec
    if not spec.events:
        raise ModelError("This model has no events, so it has no risks. Use predict_markers.")
    history, times, ahead = _read_ahead(belief.design, request, len(spec.events))
    once = [not (event.recurrent or event.transition) for event in spec.events.values()]
    kept = ahead[:, None] & ~(np.stack([risk.status for risk in history.past.events], 1) & once)[..., None]
    if not kept.any():
        raise DataError("Every subject has had the event by the landmark, so none is at risk.")
    forecast = risk_forecaster(belief, history, times).run(request.probabilities, request.draws)
    return _table(history, "event", list(spec.events), times, "risk", forecast, kept)


def count_table(belief: Belief, request: Request) -> Quantiles:
    spec = belief.design.spec
    names = [name for name in spec.events if processes.can_repeat(name, spec.events)]
    if not names:
        raise ModelError("No event of this model can happen twice, so it has no counts. Use predict_risk.")
    parts = [[systems.system_of(spec.events, [name]).event(name)] for name in names]
    history, times, ahead = _read_ahead(belief.design, request, len(names))
    for name in (name for name in names if spec.events[name].frailty == "positive_stable"):
        outcome = history.past.follow_up.outcomes[name]
        if (unwatched := outcome.stop <= outcome.start).any():
            refuse(
                f"A positive stable frailty has no mean, so {name!r} has no expected count at entry",
                history.past.cohort.ids[unwatched],
                "Give a later landmark, or use predict_risk.",
                "subject",
            )
    forecast = path_forecaster(belief, history, times, parts, counts=True).run(
        request.probabilities, request.draws
    )
    return _table(history, "event", names, times, "estimate", forecast, ahead[:, None])


def state_table(belief: Belief, request: Request) -> Quantiles:
    spec = belief.design.spec
    ends = systems.end_states(spec.events)
    if not (ends or spec.states):
        raise ModelError("This model has neither transitions nor terminal events, so it has no states.")
    system = systems.system_of(spec.events, [name for name, event in spec.events.items() if event.transition])
    parts = {state: [] for state in spec.states or [EVENT_FREE]}  # type: ignore[var-annotated]
    for state in system.living:
        parts[state].append(system.state(state))
    for name, state in ends.items():
        parts.setdefault(state, []).append(system.event(name))
    history, times, ahead = _read_ahead(belief.design, request, len(parts))
    forecaster: Forecaster
    if is_plain(system, history) and EVENT_FREE not in ends:
        forecaster = (SwitchingEndings if history.past.switches else EndingForecaster)(belief, history, times)
    else:
        forecaster = path_forecaster(belief, history, times, list(parts.values()))
    forecast = forecaster.run(request.probabilities, request.draws)
    return _table(history, "state", list(parts), times, "estimate", forecast, ahead[:, None])


def cure_table(belief: Belief, request: Request) -> Quantiles:
    spec = belief.design.spec
    events = {name: event for name, event in spec.events.items() if event.cure}
    if not events:
        raise ModelError("No event of this model has cure=, so it has no chance of cure.")
    history, times = _read(belief.design, request, len(events))
    follow_up, kept = history.past.follow_up, []
    for name, event in events.items():
        if event.transition and follow_up.states:
            state = follow_up.states.at(np.arange(len(times)), history.landmark)
            kept.append(state == spec.states.index(event.transition[0]))
        else:
            kept.append(~follow_up.outcomes[name].status)
    forecaster = SwitchingCure if history.past.switches else CureForecaster
    forecast = forecaster(belief, history).run(request.probabilities, request.draws)
    return _table(history, "event", list(events), times, "estimate", forecast, np.stack(kept, 1)[..., None])


def marker_table(
    belief: Belief, request: Request, names: str | Sequence[str] | None, measurement: bool, back: bool
) -> Quantiles:
    design = belief.design
    markers = choose_markers(design, names)
    history, times = _read(design, request, len(markers))
    views = marker_views(design, history, times, markers, request.at, measurement)
    forecast = _of_views(belief, request, history, times, views, measurement)
    for k, view in enumerate(views if back else ()):
        both = np.concatenate([forecast.estimate[:, k, :, None], forecast.quantiles[:, k]], -1).T
        raw = undo_left_side(view.marker.spec, both.reshape(len(both), -1), view.rows, design.evaluator)
        raw = raw.reshape(both.shape).T
        # A falling transformation turns the quantiles round.
        forecast.estimate[:, k], forecast.quantiles[:, k] = raw[..., 0], np.sort(raw[..., 1:], -1)
    return _view_table(history, times, views, forecast)


def _of_views(
    belief: Belief, request: Request, history: History, times: Array, views: Sequence[View], measurement: bool
) -> Forecast:
    _check_size(times.size * len(views))
    markers, rows = [view.marker for view in views], [view.rows for view in views]
    forecaster = _of_markers(history)(belief, history, times, markers, measurement, rows)
    return forecaster.run(request.probabilities, request.draws)


def _view_table(history: History, times: Array, views: Sequence[View], forecast: Forecast) -> Quantiles:
    kept = np.broadcast_to(np.stack([view.kept for view in views], 1)[..., None], forecast.estimate.shape)
    names = [view.marker.name for view in views]
    table, quantiles = _table(history, "marker", names, times, "estimate", forecast, kept)
    taken, (case, part, _) = {*table.columns, "lower", "upper"}, np.nonzero(kept)
    for place, name in enumerate(dict.fromkeys(name for view in views for name in view.labels), 2):
        labels = np.empty(kept.shape[:2], object)
        for k, view in enumerate(views):
            labels[:, k] = view.labels.get(name)
        table.insert(place, name + "_" * (name in taken), pd.Series(labels[case, part]).infer_objects())
    return table, quantiles


def category_table(belief: Belief, request: Request, names: str | Sequence[str] | None) -> Quantiles:
    markers = [m for m in choose_markers(belief.design, names) if names is not None or m.spec.is_ordinal]
    for marker in (marker for marker in markers if not marker.spec.is_ordinal):
        raise ModelError(f"{marker.name!r} is not ordinal, so it has no categories. Use predict_markers.")
    if not markers:
        raise ModelError("This model has no ordinal marker, so it has no categories. Use predict_markers.")
    history, times = _read(belief.design, request, sum(len(marker.spec.levels or ()) for marker in markers))
    views = [
        view._replace(
            marker=replace(view.marker, family=Chance(view.marker.family, score)),
            labels={"category": level, **view.labels},
        )
        for view in marker_views(belief.design, history, times, markers, request.at, True)
        for level, score in zip(
            view.marker.spec.levels or (), cast(Any, view.marker.family).scores, strict=True
        )
    ]
    return _view_table(history, times, views, _of_views(belief, request, history, times, views, False))


def latent_state_table(belief: Belief, request: Request) -> Quantiles:
    states = list(range(1, count_states(belief.design.spec.latent) + 1))
    history, times = _read(belief.design, request, len(states))
    forecast = StateForecaster(belief, history, times).run(request.probabilities, request.draws)
    return _table(history, "state", states, times, "estimate", forecast, np.ones((1, 1, 1), bool))


def _of_markers(history: History) -> type[MarkerForecaster]:
    return SwitchingMarkers if history.past.switches else MarkerForecaster


def choose_markers(design: Design, names: str | Sequence[str] | None) -> list[MarkerDesign]:
    markers = {marker.name: marker for marker in design.layout.markers}
    if not markers:
        raise ModelError("This model has no markers, so it has no trajectories.")
    chosen = as_list(names) or [names]
    for name in chosen if names is not None else ():
        check_choice("marker", name, markers)
    return [marker for name, marker in markers.items() if names is None or name in chosen]


def _read_ahead(
    design: Design, request: Request, parts: int
) -> tuple[History, Float[Array, "case time"], Bool[Array, "case time"]]:
    """With the times that are not before the landmark."""
    history, times = _read(design, request, parts)
    ahead = times >= history.landmark[:, None]
    # Each subject's own landmark may have passed a time. A time that no stated landmark can use is a mistake.
    own = request.within is None and (request.landmark is None or isinstance(request.landmark, str))
    if not (ahead.any() if own else ahead.any(0).all()):
        raise ModelError(
            f"The time {times.min():g} is before the landmark, {history.landmark.min():g}. times= are on the "
            "clock; within= counts on from the landmark."
        )
    return history, times, ahead


def _read(design: Design, request: Request, parts: int) -> tuple[History, Float[Array, "case time"]]:
    if (request.times is None) == (request.within is None):
        raise ModelError("Give either times=, on the clock, or within=, counted from the landmark.")
    name = "times" if request.within is None else "within"
    asked = read_times(name, getattr(request, name))
    history = read_history(design, request.visits, request.subjects, request.landmark, request.tables)
    _check_size(len(history.landmark) * parts * len(asked))
    times = asked + history.landmark[:, None] * (name == "within")
    check_reach(design, "A time", times, earliest=-np.inf)
    return history, times


def _check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ModelError(f"That is over {MAX_ROWS:,} predictions. Ask for fewer times or subjects at once.")
    require(ROW_BYTES * rows, f"A table of {rows:,} predictions", IN_SEVERAL_CALLS)


def _table(
    history: History,
    kind: str,
    parts: list[Any],
    times: Float[Array, "case time"],
    column: str,
    forecast: Forecast,
    kept: Bool[Array, "case #part #time"],
) -> Quantiles:
    kept = np.broadcast_to(kept, forecast.estimate.shape)
    case, part, time = np.nonzero(kept)
    estimate, ids = forecast.estimate[kept], history.past.cohort.ids
    if np.isnan(estimate).any():
        first = np.isnan(estimate).argmax()
        raise ModelError(
            f"The model is not finite for id {ids[case[first]]} by time {times[case, time][first]:g}. Check "
            "its functions of time, and look for extreme values."
        )
    columns = {
        "id": ids[case],
        kind: pd.Index(parts).take(part),
        "landmark": history.landmark[case],
        "time": times[case, time],
        column: estimate,
    }
    return pd.DataFrame(columns), forecast.quantiles[kept]
