"""`fit()` with priors finds the posterior's mode in the reported terms."""

import cohorts
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import optimize
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli.commands import app

VISITS, SUBJECTS = cohorts.straight_lines(150, 21)
SD, COR = ("ranef", "sd(y:t)"), ("ranef", "cor(y:Intercept,y:t)")
COLUMNS = [f"x{k}" for k in range(8)]


def lines(priors):
    return jm.JointModel.from_dict(cohorts.straight_line_model() | {"priors": priors})


def table(fit):
    return fit.summary().set_index(["part", "term"])


def many_columns(seed, count=120):
    """Correlated covariates in mixed units, of which three matter."""
    rng = np.random.default_rng(seed)
    x = 0.6 * rng.standard_normal((count, 8)) + 0.8 * rng.standard_normal((count, 1))
    times = rng.exponential(size=count) / np.exp(-1.5 + x[:, 0] - x[:, 1] + 0.5 * x[:, 2])
    subjects = pd.DataFrame(x * 10.0 ** (np.arange(8) % 3), columns=COLUMNS)
    return subjects.assign(id=range(count), stop=times.clip(max=2), dead=times < 2)


def hazard_alone(priors):
    death = jm.Event("Surv(stop, dead) ~ " + " + ".join(COLUMNS), baseline="exponential")
    return jm.JointModel(events={"death": death}, priors=priors)


def effects_and_scores(fit, subjects):
    """Per standard deviation: the estimates, and the log-likelihood's gradient."""
    x, death = subjects[COLUMNS], fit.parameters["death"]
    effects = pd.Series(death)[COLUMNS]
    residuals = subjects["dead"] - subjects["stop"] * np.exp(death["Intercept"] + x @ effects)
    return (effects * x.std()).to_numpy(), (residuals @ x / x.std()).to_numpy()


@pytest.fixture(scope="module")
def log_likelihood():
    bound = lines(None).bind(VISITS, SUBJECTS, integration={"nodes": 5, "time_nodes": 10})
    return jax.jit(jax.value_and_grad(bound.log_likelihood))


@pytest.mark.parametrize(
    ("priors", "limits"),
    [
        (
            {
                "y": {"t": "StudentT(3, 0.3, 0.05)", "sigma": "Gamma(40, 80)"},
                "death": {"Intercept": "Normal(-2, 0.2)", "value(y)": jm.Ridge(0.1)},
                "ranef": {"sd(y:t)": "Exponential(60)", "cor": "LKJ(20)"},
            },
            {},
        ),
        (
            {
                "y": {"sigma": "Uniform(0, 0.35)"},
                "death": {"x": "Uniform(-1, 0.1)", "shape": "Uniform(1.5, 3)", "value(y)": "HalfNormal(1)"},
                "ranef": {"sd(y:t)": "Uniform(0.4, 1)"},
            },
            {
                ("y", "sigma"): (0.1, 0.35),
                ("death", "x"): (-1, 0.1),
                ("death", "shape"): (1.5, 3),
                SD: (0.4, 1),
            },
        ),
    ],
    ids=["inside", "on the edges"],
)
def test_the_mode_is_scipys(priors, limits, log_likelihood):
    fit, bound = lines(priors).fit(VISITS, SUBJECTS), lines(priors).bind(VISITS, SUBJECTS)
    log_prior = jax.jit(jax.value_and_grad(bound.log_prior))
    names = [(part, term) for part in sorted(bound.initial) for term in sorted(bound.initial[part])]
    ranges = dict.fromkeys(names, (0.01, 3)) | {("death", "Intercept"): (-9, 0), COR: (-0.9, 0.9)} | limits

    def cost(x):
        params = structure.unflatten(list(x))
        total = -np.sum([jax.tree.leaves(f(params)) for f in (log_likelihood, log_prior)], 0)
        return total[0], total[1:]

    with jax.enable_x64(True):
        start, structure = jax.tree.flatten(bound.initial)
        found = optimize.minimize(cost, start, jac=True, bounds=list(ranges.values()), tol=1e-13)
        there = log_likelihood(jax.tree.map(np.float64, fit.parameters))[0]
    assert fit.log_likelihood == pytest.approx(float(there), abs=0.02)
    estimates = table(fit).loc[names]
    assert fit.boundary == dict.fromkeys(limits, "at the limit of its prior")
    assert set(estimates.index[estimates["std_error"].isna()]) == set(limits)
    assert (abs(estimates["estimate"] - found.x) < 0.01 * estimates["std_error"].fillna(1e-4)).all()


def test_flat_priors_give_maximum_likelihood():
    flat = {part: {"*": "Flat"} for part in ("y", "death", "ranef")}
    flat["ranef"]["cor"] = "LKJ(1)"
    mode, likeliest = (lines(priors).fit(VISITS, SUBJECTS) for priors in (flat, None))
    ours, truth = table(mode), table(likeliest)
    assert (abs(ours["estimate"] - truth["estimate"]) < 0.002 * truth["std_error"]).all()
    np.testing.assert_allclose(ours["std_error"], truth["std_error"], rtol=0.002)
    assert mode.aic == pytest.approx(likeliest.aic, abs=0.002)


