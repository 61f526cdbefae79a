"""Each baseline against its formula in the docs, written again with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, stats

import jmjax as jm
from jmjax.kernels.baselines import BASELINES, accelerated_law

KNOTS = [1.0, 3.0]


@pytest.fixture(scope="module")
def subjects():
    """A hazard with a pole at 0 and a hump, and some who enter late."""
    random = np.random.default_rng(3)
    x = random.normal(size=900)
    needed = random.exponential(size=900) * np.exp(-0.5 * x)
    time = np.minimum(
        2 * np.expm1(needed / 0.8) ** (1 / 2.5), 200 * random.exponential(size=900) ** (1 / 0.6)
    )
    start, censored = np.where(np.arange(900) % 3, 0, random.uniform(0, 2, 900)), random.uniform(2, 8, 900)
    table = {"id": range(900), "x": x, "start": start, "stop": np.minimum(time, censored)}
    return pd.DataFrame(table | {"dead": time < censored}).query("stop > start")


def of_law(law):
    def make(p, subjects):
        frozen = law(p["shape"], np.exp(p["log_median"]))
        return (
            lambda t: np.exp(p["Intercept"] + frozen.logpdf(t) - frozen.logsf(t)),
            lambda t: -np.exp(p["Intercept"]) * frozen.logsf(t),
        )

    return make


def gompertz(p, subjects):
    return lambda t: np.exp(p["Intercept"] + p["rate"] * t), None


def cubic_knots(subjects):
    return np.pad([0, *KNOTS, subjects["stop"].max()], 3, mode="edge")


def bspline(p, subjects):
    spline = interpolate.BSpline(cubic_knots(subjects), [p[f"log_hazard[{k + 1}]"] for k in range(6)], 3)
    return lambda t: np.exp(spline(t)), None


def mspline(p, subjects):
    knots, weights = cubic_knots(subjects), np.exp([p[f"log_weight[{k + 1}]"] for k in range(6)])
    spline = interpolate.BSpline(knots, 4 * weights / (knots[4:] - knots[:-4]), 3)
    return spline, spline.antiderivative()


def royston_parmar(p, subjects):
    times = subjects.query("dead")["stop"]
    edges = np.log([times.min(), *KNOTS, times.max()])
    slope = interpolate.BSpline(np.pad(edges, 2, mode="edge"), [p[f"slope[{k}]"] for k in (1, 1, 2, 3, 3)], 2)

    def cumulative(t):
        x = np.log(np.maximum(t, 1e-300))
        inside, rise = np.clip(x, edges[0], edges[-1]), slope.antiderivative()
        return np.exp(p["Intercept"] + rise(inside) - rise(0) + slope(inside) * (x - inside))

    return lambda t: cumulative(t) * slope(np.clip(np.log(t), edges[0], edges[-1])) / t, cumulative


FORMULAS = {
    "gompertz": gompertz,
    "lognormal": of_law(lambda shape, median: stats.lognorm(1 / shape, scale=median)),
    "loglogistic": of_law(lambda shape, median: stats.fisk(shape, scale=median)),
    "bspline": bspline,
    "mspline": mspline,
    "royston_parmar": royston_parmar,
}


def with_cumulative(baseline, p, subjects):
    hazard, cumulative = FORMULAS[baseline](p, subjects)
    grid = np.linspace(0, subjects["stop"].max(), 2001)
    return hazard, cumulative or interpolate.CubicSpline(grid, hazard(grid)).antiderivative()


def log_likelihood(baseline, p, subjects):
    hazard, cumulative = with_cumulative(baseline, p, subjects)
    start, stop, dead, x = subjects[["start", "stop", "dead", "x"]].to_numpy(float).T
    eta = p["x"] * x
    return (dead * (np.log(hazard(stop)) + eta) - np.exp(eta) * (cumulative(stop) - cumulative(start))).sum()


def model_of(baseline, scale=1.0):
    knots = [scale * knot for knot in KNOTS] if BASELINES[baseline].takes_knots else None
    return jm.JointModel(events={"death": jm.Event("Surv(start, stop, dead) ~ x", baseline, knots=knots)})


@pytest.mark.parametrize("baseline", FORMULAS)
def test_the_fit_is_the_maximum_of_the_documented_likelihood(baseline, subjects, tmp_path):
    fit = model_of(baseline).fit(subjects)
    found = fit.parameters["death"]
    assert fit.log_likelihood == pytest.approx(log_likelihood(baseline, found, subjects), abs=0.01)
    best = optimize.minimize(
        lambda values: -log_likelihood(baseline, dict(zip(found, values, strict=True)), subjects),
        list(found.values()),
        options={"maxiter": 10},
    )
    assert -best.fun < fit.log_likelihood + 0.01

    in_days = model_of(baseline, 365).fit(
        subjects.assign(start=subjects.start * 365, stop=subjects.stop * 365)
    )
    assert in_days.parameters["death"]["x"] == pytest.approx(found["x"], abs=1e-4)
    shift = subjects["dead"].sum() * np.log(365)
    assert in_days.log_likelihood + shift == pytest.approx(fit.log_likelihood, abs=1e-3)

    fit.save(tmp_path / "fit.jmjax")
    times = np.array([0.001, 0.5, 2, 6])
    curve = jm.load(tmp_path / "fit.jmjax").baseline_hazard(times)
    np.testing.assert_allclose(curve["estimate"], FORMULAS[baseline](found, subjects)[0](times), rtol=1e-6)
    total = fit.baseline_hazard(times, cumulative=True)["estimate"]
    np.testing.assert_allclose(
        total, with_cumulative(baseline, found, subjects)[1](times), rtol=1e-4, atol=1e-7
    )
    assert ((curve["lower"] < curve["estimate"]) & (curve["upper"] < 10 * curve["estimate"]))[1:].all()


@pytest.mark.parametrize("baseline", ["lognormal", "loglogistic"])
def test_a_law_whose_best_fit_is_its_weibull_limit_says_so(baseline, subjects):
    # A hazard that bends upwards, where these laws can only bend down.
    time = np.log1p(np.random.default_rng(0).exponential(5, len(subjects)))
    rising = subjects.assign(start=0.0, stop=time, dead=True)
    fit, weibull = model_of(baseline).fit(rising), model_of("weibull").fit(rising)
    assert fit.log_likelihood == pytest.approx(weibull.log_likelihood, abs=1e-3)
    assert "near a limit" in str(fit)
    pd.testing.assert_frame_equal(fit.hazard_ratios(), weibull.hazard_ratios(), rtol=1e-3)


@pytest.mark.parametrize(
    ("baseline", "second", "law"),
    [
        ("exponential", None, stats.expon()),
        ("weibull", 0.7, stats.weibull_min(0.7)),
        ("loglogistic", 2.0, stats.fisk(2.0)),
        ("lognormal", 4.0, stats.lognorm(1 / 4.0)),
        ("gompertz", 0.1, stats.gompertz(1 / 0.1, scale=1 / 0.1)),
    ],
)
def test_accelerated_laws(baseline, second, law):
    accelerated = accelerated_law(baseline, False)(np.float64(0))
    free = accelerated.from_reported(np.array([0.3, second][: 1 + bool(second)]))
    clock = np.array([0, 1e-4, 0.3, 1, 5, 30])
    with jax.enable_x64():
        value, pull_back = jax.vjp(jax.jit(accelerated.law), jnp.array(free), jnp.array(clock))
        gradients = pull_back((jnp.ones(6), jnp.ones(6)))
    cumulative, log_hazard = np.array(value)
    np.testing.assert_allclose(cumulative, -law.logsf(clock), rtol=1e-9, atol=1e-14)
    np.testing.assert_allclose(log_hazard[1:], law.logpdf(clock[1:]) - law.logsf(clock[1:]), atol=1e-8)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_knots_that_the_events_cannot_support_are_refused(subjects):
    late = subjects.query("dead")["stop"].max() + 1e-3
    for baseline, message in [("bspline", "too few events"), ("royston_parmar", "strictly between")]:
        with pytest.raises(jm.DataError, match=message):
            jm.JointModel(events={"e": jm.Event("Surv(stop, dead) ~ x", baseline, knots=[late])}).fit(
                subjects
            )
