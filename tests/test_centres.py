"""Random effects above the subject, against brute force."""

from dataclasses import replace

import multicentre
import numpy as np
import pandas as pd
import pytest
from multicentre import COR, SD_HAZARD, SD_MARKER, SD_OWN
from numpy.testing import assert_allclose
from scipy import special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer import robust
from jmjax.infer.centres.likelihood import OverCentres
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

TRUTH = {
    "y": {"Intercept": 0.5, "t": 0.2, "sigma": 0.7},
    "death": {"Intercept": -2.2, "x": -0.4, "value(y)": 0.6},
    "ranef": {SD_OWN: 0.6, SD_MARKER: 0.6, SD_HAZARD: 1.1, COR: 0.3},
}


def joint(marker="(1 | id) + (1 | centre)", hazard="value(y) + (1 | centre)", event=None, **options):
    event = {"baseline": "exponential"} | (event or {})
    return jm.JointModel(
        markers={"y": jm.Marker(f"y ~ t + {marker}")},
        events={"death": jm.Event(f"Surv(start, stop, dead) ~ x + {hazard}", **event)},
        time="t",
        **options,
    )


def survival(group="centre", baseline="exponential", **options):
    event = jm.Event(f"Surv(stop, dead) ~ 1 + (1 | {group})", baseline=baseline)
    return jm.JointModel(events={"death": event}, **options)


def survival_cohort(model, centres, subjects, sd, seed=0):
    group = "icar(centre)" if model.spec.neighbours else "centre"
    truth = {"death": {"Intercept": -1.5}, "ranef": {f"sd(death:Intercept|{group})": sd}}
    plan = pd.DataFrame({"centre": np.random.default_rng(seed).integers(centres, size=subjects)})
    table = model.simulate(truth, plan, follow_up=3, seed=seed)[1]
    return table, *(np.bincount(table["centre"], table[name], centres) for name in ("dead", "stop"))


