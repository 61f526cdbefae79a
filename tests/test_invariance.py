"""The same cohort, written down differently, gives the same fit up to the known change of units."""

import cohorts
import numpy as np
import pandas as pd
import pytest

import jmjax as jm

pytestmark = pytest.mark.optimised(1)

MODELS = {
    "weibull": cohorts.straight_line_model(),
    "pspline": cohorts.straight_line_model(
        "x + slope(y) + area(y)", "pspline", "y ~ ns(t, 2) + x + (t | id)"
    ),
}
# In standard errors. Only the optimiser's stopping point may differ, not the integration.
SAME = 0.005


class Original:
    def __init__(self, name):
        self.model = jm.JointModel.from_dict(MODELS[name])
        self.visits, self.subjects = cohorts.straight_lines(
            300, 7, log_baseline=lambda t: -2.2 + np.sin(1.5 * t)
        )
        self.visits.loc[::9, "y"] = np.nan
        self.fit = self.model.fit(self.visits, self.subjects)


@pytest.fixture(scope="module")
def original():
    return Original("weibull")


def check_same(before, after, *, factors=None, shifted=(), log_jacobian=0.0):
    """`factors` maps terms to their multipliers. Terms that start with one of `shifted` are skipped."""
    old, new = before.summary(), after.summary()
    assert list(new["term"]) == list(old["term"])
    names = old["part"] + ": " + old["term"]
    factor = np.array([(factors or {}).get(name, 1.0) for name in names])
    kept = ~names.str.startswith(tuple(shifted)).to_numpy(bool)
    moved = (new["estimate"] / factor - old["estimate"]) / old["std_error"]
    np.testing.assert_allclose(moved[kept], 0, atol=SAME, err_msg=str(list(names[kept])))
    np.testing.assert_allclose((new["std_error"] / factor)[kept], old["std_error"][kept], rtol=SAME)
    assert after.log_likelihood == pytest.approx(before.log_likelihood + log_jacobian, abs=0.005)
    assert after.degrees_of_freedom == pytest.approx(before.degrees_of_freedom, abs=0.005)


BASELINE_LEVEL = ("death: Intercept", "death: log_hazard")


def test_row_order_and_text_ids(original):
    def rewritten(table, seed):
        return table.assign(id=table["id"].map("patient {}".format)).sample(frac=1, random_state=seed)

    fit = original.model.fit(rewritten(original.visits, 0), rewritten(original.subjects, 1))
    check_same(original.fit, fit)
    before = original.fit.random_effects()
    after = fit.random_effects().set_index("id").loc[before["id"].map("patient {}".format)]
    np.testing.assert_allclose(after, before.drop(columns="id"), atol=1e-4)


@pytest.mark.parametrize(
    ("time", "marker", "covariate"),
    [(365.25, 1000, 1e6), (31_557_600, 1e-6, 1e-6), (0.01, 1, 1)],
    ids=["days", "seconds", "centuries"],
)
def test_units(original, time, marker, covariate):
    visits, subjects = original.visits, original.subjects
    fit = original.model.fit(
        visits.assign(t=visits["t"] * time, y=visits["y"] * marker),
        subjects.assign(stop=subjects["stop"] * time, x=subjects["x"] * covariate),
    )
    factors = {f"y: {term}": marker for term in fit.parameters["y"]} | {
        "y: t": marker / time,
        "y: x": marker / covariate,
        "ranef: sd(y:Intercept)": marker,
        "ranef: sd(y:t)": marker / time,
        "death: x": 1 / covariate,
        "death: value(y)": 1 / marker,
        "death: slope(y)": time / marker,
        "death: area(y)": 1 / (time * marker),
    }
    log_jacobian = -subjects["dead"].sum() * np.log(time) - visits["y"].count() * np.log(marker)
    check_same(original.fit, fit, factors=factors, shifted=BASELINE_LEVEL, log_jacobian=log_jacobian)
    old, new = original.fit.parameters["death"], fit.parameters["death"]
    for term in (term for term in old if f"death: {term}".startswith(BASELINE_LEVEL)):
        assert new[term] + new.get("shape", 1) * np.log(time) == pytest.approx(old[term], abs=0.002)


def test_covariate_far_from_zero(original):
    fit = original.model.fit(original.visits, original.subjects.assign(x=original.subjects["x"] + 2000))
    check_same(original.fit, fit, shifted=(*BASELINE_LEVEL, "y: Intercept"))


def test_marker_far_from_zero():
    """As with sodium or pH: the level is hundreds of standard deviations."""
    original = Original("weibull")
    fit = original.model.fit(original.visits.assign(y=original.visits["y"] + 500), original.subjects)
    check_same(original.fit, fit, shifted=("y: Intercept", "death: Intercept"))


def test_one_table_for_two(original):
    joined = original.visits.merge(original.subjects)
    check_same(original.fit, original.model.fit(joined))


def test_every_subject_twice_halves_the_variances():
    original = Original("weibull")
    twice = (pd.concat([t, t.assign(id=t["id"] + 1000)]) for t in (original.visits, original.subjects))
    once, doubled = original.fit.summary(), original.model.fit(*twice).summary()
    np.testing.assert_allclose((doubled["estimate"] - once["estimate"]) / once["std_error"], 0, atol=0.05)
    np.testing.assert_allclose(doubled["std_error"] * np.sqrt(2), once["std_error"], rtol=0.01)


def test_time_unit_with_a_binary_marker():
    visits = cohorts.sparse_binary(400, seed=8)
    model = jm.JointModel.from_dict(cohorts.sparse_binary_model())
    check_same(
        model.fit(visits), model.fit(visits.assign(t=visits["t"] * 365.25)), factors={"flag: t": 1 / 365.25}
    )
