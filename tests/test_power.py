"""Power and sample sizes, against closed forms and against counting."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli.commands import app

pytestmark = pytest.mark.optimised

ARMS = pd.DataFrame({"drug": [0, 1]})
Z = stats.norm.isf(0.025) + stats.norm.ppf(0.8)
SURVIVAL = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ drug", "exponential")})
JOINT = jm.JointModel(
    markers={"y": jm.Marker("y ~ t + t:drug + (1 | id)")},
    events={"death": jm.Event("Surv(stop, dead) ~ drug + value(y)", "exponential")},
    time="t",
)
TRUTH = {
    "y": {"Intercept": 0.0, "t": 0.2, "t:drug": -0.2, "sigma": 0.5},
    "death": {"Intercept": -2.0, "drug": -0.2, "value(y)": 0.6},
    "ranef": {"sd(y:Intercept)": 0.8},
}
PLAN = {"visit_times": [0, 1, 2, 3], "follow_up": 4, "workers": 1}


def survival(effect, rate=0.2, **options):
    parameters = {"death": {"Intercept": np.log(rate), "drug": effect}}
    options = {"test": ("death", "drug"), "follow_up": 3, "workers": 1} | options
    return jm.power(SURVIVAL, parameters, ARMS, **options)


def test_a_survival_regression_needs_schoenfelds_events():
    found = survival(-0.2, dropout=0.1, method="information").sample_size().iloc[0]
    rates = 0.2 * np.exp([0, -0.2])
    chances = rates / (rates + 0.1) * -np.expm1(-3 * (rates + 0.1))
    assert found["events"] == pytest.approx(4 * Z**2 / 0.2**2, rel=0.02)
    assert found["events"] / found["n"] == pytest.approx(chances.mean(), rel=0.03)
    assert found["n_lower"] < (2 / chances).sum() * Z**2 / 0.2**2 < found["n_upper"] < 1.1 * found["n_lower"]
    assert found["power"] == pytest.approx(0.8, abs=0.001)


def test_the_command_prints_the_same_report(tmp_path):
    ARMS.assign(id=[1, 2], end=3).to_csv(tmp_path / "arms.csv", index=False)
    model = '[events.death]\nformula = "Surv(stop, dead) ~ drug"\nbaseline = "exponential"\n'
    (config := tmp_path / "trial.toml").write_text(model)
    arguments = ["power", str(config), "--method", "information", "--workers", "1"]
    assert "needs a section [power]" in CliRunner().invoke(app, arguments).output
    config.write_text(
        f'{model}[power]\ntest = ["death", "drug"]\nsubjects = "arms.csv"\nfollow_up = "end"\n'
        "parameters.death = { Intercept = 0, drug = -0.3 }"
    )
    assert str(survival(-0.3, rate=1, method="information")) in CliRunner().invoke(app, arguments).output


def test_rare_events_get_larger_cohorts():
    found = survival(-0.5, rate=0.01, method="information").sample_size().iloc[0]
    chances = -np.expm1(-3 * 0.01 * np.exp([0, -0.5]))
    assert found["n"] == pytest.approx((2 / chances).sum() * Z**2 / 0.5**2, rel=0.06)


def test_a_mixed_models_slope_has_its_closed_form_under_each_schedule():
    model = jm.JointModel({"y": jm.Marker("y ~ t * drug + (t | id)")}, time="t")
    truth = {
        "y": {"Intercept": 1, "t": 0.2, "drug": 0, "t:drug": -0.15, "sigma": 0.8},
        "ranef": {"sd(y:Intercept)": 1, "sd(y:t)": 0.3, "cor(y:Intercept,y:t)": 0.2},
    }
    schedules = {"yearly": [0, 1, 2], "quarterly": np.arange(9) / 4}
    result = jm.power(
        model, truth, ARMS, test=("y", "t:drug"), n=[100, 400], target=0.9, alpha=0.01,
        visit_times=schedules, method="information", workers=1,
    )  # fmt: skip
    table, sizes = result.summary().set_index(["schedule", "n"]), result.sample_size().set_index("schedule")
    for name, times in schedules.items():
        variance = 4 * (0.3**2 + 0.8**2 / (len(times) * np.var(times)))
        wanted = variance * (stats.norm.isf(0.005) + stats.norm.ppf(0.9)) ** 2 / 0.15**2
        assert sizes.loc[name, "n"] == pytest.approx(wanted, rel=0.03)
        power = stats.norm.sf(stats.norm.isf(0.005) - 0.15 * (400 / variance) ** 0.5)
        assert table.loc[(name, 400), "power"] == pytest.approx(power, abs=0.015)
    (axes,) = result.plot().axes
    assert [line.get_ydata()[0] for line in axes.lines] == pytest.approx([0.01, 0.01, 0.9])


def test_a_size_does_not_depend_on_the_others():
    alone, among = (survival(-0.8, n=n, replicates=20, seed=3).summary() for n in (60, [30, 60]))
    pd.testing.assert_frame_equal(alone, among.tail(1).reset_index(drop=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "value(y)"}, r"must be \(part, term\)"),
        ({"test": ("death", "value(z)")}, r"Did you mean 'value\(y\)'"),
        ({"test": ("deth", "drug")}, "Did you mean 'death'"),
        ({"test": ("y", "sigma")}, "no Wald test"),
        ({"test": ("y", "total(drug)")}, "Unknown event 'y'"),
        ({"test": ("death", "total(drugs)")}, "Did you mean 'drug'"),
        ({"test": ("death", "total(drug)"), "values": [1, 1]}, "which two values"),
        ({"test": ("death", "total(drug)"), "horizon": 0}, "after the origin"),
        ({"test": ("y", "Intercept")}, "is 0, so no size"),
        ({"horizon": 2}, "only to a total effect"),
        ({"n": [100, 2.5]}, "n must be a whole number"),
        ({"n": []}, "n must be a number of subjects"),
        ({"target": 80}, "target must be a power"),
        ({"alpha": 5}, "alpha must be between"),
        ({"method": "simulate"}, "Did you mean 'simulation'"),
        ({"replicate": 5}, "Did you mean 'replicates'"),
        ({"visit_times": {}}, "names to schedules"),
        ({"dropout": -1}, "dropout must be a rate"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(jm.ModelError, match=message):
        jm.power(JOINT, TRUTH, ARMS, **{"test": ("death", "value(y)"), **PLAN, **options})
