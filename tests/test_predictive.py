"""Predictive checks, and the like cohorts under them, on data drawn with NumPy alone."""

import cohorts
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.results.replicating import as_scheduled, like_observed

LINES = "y ~ t + (t | id)"
LINKED = "Surv(stop, dead) ~ x + value(y)"


def model(marker=LINES, event=LINKED, baseline="weibull"):
    return jm.JointModel({"y": jm.Marker(marker)}, {"death": jm.Event(event, baseline)}, time="t")


def like(model, visits, subjects, seed=0):
    subjects, options = like_observed(freeze(model.spec, visits, subjects).design, visits, subjects, seed)
    return subjects[options["follow_up"]].to_numpy(), options


def outside(table):
    return (table["observed"] < table["lower"]) | (table["observed"] > table["upper"])


@pytest.mark.quick
def test_hidden_censoring_and_visits_get_their_true_distributions():
    rng, count = np.random.default_rng(0), 20_000
    death, censoring = rng.exponential(3, count), rng.uniform(1, 7, count).clip(max=5)
    times = cohorts.draw_schedule(rng, count, 6, 5)
    visits, subjects = cohorts.tables(
        times, {"y": rng.normal(size=times.shape)}, death, censoring, x=times[:, 1]
    )
    drawn, options = like(model(), visits, subjects)
    schedule, dead = options["visit_times"], subjects["dead"] == 1
    assert dead.mean() > 0.6
    assert (drawn[~dead] == censoring[~dead]).all()
    assert (drawn >= subjects["stop"]).all()
    assert stats.ks_2samp(drawn, censoring).statistic < 0.02
    counts = [np.histogram(t, 5, (0, 5))[0] for t in (schedule["t"], times[times <= censoring[:, None]])]
    assert counts[0] == pytest.approx(counts[1], rel=0.04)
    own = schedule[schedule["t"] <= subjects["stop"].to_numpy()[schedule["id"]]]
    assert own["t"].tolist() == visits["t"].tolist()


def test_lenders_entered_at_a_like_time_and_have_like_covariates():
    rng, count = np.random.default_rng(1), 3_000
    entry, dose = rng.uniform(0, 10, (count, 1)), rng.choice([0, 10], (count, 1))
    times, death = entry + np.arange(4), entry[:, 0] + rng.exponential(3, count)
    columns = {"y": rng.normal(size=times.shape), "dose": dose + rng.uniform(size=times.shape)}
    visits, subjects = cohorts.tables(times, columns, death, entry[:, 0] + 4, entry=entry)
    drawn, options = like(model(event="Surv(entry, stop, dead) ~ dose"), visits, subjects)
    schedule = options["visit_times"]
    assert np.mean(abs(drawn - entry[:, 0] - 4)) < 0.4
    assert len(schedule) == pytest.approx(4 * count, rel=0.05)
    assert np.mean(abs(schedule["dose"] - dose[schedule["id"], 0]) < 1) > 0.97


def test_each_marker_keeps_its_own_schedule():
    visits, subjects = cohorts.straight_lines(300, 0)
    visits["z"] = visits["y"].where(visits["t"] < 2) ** 2
    both = jm.JointModel({"y": jm.Marker(LINES), "z": jm.Marker("z ~ 1")}, model().spec.events, time="t")
    _, options = like(both, visits, subjects)
    simulated = options["visit_times"].assign(y=1.0, z=1.0).sample(frac=0.7, random_state=0)
    kept = as_scheduled(both.spec, simulated, options)
    assert kept["y"].notna().all()
    assert (kept["z"].notna() == (kept["t"] < 2)).all()


def test_observed_summaries_and_the_figure():
    visits, subjects = cohorts.straight_lines(200, 0)
    visits["t"] = np.floor(visits["t"])
    fit = model().fit(visits, subjects)
    table = fit.predictive_check(visits, subjects, replicates=5, seed=2)
    mean, sd, risk = (rows for _, rows in table.groupby("statistic", sort=False))
    by_time = visits.groupby("t")["y"]
    assert mean["n"].tolist() == by_time.size().tolist()
    assert mean["observed"].to_numpy() == pytest.approx(by_time.mean().to_numpy())
    assert sd["observed"].to_numpy() == pytest.approx(by_time.std().to_numpy())
    curve = stats.ecdf(stats.CensoredData.right_censored(subjects["stop"], subjects["dead"] == 0)).cdf
    assert risk["observed"].to_numpy() == pytest.approx(curve.evaluate(risk["time"]))
    figure = fit.plot_predictive(visits, subjects, replicates=5, seed=2)
    for axes, rows in zip(figure.axes, (mean, sd, risk), strict=True):
        assert axes.lines[0].get_ydata().tolist() == rows["expected"].tolist()
    for options, message in (({"replicates": 1}, "replicates must be"), ({"sed": 1}, "Did you mean 'seed'")):
        with pytest.raises(jm.ModelError, match=message):
            fit.predictive_check(visits, subjects, **options)


def test_competing_events_without_markers(pbc):
    events = {
        name: jm.Event(f"Surv(years, status == '{name}') ~ age", "weibull") for name in ("dead", "transplant")
    }
    fit = jm.JointModel(events=events).fit(subjects=pbc[1])
    table = fit.predictive_check(subjects=pbc[1], replicates=39)
    own = table[table["part"] == "transplant"]
    known = fit.survival_check(subjects=pbc[1], times=own["time"]).query("event == 'transplant'")
    assert own["observed"].tolist() == known["observed"].tolist()
    assert outside(table).mean() < 0.2


def test_a_binary_marker_without_events():
    visits = cohorts.sparse_binary(300, 0)
    fit = jm.JointModel({"flag": jm.Marker("flag ~ t + (1 | id)", "bernoulli")}, time="t").fit(visits)
    table = fit.predictive_check(visits, replicates=39)
    assert set(table["statistic"]) == {"mean"}
    assert outside(table).mean() < 0.2


def test_a_root_is_replicated_on_its_own_scale_below_zero_too():
    visits, subjects = cohorts.straight_lines(200, 0)
    visits = visits.assign(y=abs(visits["y"]), square=visits["y"] ** 2)
    root, plain = model("sqrt(square) ~ t + (t | id)"), model()
    fits = [
        each.fit(visits, subjects, std_errors="parametric_bootstrap", bootstrap=5, seed=0)
        for each in (root, plain)
    ]
    with pytest.raises(jm.ModelError, match="no measurement gives"):
        fits[0].simulate(subjects, visit_times=range(5), follow_up=5, seed=0)
    pd.testing.assert_frame_equal(*(fit.summary() for fit in fits), rtol=1e-4)
    pd.testing.assert_frame_equal(
        *(fit.predictive_check(visits, subjects, replicates=5) for fit in fits), rtol=1e-4
    )