@pytest.mark.quick
def test_a_normal_mean_has_its_conjugate_mode():
    y = VISITS["y"][:40]
    priors = {"y": {"Intercept": "Normal(3, 0.1)", "sigma": "Uniform(2, 5)"}}
    fit = jm.JointModel({"y": jm.Marker("y ~ 1")}, time="t", priors=priors).fit(VISITS[:40])
    sigma = fit.parameters["y"]["sigma"]
    precision = 100 + 40 / sigma**2
    mean = (300 + y.sum() / sigma**2) / precision
    assert fit.parameters["y"]["Intercept"] == pytest.approx(mean, abs=1e-4)
    assert sigma == pytest.approx(max(2, np.sqrt(((y - mean) ** 2).mean())), abs=1e-4)


def test_the_default_mode_is_free_of_units():
    before = table(lines("default").fit(VISITS, SUBJECTS))
    after = table(
        lines("default").fit(
            VISITS.assign(t=365 * VISITS["t"], y=1000 * VISITS["y"] + 77),
            SUBJECTS.assign(stop=365 * SUBJECTS["stop"], x=SUBJECTS["x"] / 10 - 30),
        )
    )
    estimate = before["estimate"]
    expected = estimate * [1000, 1000 / 365, 1000, 1, 10, 1e-3, 1, 1000, 1000 / 365, 1]
    death = expected["death"]
    expected["y", "Intercept"] += 77
    expected["death", "Intercept"] += 30 * death["x"] - 77 * death["value(y)"] - death["shape"] * np.log(365)
    assert (abs(after["estimate"] - expected) < 0.001 * after["std_error"]).all()


@pytest.mark.parametrize("priors", ["default", {"ranef": {"sd(*)": "HalfNormal(1)"}}])
def test_a_variance_of_zero_is_labelled(priors):
    fit = lines(priors).fit(*cohorts.straight_lines(150, 1, sds=(0.8, 1e-9)))
    assert fit.boundary == {SD: "variance of zero", COR: "undefined, because a variance is zero"}
    assert table(fit)["std_error"].drop([SD, COR]).gt(0).all()


def test_priors_fit_a_category_with_no_events():
    subjects = SUBJECTS.assign(x=(SUBJECTS["dead"] == 0) * (SUBJECTS["id"] % 2))
    with pytest.raises(jm.FitError):
        lines(None).fit(VISITS, subjects)
    estimate, error = table(lines("default").fit(VISITS, subjects)).loc["death", "x"].iloc[:2]
    assert -10 < estimate < -2 and 0 < error < 5


@pytest.mark.parametrize("scale", [0.03, 0.3, 3, None])
def test_the_lasso_meets_its_optimality_conditions(scale):
    subjects = many_columns(0)
    fit = hazard_alone({"death": {"x*": jm.Lasso(scale), "Intercept": "Flat"}}).fit(subjects=subjects)
    effects, scores = effects_and_scores(fit, subjects)
    kept = effects != 0
    rate = 1 / scale if scale else abs(scores[kept]).mean()
    np.testing.assert_allclose(scores[kept], rate * np.sign(effects[kept]), atol=0.005)
    assert (abs(scores[~kept]) < rate).all()
    assert fit.boundary == {("death", name): "shrunk to zero" for name in np.array(COLUMNS)[~kept]}
    assert fit.degrees_of_freedom == pytest.approx(1 + kept.sum(), abs=1e-3)


def test_a_laplace_prior_holds_a_term_on_its_kink():
    subjects = many_columns(0)
    priors = {"x0": "Laplace(0.8, 0.01)", "x1": "Laplace(0, 0.1)", "x2": "Laplace(0, 1e-5)", "*": "Flat"}
    fit = hazard_alone({"death": priors}).fit(subjects=subjects)
    assert fit.boundary == {("death", "x0"): "at the peak of its prior", ("death", "x2"): "shrunk to zero"}
    assert (fit.parameters["death"]["x0"], fit.parameters["death"]["x2"]) == (0.8, 0)
    scores = effects_and_scores(fit, subjects)[1]
    assert scores[1] == pytest.approx(-10 / subjects["x1"].std(), abs=0.005)
    np.testing.assert_allclose(scores[3:], 0, atol=0.005)


def test_a_transformed_distribution_keeps_its_range():
    negative = dist.TransformedDistribution(dist.Exponential(1.0), dist.transforms.AffineTransform(0, -1))
    fit = lines({"death": {"x": negative}}).fit(VISITS, SUBJECTS)
    assert fit.boundary == {("death", "x"): "at the limit of its prior"}
    assert fit.parameters["death"]["x"] == pytest.approx(0, abs=1e-6)


