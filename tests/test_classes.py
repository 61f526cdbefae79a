"""Fitting and sampling latent classes, and what a result says of them."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jmjax as jm
from jmjax.data import pilot
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.mixture_start import starting
from jmjax.infer.priors.dirichlet import DirichletOdds
from jmjax.infer.sampling.labels import Labels, _traits
from jmjax.infer.sampling.transport import Draw

TRUTH = {
    "y": {
        "Intercept[class 1]": 0,
        "Intercept[class 2]": 1.5,
        "t[class 1]": 0,
        "t[class 2]": 0.5,
        "sigma": 0.5,
    },
    "death": {"Intercept[class 1]": -2.5, "Intercept[class 2]": -1.2},
    "class": {"Intercept[class 1]": 1.2, "x[class 1]": -0.8},
    "ranef": {"sd(y:Intercept)": 0.6},
}


def model(marker="y ~ t + (1 | id)", event="Surv(time, dead) ~ 1", baseline="exponential", **options):
    return jm.JointModel({"y": jm.Marker(marker)}, {"death": jm.Event(event, baseline)}, time="t", **options)


MODEL = model(classes=2, membership="~ x")


@pytest.fixture(scope="module")
def tables():
    rng, n, t = np.random.default_rng(0), 400, np.arange(5)
    x = rng.integers(2, size=n)
    second = rng.uniform(size=n) > special.expit(1.2 - 0.8 * x)
    death = rng.exponential(size=n) / np.exp(np.where(second, -1.2, -2.5))
    y = second[:, None] * (1.5 + 0.5 * t) + rng.normal(0, 0.6, (n, 1)) + rng.normal(0, 0.5, (n, 5))
    who, when = np.nonzero(t < death[:, None])
    subjects = pd.DataFrame(
        {"id": range(n), "x": x, "time": death.clip(max=5), "dead": death < 5, "k": second + 1}
    )
    return pd.DataFrame({"id": who, "t": when, "y": y[who, when]}), subjects


@pytest.fixture(scope="module")
def fit(tables):
    return MODEL.fit(*tables)


def test_the_truth_is_recovered_with_the_largest_class_first(fit, tables):
    for row in fit.summary().itertuples():
        assert abs(row.estimate - TRUTH[row.part][row.term]) < 3 * row.std_error, row
    assert fit.starts.reached > 1
    chances = fit.class_probabilities()
    assert (chances["class"] == tables[1]["k"]).mean() > 0.95
    own = chances[["class 1", "class 2"]].to_numpy()
    assert fit.entropy == pytest.approx(1 - stats.entropy(own, base=2, axis=1).mean())
    np.testing.assert_allclose(fit.class_summary()["share"], own.mean(0))
    assert "Entropy" in str(fit) and "Nothing links" not in str(fit)


def test_starts_that_climb_on_a_subsample_end_at_the_optimum_of_all_the_data(fit, tables, monkeypatch):
    sizes, stand_in = [], Likelihood.stand_in
    monkeypatch.setattr(pilot, "SMALL_PILOT_SUBJECTS", 100)
    monkeypatch.setattr(Likelihood, "stand_in", lambda *a: sizes.append(len(a[1])) or stand_in(*a))
    found = MODEL.fit(*tables)
    assert 70 < sizes[0] < 150 and found.starts.reached > 1
    np.testing.assert_allclose(found.summary()["estimate"], fit.summary()["estimate"], atol=1e-3)


@pytest.mark.parametrize("term", ["value(y)", "I(2 * value(y))"])
def test_an_association_varies_between_the_classes_too(term, tables):
    spec = model("y ~ 1 + (1 | id)", f"Surv(time, dead) ~ {term}", classes=2, distribution="mixture").spec
    start = starting(freeze(spec, *tables))
    stated = {"Intercept[class 1]": np.log(3), "shift(y:Intercept)[class 1]": 2, "sd(y:Intercept)": 0.5}
    values = np.array([stated.get(name, 1.0) for _, name in start.layout.names])
    found = start.spreads(start.layout.parameters_from_reported(values))["death", term]
    assert found == pytest.approx(np.sqrt(0.5**2 + 2**2 * 3 / 16) * (1 + ("2" in term)), rel=0.02)


def test_before_any_history_a_class_has_its_prior_chance(fit):
    found = fit.class_probabilities(None, pd.DataFrame({"id": [1, 2], "x": [0, 1]}), landmark=0)
    odds = np.cumsum([*fit.parameters["class"].values()])
    np.testing.assert_allclose(found["class 1"], special.expit(odds))


def test_a_saved_fit_gives_the_same_answers(fit, tables, tmp_path):
    fit.save(tmp_path / "fit.jmjax")
    loaded = jm.load(tmp_path / "fit.jmjax")
    assert str(loaded) == str(fit)
    pd.testing.assert_frame_equal(loaded.class_probabilities(*tables), fit.class_probabilities(), atol=1e-9)
    options = {"visit_times": [0, 1], "follow_up": 2, "seed": 1}
    pd.testing.assert_frame_equal(
        *(own.simulate(tables[1][["id", "x"]], **options)[1] for own in (fit, loaded))
    )


def test_criteria_choose_two_classes_and_give_no_test_of_their_number(fit, tables):
    table = jm.compare_classes(MODEL, *tables)
    assert table["bic"].idxmin() == 1 and table["bic"][1] == pytest.approx(fit.bic)
    assert jm.compare(model().fit(*tables), fit)["p_value"].isna().all()


def test_residuals_leave_a_measurement_out_of_the_class_too(fit, tables):
    visits, subjects = tables[0].query("id < 8"), tables[1].query("id < 8")
    found, last = fit.marker_residuals(visits, subjects), visits.groupby("id").tail(1)
    rest = visits.drop(last.index)
    chances, y = fit.class_probabilities(rest, subjects)["class 1"].to_numpy(), fit.parameters["y"]
    lines = [y[f"Intercept[class {k}]"] + y[f"t[class {k}]"] * last["t"].to_numpy() for k in (1, 2)]
    expected = (
        chances * lines[0] + (1 - chances) * lines[1] + fit.random_effects(rest, subjects)["y:Intercept"]
    )
    np.testing.assert_allclose(found["left_out"][last.index], expected, atol=0.02)


def test_draws_that_have_switched_get_their_labels_back(fit):
    layout, free = fit.design.layout, fit._belief.whole._free(20)
    traits = _traits(layout, free)
    switched = np.array([layout.relabelled(own, np.roll([0, 1], k)) for k, own in enumerate(free)])
    values = np.array([*map(layout.to_reported, switched)])
    found = Labels(layout, traits.mean(0), traits.std(0))(Draw(switched, values, values[:, :0], values[:, 0]))
    np.testing.assert_allclose(found.values, [*map(layout.to_reported, free)], atol=1e-12)


def test_classes_of_a_lognormal_time_alone_are_a_mixture_of_normal_errors(tables):
    subjects = tables[1].head(20)
    event = jm.Event("Surv(time, dead) ~ x", "lognormal", scale="aft")
    terms = {"Intercept[class 1]": 2, "Intercept[class 2]": 0.3, "shape[class 1]": 2, "shape[class 2]": 0.7}
    with jax.enable_x64():
        bound = jm.JointModel(events={"death": event}, classes=2).bind(None, subjects)
        found = bound.subject_log_likelihood(
            {"death": terms | {"x": 0.4}, "class": {"Intercept[class 1]": 0.5}}
        )
    time, dead, x = (subjects[[name]].to_numpy() for name in ("time", "dead", "x"))
    each = stats.lognorm([1 / 2, 1 / 0.7], scale=np.exp([2, 0.3] + 0.4 * x))
    expected = np.where(dead, each.pdf(time), each.sf(time)) @ special.expit([0.5, -0.5])
    np.testing.assert_allclose(found, np.log(expected), atol=1e-9)


def test_a_dirichlet_process_has_dirichlet_weights(tables):
    prior, points = DirichletOdds(4), np.array([[1.0, -2, 0.5], [3, 0, -4]])
    weights = special.softmax(np.pad(points, ((0, 0), (0, 1))), 1)
    expected = stats.dirichlet([0.25] * 4).logpdf(weights.T) + np.log(weights).sum(1)
    assert np.diff([*map(prior.log_prob, points)]) == pytest.approx(np.diff(expected), abs=1e-5)
    drawn = model(distribution="dirichlet_process", classes=4).sample(*tables, prior_only=True, seed=0)
    odds = np.stack([*drawn.draws["class"].values()], -1).reshape(-1, 3)
    first = special.softmax(np.pad(odds, ((0, 0), (0, 1))), 1)[:, 0]
    assert stats.kstest(first, stats.beta(0.25, 0.75).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("marker", "expected"),
    [
        ("y ~ t * x", ["Intercept", "t"]),
        ("y ~ t + by_class(x)", ["Intercept", "x"]),
        ("y ~ by_class(0 + t:x) + t", ["t:x"]),
        ("y ~ t + by_class(0) + (1 | id)", []),
    ],
)
def test_by_class_names_the_terms_that_differ(marker, expected, tables):
    names = freeze(model(marker, classes=2).spec, *tables).design.whole.layout.names
    assert [t.removesuffix("[class 2]") for part, t in names if part == "y" and "class 2" in t] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"marker": "y ~ by_class(t)"}, "needs latent classes"),
        ({"marker": "y ~ x:by_class(t)", "classes": 2}, "once, around its terms"),
        ({"marker": "y ~ by_class(t) + by_class(x)", "classes": 2}, "once, around its terms"),
        ({"marker": "y ~ by_class(offset(x))", "classes": 2}, "has no coefficient"),
        ({"membership": "~ x"}, "need classes="),
        ({"classes": 2, "membership": "~ y"}, "cannot read 'y'"),
        ({"classes": 2, "membership": "~ (1 | id)"}, "plain terms"),
        ({"classes": 2.5}, "classes"),
        ({"classes": 1000}, "classes"),
        ({"classes": 2, "baseline": "cox"}, "cannot each have a cox"),
        ({"distribution": "mixture"}, "needs classes="),
        ({"distribution": "student"}, "student_t"),
        ({"distribution": "student_t", "marker": "y ~ t"}, "has none"),
        (
            {"classes": 2, "marker": "y ~ by_class(0)", "event": "Surv(time, dead) ~ by_class(0)"},
            "Nothing differs",
        ),
    ],
)
def test_a_wrong_model_is_refused_by_name(options, message, tables):
    with pytest.raises(jm.ModelError, match=message):
        model(**options).fit(*tables)
