"""Accelerated failure time with splines and on the age scale, against SciPy and simulation."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, interpolate, special, stats

import jmjax as jm
from jmjax.kernels.baselines import BASELINES, accelerated_law
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.precision import float64

TIMES = np.random.default_rng(0).uniform(1.2, 8, 300)


def spline_law(name):
    span, at_risk = (1.0, 9.0), np.stack([np.ones_like(TIMES), TIMES])
    curve = BASELINES[name].freeze(TIMES, *span, [3.0, 5.0])
    return accelerated_law(name, False).around(curve, TIMES, at_risk, span, [3.0, 5.0], 0.0)


def evaluate(law, free, clock):
    return law.law(law.table(free), clock)


@pytest.mark.parametrize("name", ["piecewise", "bspline", "mspline", "royston_parmar"])
def test_a_spline_law_integrates_its_hazard_from_zero_to_past_its_knots(name):
    law, log_clock = spline_law(name), np.linspace(-40, 2, 42001)
    free = np.random.default_rng(1).normal(0, 0.3, len(law.terms()))
    with float64():
        call = law, free, np.exp(log_clock)
        cumulative, log_hazard = map(np.asarray, executable(evaluate, *call)(*on_device(call)))
    expected = integrate.cumulative_simpson(np.exp(log_hazard + log_clock), x=log_clock, initial=0)
    np.testing.assert_allclose(cumulative, expected, rtol=1e-6, atol=1e-8)
    # No kink, at the boundary either.
    assert abs(np.diff(log_hazard, 2)).max() < 1e-4
    median = np.median(TIMES)
    ends = np.interp(np.log([1 / median, 1]), log_clock, cumulative)
    assert ends[1] - ends[0] == pytest.approx(
        150 / (TIMES.clip(max=median) - 1).mean() / 300 * (median - 1), 1e-5
    )


def test_a_spline_on_the_age_scale_with_a_marker_equals_brute_force(pbc):
    visits, subjects = (table[table["id"] <= 25] for table in pbc)
    subjects = subjects.assign(dead=subjects["status"] == "dead")
    death = jm.Event("Surv(years, dead) ~ value(y)", "bspline", knots=[60], scale="aft", time_offset="age")
    model = jm.JointModel({"y": jm.Marker("log(bili) ~ year + (1 | id)")}, {"death": death}, time="year")
    weights = np.array([-0.9, -0.2, 0.0, 0.7, 0.9])
    parameters = {
        "y": {"Intercept": 0.5, "year": 0.2, "sigma": 0.5},
        "death": {"Intercept": 4.4, "value(y)": -0.3}
        | {f"log_hazard[{k + 1}]": weights[k] for k in (0, 1, 3, 4)},
        "ranef": {"sd(y:Intercept)": 0.9},
    }
    age, years, dead = (subjects[name].to_numpy() for name in ("age", "years", "dead"))
    median, early = np.quantile((age + years)[dead], [0.5, 0.05]) * [1, 0.5]
    edges = np.log1p(np.array([age.min(), 60, (age + years).max()]) / early)
    spline = interpolate.BSpline(np.pad(edges, 3, "edge"), weights, 3)
    grid = np.linspace(0, 12, 120001)
    x = np.log1p(grid * median / early)
    inside = x.clip(edges[0], edges[-1])
    shape = np.exp(spline(inside) + spline(inside, 1) * (x - inside))
    total = interpolate.CubicSpline(grid, shape).antiderivative()
    rate = (age + years <= median)[dead].sum() / np.clip(median - age, 0, years).sum()
    level = rate * (median - age.min()) / (total(1) - total(age.min() / median))

    b, expected = np.linspace(-4, 4, 1601), []
    for person, start, stop, died in zip(subjects["id"], age, years, dead, strict=True):
        own, speed = visits[visits["id"] == person], np.exp(-4.4 + 0.3 * (0.5 + b))
        before, after = speed * start, speed * (start + np.expm1(0.06 * stop) / 0.06)
        log_hazard = np.log(level * total(after, 1) * speed) + 0.06 * stop
        residuals = (np.log(own["bili"]) - 0.5 - 0.2 * own["year"]).to_numpy()[:, None] - b
        density = stats.norm.logpdf(residuals, scale=0.5).sum(0) + stats.norm.logpdf(b, scale=0.9)
        density += died * log_hazard - level * (total(after) - total(before))
        expected.append(special.logsumexp(density) + np.log(b[1] - b[0]))
    with float64():
        found = model.bind(visits, subjects).subject_log_likelihood(parameters)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def cohort(law, effect, age, end, count=1500):
    random = np.random.default_rng(0)
    x, age = random.normal(size=count), age * random.uniform(0.8, 1.1, count)
    stretch = np.exp(effect * x)
    time = law.isf(law.sf(age / stretch) * random.uniform(size=count)) * stretch - age
    return pd.DataFrame({"id": range(count), "x": x, "age": age, "t": time.clip(max=end), "hit": time < end})


def test_gompertz_ages_are_recovered_predicted_and_simulated():
    subjects = cohort(stats.gompertz(2e-4, scale=10), 0.06, 75, 12)
    death = jm.Event("Surv(t, hit) ~ x", "gompertz", scale="aft", time_offset="age")
    fit = jm.JointModel(events={"death": death}).fit(subjects)
    found = fit.parameters["death"]
    assert found["x"] == pytest.approx(0.06, abs=0.01)
    alike = pd.DataFrame({"id": range(4000), "x": 1.0, "age": 80.0})
    law = stats.gompertz(1 / found["rate"], scale=np.exp(found["Intercept"] + found["x"]) / found["rate"])
    risks = fit.predict_risk(None, alike[:1], landmark=2, times=[5, 10], level=None)
    np.testing.assert_allclose(risks["risk"], 1 - law.sf([85, 90]) / law.sf(82), rtol=1e-6)
    drawn = fit.simulate(alike, follow_up=10, seed=1)[1]
    assert drawn["hit"].mean() == pytest.approx(1 - law.sf(90) / law.sf(80), abs=0.025)


@pytest.mark.parametrize(("baseline", "reason"), [("cox", "jump"), ("discrete", "Interval")])
def test_steps_are_refused(baseline, reason):
    with pytest.raises(jm.ModelError, match=reason):
        jm.Event("Surv(t, hit) ~ x", baseline, scale="aft")


def test_absurdly_steep_splines_do_not_look_likely(pbc):
    death = jm.Event("Surv(years, status == 'dead') ~ 1", "royston_parmar", scale="aft", time_offset="age")
    with float64():
        bound = jm.JointModel(events={"death": death}).bind(pbc[1])
        steep = {term: 1e9 if term.startswith("slope") else x for term, x in bound.initial["death"].items()}
        value = jax.jit(bound.log_likelihood)
        for sign in (1, -1):
            shifted = steep | {"Intercept": steep["Intercept"] + sign}
            assert not value({"death": shifted}) > value(bound.initial)