def test_a_fixed_ridge_is_normal_priors():
    subjects = many_columns(1)
    normal = {name: f"Normal(0, {0.2 / subjects[name].std()})" for name in COLUMNS[:2]}
    ridge, stated = (
        hazard_alone({"death": priors}).fit(subjects=subjects)
        for priors in ({"x0 + x1": "Ridge(0.2)"}, normal)
    )
    assert (
        abs(table(ridge)["estimate"] - table(stated)["estimate"]) < 1e-3 * table(ridge)["std_error"]
    ).all()
    np.testing.assert_allclose(table(ridge)["std_error"], table(stated)["std_error"], rtol=1e-3)
    assert ridge.degrees_of_freedom == pytest.approx(stated.degrees_of_freedom, abs=1e-3)
    assert ridge.degrees_of_freedom < 8.5


def test_an_estimated_ridge_maximises_the_evidence():
    subjects = many_columns(1)
    fit = hazard_alone({"death": {"x*": "Ridge", "Intercept": "Flat"}}).fit(subjects=subjects)
    effects, scores = effects_and_scores(fit, subjects)
    precision = scores @ effects / (effects @ effects)
    np.testing.assert_allclose(scores, precision * effects, atol=0.005)
    # The fixed point of EM, under a Gamma(0.5, 0.005) prior and in the log of the precision.
    variances = (table(fit)["std_error"]["death"][COLUMNS] * subjects[COLUMNS].std()) ** 2
    assert precision == pytest.approx((8 + 1) / (effects @ effects + variances.sum() + 0.01), rel=0.02)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"ranef": {"cor": "LKJ(0.5)"}}, "no mode"),
        ({"ranef": {"sd(*)": "Gamma(0.001, 0.001)"}}, "no mode"),
        ({"death": {"x": "Beta(2, 0.5)"}}, "no mode"),
        ({"y": {"sigma": "Laplace(0.4, 0.01)"}}, "kink on sigma"),
        ({"death": {"Intercept": "Uniform(-2, 0)"}}, "must allow every value"),
    ],
)
def test_priors_without_a_reachable_mode_are_refused(priors, message):
    with pytest.raises(jm.ModelError, match=message):
        lines(priors).fit(VISITS, SUBJECTS)


def test_priors_in_a_config(tmp_path):
    def run(prior):
        (tmp_path / "model.toml").write_text(
            '[data]\nsubjects = "subjects.csv"\n[events.death]\nbaseline = "exponential"\n'
            f'formula = "Surv(stop, dead) ~ {" + ".join(COLUMNS)}"\n[priors.death]\n"x0 + x1" = "{prior}"\n'
        )
        return CliRunner().invoke(app, ["fit", str(tmp_path / "model.toml"), "--out", str(tmp_path)])

    subjects = many_columns(1)
    subjects.to_csv(tmp_path / "subjects.csv", index=False)
    assert "Ridge(scale=0.2)" in run("Ridge(0.2)").stdout
    expected = hazard_alone({"death": {("x0", "x1"): jm.Ridge(0.2)}}).fit(subjects=subjects).summary()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "summary.csv"), expected, rtol=1e-5)
    refused = run("Rigde(0.2)")
    assert refused.exit_code == 1 and "Did you mean 'Ridge'" in refused.stderr


def test_the_default_leaves_alone_the_association_of_a_slope_that_varies_little():
    rng = np.random.default_rng(0)
    level, slope = cohorts.draw_effects(rng, 600, [30, 0.5])
    death = cohorts.draw_event_times(rng, lambda t: -2.5 - 1.4 * slope + 0 * t, 5)
    times = cohorts.draw_schedule(rng, 600, 8, 5)
    weight = 80 + level + slope * times + rng.standard_normal(times.shape)
    tables, model = cohorts.tables(times, {"y": weight}, death, 5.0), cohorts.straight_line_model("slope(y)")
    likeliest, mode = (
        jm.JointModel.from_dict(model | {"priors": priors})
        .fit(*tables)
        .summary()
        .set_index("term")
        .loc["slope(y)"]
        for priors in (None, "default")
    )
    assert likeliest["estimate"] == pytest.approx(-1.4, abs=3 * likeliest["std_error"])
    assert mode["estimate"] == pytest.approx(likeliest["estimate"], abs=0.2 * likeliest["std_error"])


def test_wide_uniform_priors_change_nothing():
    def fit(coefficient, sd):
        priors = {"death": {"x + value(y)": coefficient}, "ranef": {"sd(*)": sd}}
        model = jm.JointModel.from_dict(cohorts.straight_line_model() | {"priors": priors})
        return model.fit(*cohorts.straight_lines(200, 1)).summary()

    flat, bounded = fit("Flat", "Flat"), fit("Uniform(0, 50)", "Uniform(0, 1000)")
    assert (abs(bounded["estimate"] - flat["estimate"]) < 0.01 * flat["std_error"]).all()
    np.testing.assert_allclose(bounded["std_error"], flat["std_error"], rtol=0.01)
