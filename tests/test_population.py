"""Population curves against closed forms, plain Monte Carlo and simulated truth."""

import functools

import cohorts
import numpy as np
import pytest
from scipy import integrate, stats

import jmjax as jm

pytestmark = pytest.mark.optimised

TIMES = [0.0, 1.5, 4.0]
BOUNDS = ["lower", "upper"]


@functools.cache
def trial(count=1200):
    """Treatment lowers the marker's slope by 0.3, and the log hazard directly by 0.2. Dropout is heavy."""
    rng = np.random.default_rng(5)
    level, slope = cohorts.draw_effects(rng, count, (0.8, 0.5), 0.3)
    treated, x = np.arange(count)[:, None] % 2, rng.standard_normal((count, 1))

    def value(t):
        return 1 + level + (0.4 - 0.3 * treated + slope) * t

    death = cohorts.draw_event_times(rng, lambda t: -3 + 0.4 * x - 0.2 * treated + 1.2 * value(t), 5)
    times = cohorts.draw_schedule(rng, count, 5, 5)
    y = value(times) + rng.normal(0, 0.8, times.shape)
    tables = cohorts.tables(times, {"y": y}, death, 5.0, x=x, arm=np.where(treated, "new", "control"))
    model = cohorts.straight_line_model("x + arm + value(y)", marker="y ~ t*arm + (t | id)")
    return jm.JointModel.from_dict(model), tables


@functools.cache
def fit():
    model, tables = trial()
    return model.fit(*tables)


def monte_carlo(own_arm, marker_arm, time):
    """The marker and survival of many people with the cohort's `x`, at the estimates."""
    y, death = fit().parameters["y"], fit().parameters["death"]
    x = np.repeat(trial()[1][1]["x"].to_numpy(), 128)
    b = stats.qmc.MultivariateNormalQMC([0, 0], fit().random_effects_covariance(), rng=0).random(2**18)[
        : len(x)
    ]
    level = y["Intercept"] + y["arm[T.new]"] * marker_arm + b[:, 0]
    slope = y["t"] + y["t:arm[T.new]"] * marker_arm + b[:, 1]
    start = death["Intercept"] + death["x"] * x + death["arm[T.new]"] * own_arm + death["value(y)"] * level
    # On the baseline's own clock, the integrand has no pole.
    gained = integrate.fixed_quad(
        lambda u: np.exp(start[:, None] + death["value(y)"] * slope[:, None] * u ** (1 / death["shape"])),
        0,
        time ** death["shape"],
        n=20,
    )[0]
    return level + slope * time, np.exp(-gained)


def test_standardised_risks_and_survivors_match_monte_carlo():
    subjects, at = trial()[1][1], {"arm": ["control", "new"]}
    risks = fit().mean_risk(subjects=subjects, times=TIMES, at=at)
    means = fit().mean_trajectory(subjects=subjects, times=TIMES, at=at).query("curve == 'survivors'")
    assert list(risks) == ["event", "arm", "time", "estimate", "lower", "upper"]
    for risk, mean in zip(risks.itertuples(), means.itertuples(), strict=True):
        values, alive = monte_carlo(risk.arm == "new", risk.arm == "new", risk.time)
        assert risk.estimate == pytest.approx(1 - alive.mean(), abs=0.002)
        assert mean.estimate == pytest.approx(np.average(values, weights=alive), abs=0.01)


def test_the_corrected_mean_is_the_fixed_effects_with_their_wald_interval():
    table = fit().mean_trajectory(times=TIMES, at={"arm": "control", "x": 0}).query("curve == 'joint'")
    terms, design = [("y", "Intercept"), ("y", "t")], np.column_stack([np.ones(3), TIMES])
    mean = design @ [fit().parameters[part][term] for part, term in terms]
    error = np.sqrt(np.diag(design @ fit().covariance().loc[terms, terms].to_numpy() @ design.T))
    np.testing.assert_allclose(table["estimate"], mean, atol=1e-9)
    np.testing.assert_allclose((table["upper"] - table["lower"]) / 2, 1.96 * error, rtol=0.08)


