"""`ps()` terms, and the curves of effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize

import jmjax as jm
from jmjax.data.curved import smooth_terms
from jmjax.data.design import freeze

DEATH = "Surv(years, status == 'dead') ~ "


def survival(terms, **options):
    return jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ " + terms, "exponential")}, **options)


@pytest.fixture(scope="module")
def wavy():
    rng = np.random.default_rng(5)
    x = rng.uniform(20, 80, 600)
    time = rng.exponential(np.exp(-np.sin(x / 8)))
    return pd.DataFrame({"id": range(600), "x": x, "stop": time.clip(max=2), "dead": time < 2})


@pytest.fixture(scope="module")
def wavy_fit(wavy):
    return survival("ps(x)").fit(None, wavy)


def eilers_and_marx(table):
    """The usual B-splines and differences, with the penalty that maximises Laplace's approximation."""
    lower, upper = table["x"].min(), table["x"].max()
    splines = interpolate.BSpline(lower + (upper - lower) / 8 * np.arange(-3, 12), np.eye(11), 3)
    design, differences = splines(table["x"]), np.diff(np.eye(11), 2, axis=0)
    dead, stop = table["dead"].to_numpy(), table["stop"].to_numpy()

    def fitted(log_penalty):
        penalty, beta = np.exp(log_penalty) * differences.T @ differences, np.zeros(11)
        for _ in range(30):
            rate = stop * np.exp(design @ beta)
            information = design.T * rate @ design
            beta += np.linalg.solve(information + penalty, design.T @ (dead - rate) - penalty @ beta)
        value = dead @ design @ beta - rate.sum() - beta @ penalty @ beta / 2
        evidence = value + (9 * log_penalty - np.linalg.slogdet(information + penalty)[1]) / 2
        covariance = np.linalg.inv(information + penalty)
        return evidence, beta, covariance, np.trace(covariance @ information)

    best = optimize.minimize_scalar(lambda x: -fitted(x)[0], bounds=(-4, 8), method="bounded").x
    return splines, np.exp(best), *fitted(best)[1:]


def test_a_smooth_effect_is_the_textbook_p_spline(wavy, wavy_fit):
    splines, penalty, beta, covariance, freedom = eilers_and_marx(wavy)
    curve = wavy_fit.effect_curve("death", "ps(x)", reference=50)
    assert (curve["at"].iloc[[0, -1]] == [wavy["x"].min(), wavy["x"].max()]).all()
    contrast = splines(curve["at"]) - splines(50)
    errors = np.sqrt((contrast @ covariance * contrast).sum(1))
    np.testing.assert_allclose(curve["estimate"], contrast @ beta, atol=0.003)
    np.testing.assert_allclose(curve["upper"] - curve["estimate"], 1.96 * errors, rtol=0.01)
    smooth = wavy_fit.estimate.smooths["smoothing of ps(x) in death"]
    assert smooth.smoothing == pytest.approx(penalty, rel=0.05)
    assert wavy_fit.degrees_of_freedom == pytest.approx(freedom, abs=0.05)
    assert smooth.degrees_of_freedom == pytest.approx(freedom - 1, abs=0.05)
    assert wavy_fit.effect_curve(at=wavy["x"])["estimate"].mean() == pytest.approx(0, abs=1e-9)


def test_adding_a_curve_is_not_tested_by_chi_square(wavy, wavy_fit):
    table = jm.compare({"flat": survival("1").fit(None, wavy), "curved": wavy_fit})
    assert table["p_value"].isna().all()
    assert table["note"].str.contains("compare by AIC").any()


def varying_model():
    death = jm.Event(DEATH + "value(bili):ps(year, 4) + ns(age, 2)", "weibull")
    return jm.JointModel(
        {"bili": jm.Marker("y ~ year + ps(age, 4) + (1 | id)")}, {"death": death}, time="year"
    )


@pytest.fixture(scope="module")
def logged():
    visits, subjects = jm.datasets.pbc()
    return visits.assign(y=np.log(visits["bili"])), subjects


@pytest.fixture(scope="module")
def varying(logged):
    return varying_model().fit(*logged)


def test_a_varying_coefficient_is_whole_and_has_no_units(logged, varying):
    visits, subjects = logged
    other = varying_model().fit(
        visits.assign(year=visits["year"] * 365, y=visits["y"] * 1000),
        subjects.assign(years=subjects["years"] * 365, age=subjects["age"] * 12),
    )
    ours, theirs = (fit.effect_curve("death", "ps(year,4):value(bili)") for fit in (varying, other))
    np.testing.assert_allclose(theirs["at"], ours["at"] * 365)
    ends = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(theirs[ends] * 1000, ours[ends], atol=0.003)
    for key, smooth in varying.estimate.smooths.items():
        assert other.estimate.smooths[key].smoothing == pytest.approx(smooth.smoothing, rel=0.05)
    at_exits = varying.effect_curve("death", "value(bili):ps(year, 4)", at=subjects["years"])
    assert at_exits["estimate"].mean() == pytest.approx(varying.parameters["death"]["value(bili)"])
    assert "ps(" not in "".join(varying.hazard_ratios()["term"])


def test_curves_are_saved_reported_and_plotted(varying, tmp_path):
    varying.save(tmp_path / "fit.jm")
    loaded = jm.load(tmp_path / "fit.jm")
    pd.testing.assert_frame_equal(loaded.effect_curve(), varying.effect_curve())
    assert repr(loaded) == repr(varying)
    assert "ps(age, 4)[1]" in repr(loaded) and "ps(age, 4)[2]" not in repr(loaded)
    panels = loaded.plot_effect().axes
    assert [axes.get_yscale() for axes in panels] == ["linear", "log", "log"]
    drawn = varying.effect_curve("death", "ns(age, 2)")
    np.testing.assert_allclose(panels[1].lines[-1].get_ydata(), np.exp(drawn["estimate"]))


