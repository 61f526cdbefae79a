"""Longer checks on the cases of `tests/test_scoring.py`."""

import accuracy
import cohorts
import numpy as np
import pytest
from test_scoring import WINDOW, lines, of

import jmjax as jm
from jmjax.predict import scores

__all__ = ["lines"]


def test_late_entry_competing_and_non_terminal_events_and_a_changing_covariate():
    visits, subjects = cohorts.awkward(300, 1)
    subjects = subjects[subjects["stop"] > 0]
    # Nothing is known of late entrants at the landmark.
    late = visits["id"].map(subjects.set_index("id")["entry"])
    visits = visits.assign(t=visits["t"].where(visits["t"] > 0, late))[
        (visits["t"] > late) | (visits["t"] == 0)
    ]
    visits = visits[visits["id"].isin(subjects["id"])]
    events = {
        "death": jm.Event("Surv(entry, stop, cause == 1) ~ x + dose", "exponential"),
        "other": jm.Event("Surv(entry, stop, cause == 2) ~ sex", "exponential"),
        "ill": jm.Event("Surv(entry, onset, diagnosed) ~ x", "exponential", terminal=False),
    }
    fit = jm.JointModel(events=events, time="t").fit(visits, subjects)
    table, times = fit.score(visits, subjects, landmark=1, horizon=2.5), scores.grid(1, 2.5)
    subjects = subjects.set_index("id").assign(dose=visits[visits["t"] <= 1].groupby("id")["dose"].last())
    at_risk = subjects.query("entry <= 1 < stop")
    time, cause = at_risk["stop"].to_numpy(), at_risk["cause"].to_numpy()
    rate = np.exp(
        [fit.parameters["death"][term] for term in ("Intercept", "x", "dose")]
        @ np.c_[time**0, at_risk[["x", "dose"]]].T
    )
    male = (at_risk[["sex"]] == "m").to_numpy(float)
    total = rate + np.exp(
        fit.parameters["other"]["Intercept"] + fit.parameters["other"]["sex[T.m]"] * male[:, 0]
    )
    for model, risks in (
        ("joint", rate / total * -np.expm1(-np.outer(times - 1, total))),
        ("landmark_cox", accuracy.cox_risks([at_risk[["x", "dose"]].to_numpy(), male], time, cause, times)),
    ):
        expected = accuracy.metrics(time, cause, 1, times, risks)
        assert of(table, model)["estimate"].to_dict() == pytest.approx(expected, abs=1e-4)
    well = subjects.query("entry <= 1 < onset")
    counts = of(table, "joint", "ill").loc["auc", ["n_at_risk", "n_events"]]
    assert counts.tolist() == [len(well), len(well.query("diagnosed == 1 and onset <= 2.5"))]


def test_a_terminal_event_is_an_outcome_for_one_that_is_not(lines):
    _, _, subjects = lines
    onset = np.random.default_rng(0).exponential(6 * np.exp(-subjects["x"]))
    subjects = subjects.assign(ill=onset < subjects["stop"], onset=np.minimum(onset, subjects["stop"]))
    events = {
        "ill": jm.Event("Surv(onset, ill) ~ x", "exponential", terminal=False),
        "death": jm.Event("Surv(stop, dead) ~ x", "exponential"),
    }
    fit = jm.JointModel(events=events).fit(subjects)
    well = subjects[subjects["onset"] > 2]
    time, cause = well["onset"].to_numpy(), np.where(well["ill"], 1, 2 * well["dead"])
    risk = fit.predict_risk(well, landmark=2, times=4, level=None).query("event == 'ill'")["risk"].to_numpy()
    ours = of(fit.score(subjects, **WINDOW), "joint", "ill").loc["brier", "estimate"]
    assert ours == pytest.approx(accuracy.brier(time, cause, np.ones(len(time)), 4, risk), abs=1e-7)
