"""Curves as covariates and as markers, against brute force."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from lesions import normal
from numpy.testing import assert_allclose
from scipy import integrate, stats

import jmjax as jm

AT = [0, 0.1, 0.3, 0.5, 0.6, 1]
SCAN = f"signal(x1, x6, at={AT})"
BENT = f"bs({SCAN}, knots=[0.5], degree=1)"
WHOLE = "signal(value(y), s, at=[0, 2])"
TILTED = f"bs({WHOLE}, df=1, degree=1)"
CURVE = "y ~ year + year:s + I(s**2) + (s | id) + (1 | id:year)"
TRUTH = {
    "y": {"Intercept": 0.5, "year": 0.1, "year:s": -0.2, "I(s ** 2)": 0.3, "sigma": 0.4},
    "death": {"Intercept": -2.0, WHOLE: 0.5, f"{TILTED}[1]": -0.7},
    "ranef": {
        "sd(y:Intercept)": 0.6,
        "sd(y:s)": 0.5,
        "cor(y:Intercept,y:s)": 0.0,
        "sd(y:Intercept|year)": 0.3,
    },
}


def joint(term=TILTED, formula=CURVE):
    event = jm.Event(f"Surv(years, dead) ~ {term}", baseline="exponential")
    return jm.JointModel({"y": jm.Marker(formula)}, {"death": event}, time="year")


def test_a_baseline_curve_is_its_integral_against_the_coefficient_function(tmp_path):
    curves = np.random.default_rng(0).normal(size=(300, 6))
    model = jm.JointModel(events={"death": jm.Event(f"Surv(years, dead) ~ {BENT}", baseline="exponential")})
    truth = {"Intercept": -1.0, SCAN: 1.5, f"{BENT}[1]": -3.0, f"{BENT}[2]": 1.0}
    plan = pd.DataFrame(curves, columns=[f"x{k}" for k in range(1, 7)])
    subjects = model.simulate({"death": truth}, plan, follow_up=3, seed=0)[1]
    model.fit(subjects=subjects).save(tmp_path / "fit.jmjax")
    fit = jm.load(tmp_path / "fit.jmjax")

    table = fit.summary().set_index("term").loc[list(truth)]
    assert (abs(table["estimate"] - list(truth.values())) < 3 * table["std_error"]).all()
    intercept, level, middle, end = table["estimate"]
    coefficient = level + np.interp(AT, [0, 0.5, 1], [0, middle, end])
    rate = np.exp(intercept + integrate.trapezoid(coefficient * curves, AT))
    assert fit.log_likelihood == pytest.approx(subjects["dead"] @ np.log(rate) - subjects["years"] @ rate)
    risks = fit.predict_risk(subjects=plan[:3].assign(id=range(3)), landmark=0, times=2, level=None)
    assert_allclose(risks["risk"], 1 - np.exp(-2 * rate[:3]), atol=1e-4)


@pytest.fixture(scope="module")
def few():
    """Each visit has positions of its own."""
    rng = np.random.default_rng(1)
    subjects = pd.DataFrame({"id": [1, 2, 3], "years": [2.5, 0.7, 3.0], "dead": [1, 1, 0]})
    rows = [(id, year) for id, year, _ in itertools.product([1, 2, 3], [0.0, 1.0, 2.0], range(4))]
    visits = pd.DataFrame(rows, columns=["id", "year"]).query("id != 2 or year == 0")
    return visits.assign(s=rng.uniform(0, 2, len(visits)), y=rng.normal(1, 0.7, len(visits))), subjects


def curve(effects, year, s):
    return 0.5 + 0.1 * year - 0.2 * year * s + 0.3 * s**2 + effects[0] + effects[1] * s


def log_hazard(effects, year):
    s = np.linspace(0, 2, 41)[:, None]
    return -2.0 + integrate.simpson((0.5 - 0.7 * s / 2) * curve(effects, year, s), x=s[:, 0], axis=0)


def accrued(effects, start, stop):
    nodes, weights = np.polynomial.legendre.leggauss(5)
    half = (stop - start) / 2
    return half * weights @ [np.exp(log_hazard(effects, start + half * (node + 1))) for node in nodes]


def weighted(rows, stop, dead):
    """Draws of the subject's effects, and the likelihood of each. A visit's own effect is in the errors."""
    effects, (year, s, y) = (normal(2, 14) * [0.6, 0.5]).T, rows[["year", "s", "y"]].values.T
    errors = stats.multivariate_normal(cov=0.4**2 * np.eye(len(y)) + 0.3**2 * np.equal.outer(year, year))
    log = errors.logpdf(y - curve(effects[..., None], year, s))
    return effects, np.exp(log + dead * log_hazard(effects, stop) - accrued(effects, 0, stop))


@jax.enable_x64(True)
def test_the_likelihood_of_a_curve_at_each_visit_is_that_of_brute_force(few):
    visits, subjects = few
    exact = [weighted(visits[visits["id"] == id], *rest)[1].mean() for id, *rest in subjects.values]
    assert_allclose(joint().bind(*few).subject_log_likelihood(TRUTH), np.log(exact), atol=2e-3)


def test_so_are_its_predictions(few):
    result, new = Fixed.at(joint(), TRUTH, *few), [table[table["id"] == 3] for table in few]
    effects, weights = weighted(new[0].query("year <= 1.5"), 1.5, 0)
    risk = result.predict_risk(*new, landmark=1.5, times=4, level=None)["risk"].item()
    assert risk == pytest.approx(1 - np.average(np.exp(-accrued(effects, 1.5, 4)), weights=weights), abs=1e-3)
    found = result.predict_markers(*new, landmark=1.5, times=4, at={"s": [0, 1.5]}, level=None)
    exact = [np.average(curve(effects, 4, s), weights=weights) for s in found["s"]]
    assert_allclose(found["estimate"], exact, atol=3e-3)
    with pytest.raises(jm.DataError, match="predict it with at="):
        result.predict_markers(*new, landmark=1.5, times=4)


def test_subjects_with_no_visits_need_no_positions(few):
    result = Fixed.at(joint(), TRUTH, *few)
    risks = (result.mean_risk(own, few[1], times=4, level=None)["estimate"] for own in (few[0], None))
    assert_allclose(*risks, atol=1e-3)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("signal(x1, z9)", "numbered columns"),
        ("signal(x9, x1)", "the first and the last"),
        ("signal(x1, x4, at=[0, 1, 2])", "or all 4"),
        ("signal(x1, x4, at=[1, 0])", "numbers that rise"),
        ("poly(signal(x1, x4), 2)", "For a coefficient function"),
        ("signal(value(y), z, at=[0, 1])", "covariate of 'y'"),
        ("signal(ranef(y), s, at=[0, 1])", "can hold only one of"),
        ("ps(signal(value(y), s, at=1))", "needs a range of positions"),
    ],
)
def test_a_wrong_model_is_refused(term, message):
    with pytest.raises(jm.ModelError, match=message):
        joint(term)


def test_a_hazard_must_say_where_it_reads_a_curve(few):
    with pytest.raises(jm.DataError, match=r"read the marker with signal\(\)"):
        joint("value(y)").bind(*few)