@pytest.mark.parametrize(
    ("terms", "first"),
    [
        ("drug:ps(year, 3)", ["drug[T.placebo]", "drug[T.placebo]:ps(year, 3)[1]"]),
        ("sex:ps(age, 3)", ["sex[T.m]", "sex[f]:ps(age, 3)[1]", "sex[m]:ps(age, 3)[1]"]),
        ("sex*ps(age, 3)", ["sex[T.m]", "ps(age, 3)[1]", "sex[T.m]:ps(age, 3)[1]"]),
    ],
)
def test_categories_beside_a_curve(pbc, terms, first):
    names = jm.JointModel(events={"death": jm.Event(DEATH + terms)}, time="year").bind(None, pbc[1]).initial
    assert [n for n in names["death"] if "log_hazard" not in n and n[-3:] not in ("[2]", "[3]")] == first


def test_the_penalty_bridges_fewer_visit_times_than_columns():
    rng = np.random.default_rng(0)
    week, means = np.tile([0, 1, 4, 12], 100), {0: 0, 1: 1, 4: 2, 12: 1}
    visits = pd.DataFrame({"id": np.arange(400) // 4, "week": week})
    visits["y"] = visits["week"].map(means) + rng.normal(0, 0.1, 400)
    fit = jm.JointModel({"y": jm.Marker("y ~ ps(week)")}, time="week").fit(visits)
    curve = fit.effect_curve(at=list(means))["estimate"] + fit.parameters["y"]["Intercept"]
    np.testing.assert_allclose(curve, visits.groupby("week")["y"].mean(), atol=0.005)


@pytest.mark.parametrize(
    ("marker", "terms", "error", "message"),
    [
        ("year + (1 | id)", "(ps(year) | id)", jm.ModelError, "is a fixed term"),
        ("year", "ps(age):ps(year)", jm.ModelError, "may hold one ps"),
        ("year", "ps(age, 2)", jm.ModelError, "df must be a whole number from 3"),
        ("year", "ps(age > 50)", jm.DataError, "at least 3 different values"),
        ("year", "age + ps(age)", jm.DataError, r"ps\(age\)\[1\] is collinear with .*age"),
        ("year", "ps(year)", jm.DataError, "collinear with the baseline"),
    ],
)
def test_wrong_curves_are_refused(pbc, marker, terms, error, message):
    with pytest.raises(error, match=message):
        markers, events = {"bili": jm.Marker(f"bili ~ {marker}")}, {"death": jm.Event(DEATH + terms)}
        jm.JointModel(markers, events, time="year").bind(*pbc)


def test_wrong_requests_are_refused(logged, varying, wavy):
    for arguments, message in [
        ({"part": "dead"}, "death"),
        ({"term": "ps(agee, 4)"}, r"ps\(age, 4\)"),
        ({"at": [np.nan]}, "finite"),
        ({"reference": "mean"}, "reference"),
        ({"times": [1]}, "times"),
    ]:
        with pytest.raises(jm.ModelError, match=message):
            varying.effect_curve(**arguments)
    with pytest.raises(jm.ModelError, match="has no penalty"):
        varying_model().fit(*logged, method="two_stage")
    with pytest.raises(jm.ModelError, match=r"Give 'smoothing of ps\(x\)' a Gamma prior"):
        survival("ps(x)", priors={"death": {"ps(x)": "Normal(0, 1)"}}).bind(None, wavy)


def test_a_curve_may_vary_about_a_shared_coefficient(pbc):
    def model(shared):
        other = jm.Event("Surv(years, status == 'transplant') ~ drug:ps(year, 3)", shared=shared)
        return jm.JointModel(events={"death": jm.Event(DEATH + "drug"), "other": other}, time="year")

    layout = freeze(model({"drug[T.placebo]": "death"}).spec, None, pbc[1]).design.layout
    assert layout.names[smooth_terms(layout)[0].constant] == ("death", "drug[T.placebo]")
    with pytest.raises(jm.ModelError, match="cannot share a part"):
        model({"drug[T.placebo]:ps(year, 3)[1]": "death"}).bind(None, pbc[1])


def test_a_shared_curve_is_one_curve_fitted_to_both_events(wavy, tmp_path):
    """Under constant baselines, the likelihood of two causes is that of either, times a binomial."""
    subjects = wavy.assign(
        first=wavy["dead"] & (wavy["id"] % 3 == 0), second=wavy["dead"] & (wavy["id"] % 3 > 0)
    )
    events = {
        "first": jm.Event("Surv(stop, first) ~ ps(x)", "exponential"),
        "second": jm.Event("Surv(stop, second) ~ ps(x)", "exponential", shared={"ps(x)": "first"}),
    }
    jm.JointModel(events=events).fit(None, subjects).save(tmp_path / "fit.jmjax")
    found, expected = (
        jm.load(tmp_path / "fit.jmjax").effect_curve(),
        survival("ps(x)").fit(None, wavy).effect_curve(),
    )
    assert set(found["part"]) == {"first"}
    columns = ["estimate", "lower", "upper"]
    np.testing.assert_allclose(found[columns], expected[columns], atol=2e-3)


def test_a_shared_product_brings_its_constant(pbc):
    term, curve = "drug:ps(year, 3)", "drug[T.placebo]:ps(year, 3)"
    other = jm.Event(f"Surv(years, status == 'transplant') ~ {term}", shared={curve: "death"})
    model = jm.JointModel(events={"death": jm.Event(DEATH + term), "other": other}, time="year")
    assert freeze(model.spec, None, pbc[1]).design.layout.events[1].columns == ()
