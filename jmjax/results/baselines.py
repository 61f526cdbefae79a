"""Baseline hazards as a table, each on its own clock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.design import Dataset, Design
from jmjax.data.events import EventDesign
from jmjax.data.history import check_reach, read_times
from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.cox import Cox
from jmjax.kernels.baselines.discrete import Discrete
from jmjax.kernels.baselines.spline_laws import SplineLaw
from jmjax.kernels.baselines.strata import Stratified, unstratified
from jmjax.predict.baselines import baseline_hazards
from jmjax.predict.belief import Belief, FirstState, SwitchingBelief
from jmjax.predict.mixed import by_class
from jmjax.predict.watch import on_own_clock
from jmjax.results.curves import curve_table
from jmjax.spec.latent import CLASS_PART

DEFAULT_TIMES = 200

Times = dict[str, Float[Array, " time"]]


def read_baseline_times(design: Design, times: Any) -> Times:
    events = design.single.layout.events
    if times is None:
        return {event.name: _spaced(event, *_fitted_range(design, event)) for event in events}
    times = read_times("times", times)
    if all(event.spec.clock == "forward" and not event.spec.time_offset for event in events):
        check_reach(design, "A time", times)
    elif times.min() < 0:
        raise ModelError(f"A time is {times.min():g}, but a baseline's clock starts at 0.")
    return dict.fromkeys(design.spec.events, times)


def followed_times(dataset: Dataset) -> Times:
    """As by default, but a clock with an offset spans these subjects' follow-up."""
    design, follow_up, times = dataset.design, dataset.follow_up, {}
    for event in design.layout.events:
        if event.spec.time_offset:
            bounds = np.stack([follow_up.entry, follow_up.outcomes[event.name].last])
            own = on_own_clock(dataset, event.name, np.arange(bounds.shape[1]), bounds)
            times[event.name] = _spaced(event, own.min(), own.max())
        else:
            times[event.name] = _spaced(event, *_fitted_range(design, event))
    return times


def baseline_table(
    belief: Belief, times: Times, probabilities: Sequence[float], cumulative: bool = False
) -> pd.DataFrame:
    if isinstance(belief, SwitchingBelief):
        return _of_one_class(FirstState(belief.design, belief.whole), times, probabilities, cumulative)
    if not ((latent := belief.design.spec.latent) and latent.has_terms):
        return _of_one_class(belief, times, probabilities, cumulative)
    each = [_of_one_class(own, times, probabilities, cumulative) for own in by_class(belief)]
    for k, table in enumerate(each):
        table.insert(1, CLASS_PART, k + 1)
    return pd.concat(each, ignore_index=True)


def _of_one_class(
    belief: Belief, times: Times, probabilities: Sequence[float], cumulative: bool
) -> pd.DataFrame:
    events, tables = belief.design.layout.events, []
    for event in events:
        strata = event.baseline.levels if isinstance(event.baseline, Stratified) else [None]
        hazards = baseline_hazards(belief, event, times[event.name], cumulative)
        labels = ({"event": event.name, "stratum": stratum} for stratum in strata)
        tables.append(curve_table(zip(labels, hazards, strict=True), times[event.name], probabilities))
    table = pd.concat(tables, ignore_index=True)
    return table if table["stratum"].notna().any() else table.drop(columns="stratum")


def _fitted_range(design: Design, event: EventDesign) -> tuple[float, float]:
    if event.spec.clock == "reset":
        return 0.0, design.span
    if not event.spec.time_offset:
        return design.origin, design.origin + design.span
    if isinstance(each := unstratified(event.baseline), Cox | Discrete):
        return float(each.origin), (each.times if isinstance(each, Cox) else each.ends)[-1]
    if isinstance(each, SplineLaw):
        return each.first * each.typical, each.last * each.typical
    if not event.baseline.spline:
        raise ModelError(
            f"The baseline of {event.name!r} runs on time plus {event.spec.time_offset!r}, whose range a "
            "result does not keep. Give times= on that clock."
        )
    return min(event.baseline.breaks()), max(event.baseline.breaks())


def _spaced(event: EventDesign, first: float, last: float) -> Float[Array, " time"]:
    return np.linspace(first, min(last, event.horizon or np.inf), DEFAULT_TIMES + 1)[1:]