@pytest.fixture(scope="module")
def cohort():
    """Small centres that differ much, where Laplace's approximation is poor. A quarter enter late."""
    k = np.arange(72)
    plan = pd.DataFrame(
        {"centre": [f"c{j:02}" for j in k % 18], "x": k // 18 % 2, "start": 0.5 * (k % 4 == 1)}
    )
    return joint().simulate(TRUTH, plan, visit_times=[0, 1, 2, 3], follow_up=4, seed=3)[:2]


@pytest.fixture(scope="module")
def fit(cohort):
    return joint().fit(*cohort)


@pytest.fixture(scope="module")
def exact(fit, cohort):
    return multicentre.by_centre(fit.parameters, *cohort)


def test_each_centres_likelihood_equals_brute_force(cohort):
    dataset = freeze(joint().spec, *cohort)
    likelihood, layout = OverCentres(dataset, Progress(False)), dataset.design.layout
    point = layout.parameters_from_reported(np.array(layout.flatten(TRUTH, "")))
    accuracy = Accuracy.first(likelihood.kernel, Integration("gauss_hermite", 21))
    laplace, fine = (next(likelihood.integrals([point], replace(accuracy, centre_level=k))) for k in (0, 6))
    values, means, _ = multicentre.by_centre(TRUTH, *cohort)
    assert_allclose(fine.values, values, atol=2e-5)
    assert_allclose(fine.mean * likelihood.units, means, atol=1e-4)
    assert abs(laplace.values.sum() - values.sum()) > 0.03


def test_a_fit_is_at_the_exact_optimum_with_its_curvature(fit, cohort, exact):
    layout, covariance = (
        fit.design.layout,
        fit.covariance().loc[fit.design.layout.names, fit.design.layout.names],
    )
    assert not fit.boundary and fit.log_likelihood == pytest.approx(exact[0].sum(), abs=0.01)
    # Along each of these, one term moves by a standard error and the log-likelihood is its profile.
    for name in (("ranef", SD_HAZARD), ("death", "value(y)"), ("y", "Intercept")):
        step = 0.1 * covariance[name].to_numpy() / covariance[name][name] ** 0.5
        up, down = (
            multicentre.by_centre(layout.nest(fit.estimate.values + way * step), *cohort)[0].sum()
            for way in (1, -1)
        )
        assert abs(up - down) / 0.2 < 0.02
        assert (2 * exact[0].sum() - up - down) / 0.1**2 == pytest.approx(1, abs=0.04)


def test_centre_effects_are_their_posterior_moments(fit, exact):
    table, (_, means, covariances) = fit.centre_effects(), exact
    assert table[["centre", "subjects", "part"]][:2].to_numpy().tolist() == [
        ["c00", 4, "y"],
        ["c00", 4, "death"],
    ]
    assert_allclose(table["estimate"], means.ravel(), atol=0.003)
    assert (table["std_error"] > np.einsum("jaa->ja", covariances).ravel() ** 0.5).all()
    assert list(fit.random_effects()) == ["id", "y:Intercept"]


def test_risks_use_a_known_centre_and_integrate_over_a_new_one(fit, exact, tmp_path):
    worst = int(exact[1][:, 1].argmax())
    subjects = pd.DataFrame({"id": [1, 2], "centre": ["new", f"c{worst:02}"], "x": 1, "start": 0})
    visits = pd.DataFrame({"id": [1, 1, 2, 2], "t": [0, 1] * 2, "y": [0.3, 1.1] * 2})
    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    found = loaded.predict_risk(visits, subjects, landmark=1, times=2, level=None)["risk"]
    effects, prior = multicentre.centre_grid(fit.parameters)
    learnt = stats.multivariate_normal(exact[1][worst], fit.design.centres.covariance[worst]).logpdf(
        effects.T
    )
    history = 1, np.array([0, 1]), np.array([0.3, 1.1]), 1, 2
    expected = [multicentre.risk(fit.parameters, effects, own, *history) for own in (prior, learnt)]
    assert_allclose(found, expected, atol=0.002)
    assert expected[1] > expected[0] + 0.05
    assert str(loaded) == str(fit) and loaded.centre_effects().equals(fit.centre_effects())


def test_spatial_frailties_equal_importance_sampling():
    """Two regions have no subjects, and one is an island."""
    neighbours = multicentre.lattice(4)
    model = survival("icar(centre)", neighbours=neighbours | {16: []})
    table = survival_cohort(model, 17, 70, 1.2)[0].query("centre not in [5, 12]")
    fit = model.fit(table)
    events, exposure = (np.bincount(table["centre"], table[name]) for name in ("dead", "stop"))
    root = np.pad(multicentre.icar_root(neighbours), (0, 1))
    root[-1, -1] = 1
    intercept, sd = fit.summary()["estimate"]
    value, means = multicentre.poisson_over(sd * root, intercept, events, exposure)
    assert fit.log_likelihood == pytest.approx(value, abs=0.01)
    assert_allclose(fit.centre_effects()["estimate"], means, atol=0.01)
    for step in 0.1 * np.linalg.cholesky(fit.covariance()).T:
        up, down = (
            multicentre.poisson_over((sd + b) * root, intercept + a, events, exposure, 2**14)[0]
            for a, b in (step, -step)
        )
        assert abs(up - down) / 0.2 < 0.03


def by_grid(events, exposure, intercept, sd):
    """Each centre's log-likelihood under constant hazards, and the mean of its effect. Centres come last."""
    points, log_weights = multicentre.grid(81)
    effects = np.asarray(sd)[..., None, None] * points
    rates = np.asarray(intercept)[..., None, None] + effects
    logs = events[:, None] * rates - exposure[:, None] * np.exp(rates) + log_weights
    return special.logsumexp(logs, -1), (special.softmax(logs, -1) * effects).sum(-1)


def test_the_sandwich_has_a_score_for_each_centre():
    table, *totals = survival_cohort(survival(), 17, 110, 0.9)
    plain, robust_fit = (survival().fit(table, std_errors=kind) for kind in ("model", "sandwich"))
    at, bread = plain.summary()["estimate"].to_numpy(), plain.covariance().to_numpy()
    scores = [(by_grid(*totals, *at + h)[0] - by_grid(*totals, *at - h)[0]) / 2e-4 for h in 1e-4 * np.eye(2)]
    assert_allclose(robust_fit.covariance(), bread @ (17 * np.cov(scores)) @ bread, rtol=0.02, atol=1e-4)


def test_a_cox_baseline_is_profiled_out_of_the_exact_likelihood(tmp_path):
    table, events, _ = survival_cohort(survival(), 17, 110, 0.9)
    times = np.sort(table["stop"][table["dead"] == 1].to_numpy())
    at_risk = np.eye(17)[table["centre"]].T @ (table["stop"].to_numpy()[:, None] >= times)
    points, log_weights = multicentre.grid(81)

    def profile(sd):
        jumps = 1 / at_risk.sum(0)
        for _ in range(200):
            logs = (
                np.outer(events, sd * points) - np.outer(at_risk @ jumps, np.exp(sd * points)) + log_weights
            )
            jumps = 1 / (special.softmax(logs, 1) @ np.exp(sd * points) @ at_risk)
        return special.logsumexp(logs, 1).sum() + np.log(jumps).sum()

    fit = survival(baseline="cox").fit(table, checkpoint=tmp_path / "checkpoint")
    ((sd, error),) = fit.summary()[["estimate", "std_error"]].to_numpy()
    down, here, up = (profile(sd + 0.1 * k * error) for k in (-1, 0, 1))
    assert fit.log_likelihood == pytest.approx(here, abs=0.01)
    assert abs(up - down) / 0.2 < 0.02 and (2 * here - up - down) / 0.1**2 == pytest.approx(1, abs=0.04)


def test_a_fit_that_is_resumed_has_the_same_centres(tmp_path):
    table = survival_cohort(survival(), 17, 110, 0.9)[0]
    plain, *kept = (survival().fit(table, checkpoint=path) for path in (None, *[tmp_path / "checkpoint"] * 2))
    for fit in kept:
        pd.testing.assert_frame_equal(fit.centre_effects(), plain.centre_effects(), atol=1e-3)


def test_folds_keep_centres_whole_and_predict_them_as_new():
    table = survival_cohort(survival(), 17, 110, 0.9)[0]
    found = jm.cross_validate(survival(), table, landmark=0, horizon=2, folds=2)
    assert (found.folds.merge(table).groupby("centre")["fold"].nunique() == 1).all()
    assert (found.risks().query("model == 'joint'").groupby("fold")["risk"].std() < 1e-12).all()
    # The Brier score's interval is that of a mean over clusters.
    errors = table.merge(found.risks().query("model == 'joint'"))
    errors["square"] = ((errors["dead"] * (errors["stop"] <= 2)) - errors["risk"]) ** 2
    totals = (errors["square"] - errors["square"].mean()).groupby(errors["centre"]).sum()
    assert found._metrics[0]["joint"]["brier"].std_error == pytest.approx((17 * totals.var()) ** 0.5 / 110)
    with pytest.raises(jm.ModelError, match="at most 17"):
        jm.cross_validate(survival(), table, landmark=0, horizon=2, folds=18)


def test_a_bootstrap_draws_whole_centres_and_tells_copies_apart(cohort):
    drawn = robust.redrawn(freeze(joint().spec, *cohort), np.random.default_rng(0))
    centres = cohort[1].set_index("id")["centre"][drawn.cohort.ids].groupby(drawn.centres.of_subject)
    assert drawn.centres.sizes.tolist() == [4] * 18
    assert (centres.nunique() == 1).all() and centres.first().nunique() < 18


def test_simulated_effects_have_their_covariance_within_and_between_regions():
    model = jm.JointModel(
        markers={"y": jm.Marker("y ~ 1 + (1 | centre) + (1 | icar(centre))")},
        time="t",
        neighbours={
            3 * k + j: [3 * k + i for i in own]
            for k in range(500)
            for j, own in enumerate([[1], [0, 2], [1]])
        },
    )
    sds = {"sd(y:Intercept|centre)": 0.5, "sd(y:Intercept|icar(centre))": 1}
    truth, plan = (
        {"y": {"Intercept": 0, "sigma": 1e-6}, "ranef": sds},
        pd.DataFrame({"centre": np.arange(3000) // 2}),
    )
    y = model.simulate(truth, plan, visit_times=[0], seed=1)[0]["y"].to_numpy().reshape(500, 3, 2)
    root = multicentre.icar_root({0: [1], 1: [0, 2], 2: [1]})
    assert_allclose(y[..., 0], y[..., 1], atol=1e-4)
    assert_allclose(np.cov(y[..., 0].T), root @ root.T + 0.25 * np.eye(3), atol=0.25)


def test_centres_follow_the_covariance_structure_apart_from_subjects(cohort):
    def correlations(**options):
        names = freeze(joint("(1 | id) + (t | centre)", **options).spec, *cohort).design.layout.names
        return [term for _, term in names if term.startswith("cor(")]

    within = "cor(y:Intercept|centre,y:t|centre)"
    assert correlations() == [within, COR, "cor(y:t|centre,death:Intercept|centre)"]
    assert (correlations(covariance="blocks"), correlations(covariance="diagonal")) == ([within], [])


PAIR = {"a": ["b"], "b": ["a"]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *_: joint(hazard="(1 | site)"), "one level above the subject"),
        (lambda *_: joint(hazard="(1 | t)", marker="(1 | id)"), "cannot be grouped by 't'"),
        (lambda *_: joint(hazard="ranef(y)", marker="(1 | centre)"), "has none by 'id'"),
        (lambda *_: joint(event={"frailty": "gamma"}), "is the law of"),
        (lambda *_: joint(classes=2), "classes= is not available with random effects by 'centre'"),
        (lambda *_: joint(latent_states=2), "latent_states= is not available"),
        (lambda *_: joint(distribution="student_t"), "distribution= is not available"),
        (lambda *_: survival("icar(centre)"), "needs neighbours="),
        (lambda *_: survival(neighbours=PAIR), "is for spatial effects"),
        (lambda *_: survival("icar(centre)", neighbours={"a": ["b"], "b": []}), "does not list it"),
        (lambda *_: survival("icar(centre)", neighbours={"a": ["c"], "b": []}), "region 'c'"),
        (lambda v, s: survival("icar(centre)", neighbours=PAIR).fit(s), "region that is not in neighbours="),
        (lambda v, s: survival("icar(centre)", neighbours=PAIR).fit(s, bootstrap=50), "independent centres"),
        (lambda v, s: joint().fit(v, s.assign(centre="a")), "the same for everyone"),
        (lambda v, s: joint().fit(v, s.assign(centre=s["id"])), "different for every subject"),
        (lambda v, s: joint().fit(v.merge(s).assign(centre=v["t"])), "within a subject"),
        (lambda v, s: joint().fit(v, s.assign(centre=s["centre"].mask(s["id"] == 3))), "'centre' is empty"),
        (lambda v, s: joint().fit(v, s, method="two_stage"), "method='two_stage' is not available"),
        (lambda v, s: joint().fit(v, s, precision="float32"), "float32"),
        (lambda v, s: joint().bind(v, s), r"bind\(\) is not available"),
        (lambda v, s: jm.power(joint(), TRUTH, s), r"power\(\) is not available"),
    ],
)
def test_what_cannot_work_is_refused_by_name(cohort, call, message):
    with pytest.raises((jm.ModelError, jm.DataError), match=message):
        call(*cohort)
