"""Whether latent classes are all that links markers to events."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from jmjax.data.design import freeze
from jmjax.data.split import Given
from jmjax.errors import FitError, ModelError
from jmjax.infer.maximum_likelihood import maximise
from jmjax.results.classes import count_classes
from jmjax.results.comparison import compare
from jmjax.results.counts import Counts
from jmjax.results.fit import Fit
from jmjax.runtime.progress import Progress
from jmjax.spec.events import Event
from jmjax.spec.integration import Integration
from jmjax.spec.model import ModelSpec


def against_shared_effects(fit: Fit, given: Given) -> pd.DataFrame:
    count_classes(fit.design)
    if fit.design.spec.priors is not None:
        raise ModelError("A likelihood-ratio test needs a fit without priors=.")
    dataset, inner = freeze(_with_effects(fit.design.spec), *given), fit.design.layout
    outer = dataset.design.whole.layout
    if not set(inner.names) <= set(outer.names) or Counts.of(dataset).outcomes != fit.counts.outcomes:
        raise ModelError("independence_test needs the tables that were fitted.")
    # From the fit itself, so that the classes stay the same ones.
    near = np.append(np.zeros(len(outer.coefficients)), fit.estimate.free[len(inner.coefficients) :])
    near[[outer.position[name] for name in inner.coefficients]] = fit.estimate.free[: len(inner.coefficients)]
    with Progress(None) as progress:
        estimate, _ = maximise(dataset.near(near), Integration(), progress)
    larger = Fit(dataset.design.with_baselines(estimate.baselines), Counts.of(dataset), estimate)
    if estimate.problem:
        raise FitError(
            f"With ranef() in the hazards, the fit failed. {estimate.problem}", estimate.at_fault, larger
        )
    return compare(fit, larger).iloc[1:][["statistic", "test_df", "p_value", "note"]].reset_index(drop=True)


def _with_effects(spec: ModelSpec) -> ModelSpec:
    events = {}
    for name, event in spec.events.items():
        read = {call.arguments[0].name for call in event.associations}
        added = [
            f" + ranef(`{own}`)"
            for own, formula in spec.predictors.items()
            if formula.random and own not in read
        ]
        events[name] = Event(**{**event.arguments, "formula": event.formula + "".join(added)})
    if events == spec.events:
        raise ModelError("There is nothing to test: no hazard leaves out a marker that has random effects.")
    return replace(spec, events=events)
