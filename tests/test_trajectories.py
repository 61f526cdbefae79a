"""Smooths in every kind of predictor, a penalised spline for each subject, and principal components."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.study.meaning import is_steady

GRID = np.linspace(0, 6, 601)
SHAPES = [np.ones_like, lambda t: 2**0.5 * np.cos(np.pi * t / 6), lambda t: 2**0.5 * np.cos(np.pi * t / 3)]


def cohort(count, seed=0):
    """`y` and `w` each vary along two of `SHAPES`, and visits stop after a high `y`."""
    rng = np.random.default_rng(seed)
    t = np.sort(rng.uniform(0, 6, (count, 6)))
    t[0, [0, -1]] = 0, 6
    b = rng.normal(size=(4, count, 1))
    y = np.sin(t) + b[0] * SHAPES[1](t) + 0.5 * b[1] * SHAPES[2](t) + rng.normal(0, 0.3, t.shape)
    w = b[2] + 0.4 * b[3] * SHAPES[1](t) + rng.normal(0, 0.3, t.shape)
    high = y > 2
    high[0] = False
    visits = pd.DataFrame({"id": np.arange(t.size) // 6, "t": t.ravel(), "y": y.ravel(), "w": w.ravel()})
    return visits[(high.cumsum(1) == high).ravel()]


def components(visits, *names, call="fpca(t, 2)"):
    markers = {name: jm.Marker(f"{name} ~ t + (0 + {call} | id)") for name in names}
    bases = freeze(jm.JointModel(markers, time="t").spec, visits, None).design.evaluator.bases
    return list(bases.values())


def test_each_marker_learns_its_own_components_despite_dropout():
    of_y, of_w = (basis(GRID) for basis in components(cohort(3000), "y", "w"))
    truth = np.array([shape(GRID) for shape in SHAPES])
    np.testing.assert_allclose(abs(of_y @ truth.T) / len(GRID), [[0, 1, 0], [0, 0, 1]], atol=0.05)
    np.testing.assert_allclose(abs(of_w @ truth.T) / len(GRID), [[1, 0, 0], [0, 1, 0]], atol=0.05)
    np.testing.assert_allclose(np.trapezoid(of_y[:, None] * of_y, GRID) / 6, np.eye(2), atol=1e-4)
    assert (np.trapezoid([of_y, of_w]) > 0).all()


def test_components_do_not_depend_on_units_or_order():
    visits = cohort(100)
    other = visits.assign(t=365 * visits["t"], y=5 - 1000 * visits["y"]).sample(frac=1, random_state=0)
    np.testing.assert_allclose(
        components(other, "y")[0](365 * GRID), components(visits, "y")[0](GRID), atol=1e-6
    )


def test_a_component_maximises_the_reduced_rank_likelihood():
    visits = cohort(150)
    splines = interpolate.CubicSpline([0, 2, 6], np.eye(3), bc_type="natural")
    own, y, subject = splines(visits["t"]), visits["w"].to_numpy(), visits["id"].to_numpy()

    def deviance(x):
        residual, curve = ((y - own @ x[:3]) / x[6], own @ x[3:6] / x[6])
        size, pull = 1 + np.bincount(subject, curve**2), np.bincount(subject, curve * residual)
        return residual @ residual + (np.log(size) - pull**2 / size).sum() + len(y) * np.log(x[6] ** 2)

    best = splines(GRID) @ optimize.minimize(deviance, [0, 0, 0, 1, 1, 1, 0.5]).x[3:6]
    (found,) = components(visits, "w", call="fpca(t, 1, knots=[2])")
    np.testing.assert_allclose(found(GRID)[0], best / np.sqrt(np.mean(best**2)), atol=0.005)


def own_spline(t):
    """The line and the bends of `ps(t, 4, boundary=[0, 6])`, each bend with one second difference of 1."""
    even, splines = np.linspace(0, 6, 1001), interpolate.BSpline(np.arange(-9, 16, 3), np.eye(5), 3)
    weights = np.linalg.pinv(np.diff(np.eye(5), 2, axis=0))
    trends = np.polynomial.polynomial.polyfit(even, splines(even) @ weights, 1)
    bends = splines(t) @ weights - trends[0] - t[:, None] * trends[1]
    return np.column_stack([np.ones(len(t)), (t - 3) / even.std(), bends])


OWN = "ps(t, 4, boundary=[0, 6])"


def test_the_likelihood_of_subjects_splines_equals_brute_force():
    model = jm.JointModel(
        {"y": jm.Marker(f"y ~ t + ({OWN} | id)")},
        {"death": jm.Event("Surv(stop, dead) ~ value(y)", "exponential")},
        time="t",
    )
    truth = {
        "y": {"Intercept": 0.2, "t": 0.1, "sigma": 0.4, f"sd({OWN})": 1.5},
        "death": {"Intercept": -2.0, "value(y)": 0.6},
        "ranef": {"sd(y:Intercept)": 0.8, f"sd(y:{OWN}[1])": 0.3, f"cor(y:Intercept,y:{OWN}[1])": 0.5},
    }
    visits, subjects, _ = model.simulate(truth, 12, visit_times=[0, 1, 2.5, 4, 5], follow_up=6, seed=2)
    with jax.enable_x64(True):
        found = jax.jit(model.bind(visits, subjects).subject_log_likelihood)(truth)
    covariance = np.diag([0.8, 0.3, 1.5, 1.5, 1.5]) ** 2
    covariance[0, 1] = covariance[1, 0] = 0.5 * 0.8 * 0.3
    normals = special.ndtri(stats.qmc.Sobol(5, seed=0).random(2**14))
    for subject in subjects.itertuples():
        t, y = visits.loc[visits["id"] == subject.id, ["t", "y"]].to_numpy().T
        columns, times = own_spline(t), np.linspace(0, subject.stop, 101)
        marginal = columns @ covariance @ columns.T + 0.16 * np.eye(len(t))
        gain = covariance @ columns.T @ np.linalg.inv(marginal)
        b = (
            gain @ (y - 0.2 - 0.1 * t)
            + normals @ np.linalg.cholesky(covariance - gain @ columns @ covariance).T
        )
        hazard = np.exp(-2 + 0.6 * (0.2 + 0.1 * times + b @ own_spline(times).T))
        outcome = np.mean(hazard[:, -1] ** subject.dead * np.exp(-np.trapezoid(hazard, times)))
        expected = stats.multivariate_normal(0.2 + 0.1 * t, marginal).logpdf(y) + np.log(outcome)
        assert found[subject.Index] == pytest.approx(expected, abs=5e-4)


def test_a_fit_with_both_is_reported_saved_and_simulated(tmp_path):
    markers = {"y": jm.Marker(f"y ~ t + ({OWN} | id)"), "w": jm.Marker("w ~ 1 + (0 + fpca(t, 2) | id)")}
    model, visits = jm.JointModel(markers, time="t", covariance="blocks"), cohort(200)
    model.fit(visits).save(tmp_path / "fit.jmjax")
    fit = jm.load(tmp_path / "fit.jmjax")
    covariance, y, w, total = fit.random_effects_covariance().to_numpy(), *map(fit.parameters.get, "yw"), 0
    curves = fit.principal_components(at=visits["t"])["value"].to_numpy().reshape(2, -1).T
    for rows in visits.groupby("id").indices.values():
        own = visits.iloc[rows]
        for residual, columns, effects, sigma in [
            (
                own["y"] - y["Intercept"] - y["t"] * own["t"],
                own_spline(own["t"].to_numpy()),
                [0, 1, 4, 5, 6],
                y["sigma"],
            ),
            (own["w"] - w["Intercept"], curves[rows], [2, 3], w["sigma"]),
        ]:
            marginal = columns @ covariance[np.ix_(effects, effects)] @ columns.T + sigma**2 * np.eye(
                len(own)
            )
            total += stats.multivariate_normal(cov=marginal).logpdf(residual)
    assert fit.log_likelihood == pytest.approx(total, abs=1e-6)
    # A plane among six splines takes eight numbers.
    assert fit.degrees_of_freedom == len(fit.summary()) + 8
    share = fit.principal_components("w", at=[0])["share"][0]
    assert share == pytest.approx(1 / 1.16, abs=0.04)
    assert f"between subjects as {share:.1%}" in str(fit)

    plan = {"visit_times": [0, 6], "follow_up": 6, "seed": 0}
    other = jm.JointModel(markers, time="t", covariance="blocks", missing="drop", origin=0)
    drawn = other.simulate(fit.parameters, 4000, **plan)[0].pivot(index="id", columns="t", values="w")
    ends = fit.principal_components(at=[0, 6])["value"].to_numpy().reshape(2, 2)
    expected = ends.T @ covariance[2:4, 2:4] @ ends + w["sigma"] ** 2 * np.eye(2)
    np.testing.assert_allclose(drawn.cov(), expected, atol=0.1)
    plain = {part: {term: float(x) for term, x in terms.items()} for part, terms in fit.parameters.items()}
    with pytest.raises(jm.ModelError, match="needs measurements to learn from"):
        model.simulate(plain, 10, **plan)
    assert is_steady(model.spec, "y", f"sd({OWN})")
    assert not is_steady(model.spec, "death", "ranef(w)[fpca(t, 2)[1]]")


def test_smooths_in_a_trait_a_parameter_and_a_count():
    rng, t = np.random.default_rng(0), np.tile(np.linspace(0, 6, 13), 200)
    trait, x = np.sin(t / 2) + rng.normal(0, 0.5, 200).repeat(13), rng.integers(0, 2, 200).repeat(13)
    bump = np.exp(-((t - 3) ** 2) / 6)
    visits = pd.DataFrame({"id": np.arange(len(t)) // 13, "t": t, "x": x})
    visits["y"], visits["n"] = rng.normal(trait, np.exp(bump - 2)), rng.poisson(np.exp(1 + trait + x * bump))
    fit = jm.JointModel(
        {
            "y": jm.Marker("y ~ value(level)", formulas={"sigma": "~ ps(t, 5)"}),
            "n": jm.Marker("n ~ value(level) + x:ps(t, 5)", "poisson"),
        },
        traits={"level": jm.Trait("~ ps(t, 5) + (1 | id)")},
        time="t",
    ).fit(visits)
    for part, truth in {"level": np.sin(t / 2), "y.sigma": bump, "n": bump}.items():
        curve = fit.effect_curve(part, at=t[:13], reference=3)
        assert (abs(curve["estimate"] - (truth[:13] - truth[6])) <= curve["upper"] - curve["lower"]).all()
        assert (curve["upper"] - curve["lower"]).max() < 0.3


@pytest.mark.parametrize(
    ("right", "error", "message"),
    [
        ("fpca(t, 2)", jm.ModelError, "all that differs between subjects"),
        ("t + (fpca(t, 2) | id)", jm.ModelError, r"as \(0 \+ fpca\(t, 2\) \| id\)"),
        ("t + (0 + fpca(t, 2):w | id)", jm.ModelError, "all that differs between subjects"),
        ("t + (0 + fpca(t, 9) | id)", jm.ModelError, "components must be a whole number from 1 to 8"),
        ("t + (0 + fpca(t, 3, df=2) | id)", jm.ModelError, "df must be from 3 to 15"),
        ("t + (0 + fpca(t > 3, 2) | id)", jm.DataError, "at least 3 different values"),
        ("t + (0 + fpca(first(w), 2) | id)", jm.DataError, "no subject has 'y' at two values"),
    ],
)
def test_wrong_components_are_refused(right, error, message):
    with pytest.raises(error, match=message):
        jm.JointModel({"y": jm.Marker(f"y ~ {right}")}, time="t").fit(cohort(20))


def test_components_need_a_response():
    for make in (jm.Trait, lambda text: jm.Marker("y ~ t", formulas={"sigma": text})):
        with pytest.raises(jm.ModelError, match="in a marker's main formula"):
            make("~ t + (0 + fpca(t, 2) | id)")
