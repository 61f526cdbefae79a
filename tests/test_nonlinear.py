"""Nonlinear trajectories, against brute force in NumPy and SciPy, closed forms and simulated truth."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.stand_ins import stand_ins
from jmjax.kernels.nonlinear import shapes
from jmjax.spec.registry import REGISTERED

OWN = "~ 1 + (1 | id)"
TIMES = np.array([0, 0.25, 0.5, 1, 2, 3, 4, 5, 6, 7, 8, 9])


@pytest.fixture
def register():
    before = dict(REGISTERED)
    yield jm.register
    REGISTERED.clear()
    REGISTERED.update(before)


def joint(markers, terms):
    events = {"death": jm.Event(f"Surv(years, status) ~ {terms}", "exponential")}
    return jm.JointModel(markers, events, time="year")


def area(curve, start, stop, decay=0.0):
    shares = np.linspace(0, 1, 101)[:, None, None]
    times = start + (stop - start) * shares
    return (stop - start) * integrate.simpson(curve(times) * np.exp(decay * (times - stop)), dx=0.01, axis=0)


def test_every_form_of_two_curves_equals_brute_force(register):
    register("saturating", lambda t, half: jax.lax.cond(half > 0, lambda: t / (half + t), lambda: 0 * t))
    size = jm.Marker(
        "size ~ level + dose * exp(-rate * year)",
        formulas={"level": "~ I(year**2)", "rate": "~ offset(log(dose)) + (1 | id)"},
        links={"rate": "log"},
        lower_limit=1.0,
    )
    count = jm.Marker(
        "n ~ 2 * saturating(year, half)", "poisson", formulas={"half": OWN}, links={"half": "log"}
    )
    terms = {
        "value(size)": 0.2,
        "slope(size)": 0.3,
        "curvature(size, lag=0.5)": -0.05,
        "area(size, window=1, lag=0.5)": 0.15,
        "average(size, decay=2)": -0.25,
        "change(size)": 0.4,
        "expected(n)": 0.1,
        "value(size.rate)": 0.3,
    }
    parameters = {
        "size": {"sigma": 0.4},
        "size.level": {"Intercept": 1.0, "I(year ** 2)": -0.03},
        "size.rate": {"Intercept": -0.5},
        "n.half": {"Intercept": 0.2},
        "death": {"Intercept": -2.0, **terms},
        "ranef": {"sd(size.rate:Intercept)": 0.4, "sd(n.half:Intercept)": 0.3},
    }
    parameters["ranef"]["cor(size.rate:Intercept,n.half:Intercept)"] = 0.5
    subjects = pd.DataFrame({"id": range(12), "years": np.linspace(2.5, 4, 12), "status": [1, 0, 1] * 4})
    subjects["dose"] = np.linspace(1, 2, 12)
    visits = pd.DataFrame({"id": np.arange(1, 12).repeat(3), "year": [0, 1, 2.4] * 11})
    random = np.random.default_rng(0)
    visits["size"] = 0.8 + 1.5 * np.exp(-visits["year"]) + 0.4 * random.normal(size=33)
    visits["n"] = random.poisson(1 + visits["year"])
    with jax.enable_x64(True):
        model = joint({"size": size, "n": count}, " + ".join(terms))
        bound = model.bind(visits, subjects, integration={"method": "gauss_hermite", "nodes": 11})
        found = np.asarray(bound.subject_log_likelihood(parameters))

    z = np.array(np.meshgrid(*[np.linspace(-5.5, 5.5, 27)] * 2)).reshape(2, -1)
    first, second = 0.4 * z[0], 0.3 * (0.5 * z[0] + 0.75**0.5 * z[1])

    def brute_force(who):
        dose, end, own = who.dose, who.years, visits[visits["id"] == who.id]
        rate, half = dose * np.exp(first - 0.5), np.exp(0.2 + second)

        def curve(t):
            return 1 - 0.03 * t**2 + dose * np.exp(-rate * t)

        def hazard(t):
            lagged = np.maximum(t - 0.5, 0)
            read = [
                curve(t),
                -0.06 * t - dose * rate * np.exp(-rate * t),
                -0.06 + dose * rate**2 * np.exp(-rate * lagged),
                area(curve, np.maximum(lagged - 1, 0), lagged),
                area(curve, 0, t, 2) * 2 / -np.expm1(-2 * t),
                curve(t) - curve(0),
                np.exp(2 * t / (half + t)),
                first - 0.5,
            ]
            return np.exp(-2 + sum(w * x for w, x in zip(terms.values(), read, strict=True)))

        pieces = [(0, 0.5), (0.5, 1.5), (1.5, end)]
        accrued = sum(integrate.fixed_quad(lambda t: hazard(t[:, None]).T, *p, n=10)[0] for p in pieces)
        t, y, n = (own[name].to_numpy()[:, None] for name in ("year", "size", "n"))
        total = np.where(y <= 1, stats.norm.logcdf(1, curve(t), 0.4), stats.norm.logpdf(y, curve(t), 0.4))
        total += stats.poisson.logpmf(n, np.exp(2 * t / (half + t)))
        total = total.sum(0) + who.status * np.log(hazard(np.array([[end]]))[0]) - accrued
        return special.logsumexp(total + stats.norm.logpdf(z).sum(0)) + 2 * np.log(11 / 26)

    assert (visits["size"] <= 1).sum() > 3
    assert found == pytest.approx(list(map(brute_force, subjects.itertuples())), abs=2e-5)


def test_corners_are_rounded_only_within_their_width():
    t = np.linspace(0, 9, 901)
    lines = 1 + 0.5 * t - 2 * np.maximum(t - 3, 0)
    twice = shapes.change_points(t, 1, 0.5, -2, 3, 4, 6, width=0.5) - lines - 4 * np.maximum(t - 6, 0)
    assert abs(twice[(abs(t - 3) >= 0.5) & (abs(t - 6) >= 0.5)]).max() < 1e-12
    assert twice[[300, 600]] == pytest.approx(np.array([-2, 4]) * 0.5 * 5 / 32)
    inside = np.where(abs(t - 3) < 1.5, 1 + 0.5 * t - 2 * (t - 1.5) ** 2 / 6, lines)
    assert shapes.bent_cable(t, 1, 0.5, -2, 3, 1.5) == pytest.approx(inside)


# A curve, the same in NumPy, its parameters with the first random, and their units in markers and times.
CURVES = {
    "log(biexponential(year, a, b, c, d))": (
        lambda t, a, b, c, d: np.log(a * np.exp(-b * t) + c * np.exp(-d * t)),
        [3000, 4, 50, 0.4],
        [0, -1, 0, -1],
    ),
    "tumour_growth(year, a, b, c)": (
        lambda t, a, b, c: a * (np.exp(-b * t) + np.exp(c * t) - 1),
        [6, 0.7, 0.1],
        [0, -1, -1],
    ),
    "logistic(year, a, b, c, d)": (
        lambda t, a, b, c, d: a + (b - a) * special.expit(d * (t - c)),
        [28, 10, 5, 1.2],
        [0, 0, 1, -1],
    ),
    "bent_cable(year, a, b, c, d, e)": (shapes.bent_cable, [5, 0.4, -1.5, 4, 2], [0, -1, -1, 1, 1]),
    "change_points(year, a, b, c, d, e, f, width={width})": (
        lambda t, a, b, c, d, e, f: a + b * t + c * np.maximum(t - d, 0) + e * np.maximum(t - f, 0),
        [5, 0.5, -1.5, 2.5, 2, 6.5],
        [0, -1, -1, 1, -1, 1],
    ),
    "a + b * year / (c + year)": (lambda t, a, b, c: a + b * t / (c + t), [-40, 12, 1.5], [0, 0, 1]),
}


@pytest.mark.parametrize("unit", [1, 365])
@pytest.mark.parametrize("curve", CURVES)
def test_curves_start_themselves_in_any_unit_of_time(curve, unit):
    function, truth, powers = CURVES[curve]
    names, random = "abcdef"[: len(truth)], np.random.default_rng(1)
    visits = pd.DataFrame({"id": np.arange(150).repeat(12), "year": np.tile(TIMES, 150)})
    visits = visits[visits["year"] <= random.exponential(8, 150).repeat(12)]
    first = truth[0] * np.exp(0.1 * random.normal(size=150))[visits["id"]]
    visits["y"] = function(visits["year"].to_numpy(), first, *truth[1:]) + 0.1 * random.normal(
        size=len(first)
    )
    marker = jm.Marker(
        "y ~ " + curve.format(width=0.2 * unit), formulas=dict.fromkeys(names, "~ 1") | {"a": OWN}
    )
    dataset = freeze(
        jm.JointModel({"y": marker}, time="year").spec, visits.assign(year=visits["year"] * unit), None
    )
    own, *parts = stand_ins(dataset)
    found = [np.exp(p.start[0]) if p.predictor.link == "log" else p.start[0] for p in parts]
    assert found == pytest.approx(np.array(truth) * float(unit) ** np.array(powers), rel=0.06)
    assert own.noise**0.5 == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize("first", [-9, 65, 2000])
@pytest.mark.parametrize("curve", ["logistic(year, a, b, c, d)", "bent_cable(year, a, b, c, d, e)"])
def test_curves_start_themselves_wherever_the_clock_begins(curve, first):
    function, truth, powers = CURVES[curve]
    year, random = np.tile(TIMES, 50), np.random.default_rng(1)
    y = function(year, *truth) + 0.1 * random.normal(size=len(year))
    visits = pd.DataFrame({"id": np.arange(50).repeat(12), "year": year + first, "y": y})
    marker = jm.Marker(f"y ~ {curve}", formulas=dict.fromkeys("abcde"[: len(truth)], "~ 1"))
    own, *parts = stand_ins(freeze(jm.JointModel({"y": marker}, time="year").spec, visits, None))
    assert parts[powers.index(1)].start[0] - first == pytest.approx(truth[powers.index(1)], abs=0.1)
    assert own.noise**0.5 == pytest.approx(0.1, rel=0.1)


def test_a_registered_curve_is_recovered_saved_and_predicted(register, tmp_path):
    register("falling", lambda t, base, rate: base * jnp.exp(-rate * t))
    formulas = {"base": "~ 1", "rate": "~ drug + (1 | id)"}
    marker = jm.Marker(
        "y ~ falling(year, base, rate)", formulas=formulas, links={"rate": "log"}, start={"rate": 1}
    )
    model = joint({"y": marker}, "slope(y)")
    truth = {
        "y": {"sigma": 0.5},
        "y.base": {"Intercept": 10},
        "y.rate": {"Intercept": -1, "drug": 0.4},
        "death": {"Intercept": -2.5, "slope(y)": -0.3},
        "ranef": {"sd(y.rate:Intercept)": 0.4},
    }
    planned = pd.DataFrame({"id": range(128), "drug": [0, 1] * 64})
    visits, subjects, _ = model.simulate(truth, planned, visit_times=[0, 1, 2, 4], follow_up=5, seed=3)
    fit = model.fit(visits, subjects)
    errors = [
        (row.estimate - truth[row.part][row.term]) / row.std_error for row in fit.summary().itertuples()
    ]
    assert np.abs(errors).max() < 3
    assert "Parameter y.rate (log link)" in str(fit)

    fit.save(tmp_path / "fit.jmjax")
    function = REGISTERED.pop("falling")
    with pytest.raises(jm.JmjaxError, match=r"jm\.register\('falling'"):
        jm.load(tmp_path / "fit.jmjax")
    register("falling", function)
    mean = jm.load(tmp_path / "fit.jmjax").mean_trajectory(subjects=planned[:1], times=[3], level=None)
    at, z = fit.parameters, np.linspace(-6, 6, 201)
    rates = np.exp(at["y.rate"]["Intercept"] + at["ranef"]["sd(y.rate:Intercept)"] * z)
    expected = at["y.base"]["Intercept"] * np.average(np.exp(-3 * rates), weights=stats.norm.pdf(z))
    assert mean["estimate"].iloc[0] == pytest.approx(expected, rel=2e-3)


def test_an_equation_has_the_derivatives_of_its_solution():
    pytest.importorskip("diffrax")
    absorbed = jm.ODE(
        lambda t, y, into, out: [-into * y[0], into * y[0] - out * y[1]],
        lambda into, out: [1, 0],
        output=lambda y, into, out: y[1],
    )

    def exact(t, into, out):
        return into / (into - out) * (jnp.exp(-out * t) - jnp.exp(-into * t))

    def derivatives(function):
        return jax.jit(jax.value_and_grad(jax.grad(function), (0, 1, 2)))(2.0, 1.5, 0.3)

    with jax.enable_x64(True):
        assert np.hstack(derivatives(absorbed)) == pytest.approx(np.hstack(derivatives(exact)), abs=1e-6)


@pytest.mark.parametrize(
    ("right", "arguments", "message"),
    [
        ("a * exp(-b * year) + (1 | id)", {}, "belongs in a parameter's formula"),
        ("a * ns(year, 2) + b", {}, "belongs in a parameter's formula"),
        ("a * (year > b)", {}, "jumps as a parameter moves"),
        ("a * center(b)", {}, "takes columns of the data alone"),
        ("a * year", {}, "Unknown gaussian parameter 'b'"),
        ("tumor_growth(year, a, b, b)", {}, "Did you mean 'tumour_growth'"),
        ("tumour_growth(year, a, b)", {}, r"as tumour_growth\(time, base, shrinkage, growth\)"),
        ("change_points(year, 0, 0, a, b)", {}, "needs width="),
        ("a * __import__('os').getpid(b)", {}, "cannot appear in a formula"),
        ("logistic(year, a, b, c, d)", {"formulas": None}, "Give each of its parameters a formula"),
        ("a * sigma", {"formulas": {"a": OWN, "sigma": "~ 1"}}, "needs another name"),
        ("a * b", {"links": {"a": "lg"}}, "Did you mean 'log'"),
        ("a * b", {"links": {"a": "log"}, "start": {"a": 0}}, "that its log link allows"),
        ("a * b", {"start": {"c": 0}}, "Unknown parameter in start="),
        ("year", {"formulas": None, "start": {"a": 0}}, "start= is for the parameters of a curve"),
        ("pair(a, b)", {}, "must give one number"),
        ("pair(a) + b", {}, "must be a JAX function of"),
    ],
)
def test_meaningless_curves_are_refused(register, right, arguments, message):
    register("pair", lambda a, b: jnp.array([a, b]))
    with pytest.raises(jm.ModelError, match=message):
        jm.Marker(f"y ~ {right}", **{"formulas": {"a": OWN, "b": "~ 1"}} | arguments)


@pytest.mark.parametrize(
    ("right", "terms", "message"),
    [
        ("a * exp(-b * year) + ascites", "area(y)", "a covariate that changes"),
        ("bent_cable(year, a, 0, b, 3, 1)", "curvature(y)", "jumps at the ends"),
        ("a + b * log(year)", "value(y)", "not a finite number"),
        ("a + log(b * year)", "value(y)", "is not finite at the visits"),
        ("a + 0 * b", "value(y)", "does not move with 'b'"),
        ("log(a) + b * year", "value(y)", "Keep it in range with a link"),
    ],
)
def test_curves_that_the_data_cannot_fit_are_refused(pbc, right, terms, message):
    visits, subjects = pbc[0].fillna({"ascites": 0}), pbc[1].assign(status=pbc[1]["status"] == "dead")
    marker = jm.Marker(f"log(bili) ~ {right}", formulas={"a": OWN, "b": "~ 1"})
    with pytest.raises(jm.JmjaxError, match=message):
        joint({"y": marker}, terms).fit(visits, subjects)