def test_treatment_effects_split_into_direct_and_mediated():
    table = fit().treatment_effects(*trial()[1], treatment="arm", times=4)
    assert set(table["contrast"]) == {"new vs control"}
    table = table.set_index(["measure", "effect"])
    ratios, differences = table.loc["hazard_ratio"], table.loc["risk_difference"]
    y, death = fit().parameters["y"], fit().parameters["death"]
    lowered = y["arm[T.new]"] + 4 * y["t:arm[T.new]"]
    direct, mediated = death["arm[T.new]"], death["value(y)"] * lowered
    np.testing.assert_allclose(np.log(ratios["estimate"]), [direct + mediated, direct, mediated])
    assert table.loc["mean_difference", "estimate"].item() == pytest.approx(lowered)
    wald = fit().hazard_ratios().set_index("term").loc["arm[T.new]", BOUNDS].astype(float)
    np.testing.assert_allclose(ratios.loc["direct", BOUNDS].astype(float), wald, rtol=0.01)
    for effect, truth in (("direct", -0.2), ("mediated", -1.44), ("total", -1.64)):
        assert ratios.loc[effect, "lower"] < np.exp(truth) < ratios.loc[effect, "upper"]
    risks = [1 - monte_carlo(*arms, 4)[1].mean() for arms in ((0, 0), (1, 0), (1, 1))]
    expected = [risks[2] - risks[0], risks[1] - risks[0], risks[2] - risks[1]]
    np.testing.assert_allclose(differences["estimate"], expected, atol=0.001)
    assert differences.loc["total", "upper"] < 0


def test_a_risk_without_markers_has_the_delta_method_interval():
    subjects = cohorts.straight_lines(300, 2)[1]
    result = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ 1", "exponential")}).fit(subjects)
    events = subjects["dead"].sum()
    rates = events / subjects["stop"].sum() * np.exp(np.array([0, -1.96, 1.96]) / events**0.5)
    np.testing.assert_allclose(
        result.mean_risk(times=2).iloc[0, 2:].astype(float), -np.expm1(-2 * rates), rtol=0.01
    )
    np.testing.assert_allclose(result.baseline_hazard(2).iloc[0, 2:].astype(float), rates, rtol=0.01)


def test_a_covariate_that_changes_must_be_held_at_a_stated_value():
    visits, subjects = cohorts.straight_lines(300, 0)
    death = jm.Event("Surv(stop, dead) ~ last(y)", "exponential")
    result = jm.JointModel({"y": jm.Marker("y ~ t + (1 | id)")}, {"death": death}, time="t").fit(
        visits, subjects
    )
    with pytest.raises(jm.ModelError, match="'y' changes over time"):
        result.mean_risk(visits, subjects)
    rate = np.exp(result.parameters["death"]["Intercept"] + 2 * result.parameters["death"]["last(y)"])
    for tables in ((visits, subjects), (None, subjects), ()):
        risk = result.mean_risk(*tables, times=3, at={"y": 2}, level=None)["estimate"].item()
        assert risk == pytest.approx(-np.expm1(-3 * rate))


def test_a_category_that_is_only_compared_must_have_been_seen(tmp_path):
    subjects = cohorts.straight_lines(300, 0)[1].assign(arm=np.resize(["low", "high", "none"], 300))
    event = jm.Event("Surv(stop, dead) ~ I(arm == 'high')", "exponential")
    jm.JointModel(events={"death": event}).fit(subjects).save(tmp_path / "fit")
    result = jm.load(tmp_path / "fit")
    low, none = result.mean_risk(times=2, at={"arm": ["low", "none"]})["estimate"]
    assert low == none
    with pytest.raises(jm.DataError, match="unseen at fitting, 'hihg'"):
        result.predict_risk(subjects[:1].assign(arm="hihg"), times=2)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("mean_risk", {"at": {"arm": "nwe"}}, "Did you mean 'new'"),
        ("mean_risk", {"at": {"amr": "new"}}, "Did you mean 'arm'"),
        ("mean_risk", {"at": {"x": range(200)}}, "more than 100"),
        ("mean_risk", {"at": "arm"}, "at= must map"),
        ("mean_risk", {"by": "x"}, "1,200 groups"),
        ("mean_risk", {"by": "dead"}, "covariate of the model"),
        ("mean_risk", {"times": -1}, "before the origin"),
        ("mean_trajectory", {"markers": "z"}, "Unknown marker"),
        ("treatment_effects", {"treatment": ["arm"], "values": [1, 2]}, "Unknown covariate"),
        ("treatment_effects", {"treatment": "x"}, "values="),
        ("treatment_effects", {"treatment": "arm", "values": ["new"]}, "two or more"),
        ("treatment_effects", {"treatment": "arm", "at": {"x": [0, 1]}}, "one for each"),
    ],
)
def test_a_wrong_request_is_refused(call, options, message):
    with pytest.raises(jm.ModelError, match=message):
        getattr(fit(), call)(*trial()[1], **options)


def test_without_tables_every_covariate_must_be_set():
    with pytest.raises(jm.DataError, match="needs 'x'"):
        fit().mean_risk(at={"arm": "new"})
