"""Small seeded cohorts, drawn with NumPy alone. Time is `t` in `visits`, and follow-up ends at `stop`."""

import numpy as np
import pandas as pd
from scipy.special import expit


def draw_effects(rng, count, sds, correlation=0.0):
    """A (subject, 1) array for each effect, ready to broadcast against times."""
    matrix = (correlation + (1 - correlation) * np.eye(len(sds))) * np.outer(sds, sds)
    return (np.linalg.cholesky(matrix) @ rng.standard_normal((len(sds), count)))[..., None]


def draw_event_times(rng, log_hazard, horizon, steps=600):
    """Invert the cumulative hazard on a grid. `log_hazard(t)` is (subject, time); no event is infinity."""
    width = horizon / steps
    gained = np.exp(log_hazard((np.arange(steps) + 0.5) * width)) * width
    needed = rng.exponential(size=(len(gained), 1))
    spent = np.clip((needed - (gained.cumsum(1) - gained)) / gained, 0, 1).sum(1)
    return np.where(spent < steps, spent * width, np.inf)


def draw_schedule(rng, count, visits, horizon):
    """A visit at time 0, then one at random in each equal part of follow-up."""
    later = (np.arange(visits - 1) + rng.uniform(size=(count, visits - 1))) * horizon / (visits - 1)
    return np.hstack([np.zeros((count, 1)), later])


def tables(times, markers, event_times, censoring, **covariates):
    """`(visits, subjects)`, with the visits after the end of follow-up left out."""
    stop = np.minimum(event_times, censoring)
    columns = {name: np.ravel(values) for name, values in covariates.items()}
    ids = np.arange(len(stop))
    subjects = pd.DataFrame({"id": ids, "stop": stop, "dead": (event_times <= censoring) * 1, **columns})
    held = times <= stop[:, None]
    measured = {name: values[held] for name, values in markers.items()}
    return pd.DataFrame({"id": np.nonzero(held)[0], "t": times[held], **measured}), subjects


def straight_lines(count, seed, *, log_baseline=lambda t: -2.2 + 0.2 * np.log(t), sds=(0.8, 0.3)):
    """`y = 1 + 0.2 t + b0 + b1 t` with noise 0.4, and a log hazard of `baseline + 0.4 x + 0.6 value`."""
    rng = np.random.default_rng(seed)
    level, slope = draw_effects(rng, count, sds, 0.3)
    x = rng.standard_normal((count, 1))

    def value(t):
        return 1 + level + (0.2 + slope) * t

    death = draw_event_times(rng, lambda t: log_baseline(t) + 0.4 * x + 0.6 * value(t), 5)
    times = draw_schedule(rng, count, 6, 5)
    y = value(times) + rng.normal(0, 0.4, times.shape)
    return tables(times, {"y": y}, death, rng.uniform(3, 7, count).clip(max=5), x=x)


def sparse_binary(count, seed):
    """Three visits each of `logit p = -2 + 0.5 t + b`, with sd(b) 2.5: most subjects are all 0."""
    rng = np.random.default_rng(seed)
    (level,) = draw_effects(rng, count, [2.5])
    times = draw_schedule(rng, count, 3, 2)
    flag = rng.binomial(1, expit(-2 + 0.5 * times + level))
    return tables(times, {"flag": flag}, np.full(count, np.inf), 2.0)[0]


def awkward(count=36, seed=0):
    """Columns of every kind, following no model, with the awkward cases in the first few subjects.

    Subject 0 has no marker values, 1 has no `y`, 2 dies at a visit where the dose changes, 3 dies
    at time 2 exactly (a knot in the tests), and 4 is censored at time 0. `cause` is 0, 1 or 2.
    """
    rng = np.random.default_rng(seed)
    times = draw_schedule(rng, count, 6, 4)
    stop = rng.uniform(1, 4, count)
    stop[:6] = 3.1, 2.6, times[2, 3], 2.0, 0.0, 4.0
    cause = rng.integers(0, 3, count)
    cause[:6] = 1, 2, 1, 2, 0, 1
    markers = {name: rng.normal(0, 0.6, (count, 1)) + rng.normal(0, 0.5, times.shape) for name in "yvw"}
    markers |= {"flag": rng.binomial(1, 0.4, times.shape) * 1.0, "count": rng.poisson(2, times.shape) * 1.0}
    for values in markers.values():
        values[rng.uniform(size=times.shape) < 0.25] = np.nan
        values[0] = np.nan
    markers["y"][1] = np.nan
    dose = rng.integers(0, 3, times.shape) / 2
    dose[2, 2:4] = 0, 1
    markers |= {"dose": dose, "weeks": rng.uniform(1, 3, times.shape), "score": rng.normal(size=times.shape)}
    markers["score"][:, 1:][rng.uniform(size=(count, 5)) < 0.3] = np.nan
    visits, subjects = tables(
        times,
        markers,
        stop,
        np.inf,
        cause=cause,
        x=rng.standard_normal(count),
        sex=np.resize(["m", "f", "m"], count),
        onset=stop * rng.uniform(0.7, 1, count),
        diagnosed=(np.arange(count) % 2) * (stop > 0),
        entry=stop * rng.uniform(0.2, 0.6, count),
    )
    return visits, subjects.drop(columns="dead")


def straight_line_model(hazard="x + value(y)", baseline="weibull", marker="y ~ t + (t | id)"):
    """For `JointModel.from_dict`. Tests share the default, so that it compiles once."""
    death = {"formula": f"Surv(stop, dead) ~ {hazard}", "baseline": baseline}
    return {"markers": {"y": {"formula": marker}}, "events": {"death": death}, "time": "t"}


def sparse_binary_model():
    return {"markers": {"flag": {"formula": "flag ~ t + (1 | id)", "family": "bernoulli"}}, "time": "t"}
