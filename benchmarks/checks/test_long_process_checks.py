"""Longer checks on the cases of `tests/test_process_checks.py`."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special
from test_process_checks import Known, attacks, draw_attacks, illness, scores, z_score

import jmjax as jm

__all__ = ["attacks", "illness"]


def test_mean_risks_of_transitions_match_integration(illness):
    truth, _ = illness
    table = truth.treatment_effects(treatment="arm", values=[0, 1], times=3, level=None)
    z, weights = np.polynomial.hermite_e.hermegauss(30)

    def late(arm):
        level = 0.5 * arm + 0.8 * z
        onset, sudden, after = np.exp([-1.6 + level, -2.5 + 0.3 * level, -1.2 + 0.5 * level])

        def density(s):
            falls_ill = onset * 1.2 * s**0.2 * np.exp(-onset * s**1.2 - sudden * s)
            return -falls_ill * np.expm1(-after * (3 - s) ** 1.3) @ weights / weights.sum()

        return integrate.quad(density, 0, 3)[0]

    found = table.query("part == 'late' and measure == 'risk_difference'").set_index("effect")["estimate"]
    change = late(1) - late(0)
    risk = truth.mean_risk(at={"arm": 1}, times=3, level=None).set_index("event")["estimate"]
    assert risk["late"] == pytest.approx(late(1), abs=1e-3)
    assert found.to_dict() == pytest.approx({"total": change, "direct": 0, "mediated": change}, abs=1e-3)


def test_the_true_risks_of_recurrent_events_are_calibrated(attacks):
    truth, given = attacks
    table = truth.score(**given, landmark=1, horizon=2.5, level=0.998)
    for metric in ("observed_expected", "calibration_slope"):
        assert (scores(table, metric)["lower"] < 1).all() and (scores(table, metric)["upper"] > 1).all()
    assert scores(table, "auc", "landmark_cox").loc["attack", "lower"] > 0.5


def test_events_in_discrete_time_have_exact_residuals_and_curves():
    """A frailty ties a repeating event to two rivals, which take their turns after it."""
    rng, count, terms = np.random.default_rng(0), 1500, {"flare": -0.5, "death": -1.2, "cure": -1.0}
    chance = special.expit(np.add.outer(list(terms.values()), rng.standard_normal(count)))
    flare, death, cure = rng.uniform(size=(3, count, 3)) < chance[..., None]
    end = np.minimum(np.append(death | cure, np.ones((count, 1)), 1).argmax(1) + 1, rng.integers(2, 4, count))
    dead, cured = (own[np.arange(count), end - 1] for own in (death, cure))
    subjects = pd.DataFrame({"id": range(count), "end": end, "dead": dead, "cured": cured & ~dead})
    who, start = np.nonzero(np.arange(3) < end[:, None])
    rows = pd.DataFrame({"id": who, "start": start, "stop": start + 1, "flare": flare[who, start]})
    events = {
        "death": jm.Event("Surv(end, dead) ~ ranef(flare)", "discrete"),
        "cure": jm.Event("Surv(end, cured) ~ ranef(flare)", "discrete"),
        "flare": jm.Event("Surv(start, stop, flare) ~ (1 | id)", "discrete", table="rows", recurrent=True),
    }
    truth = {
        n: {f"period[{k}]": x for k in (1, 2, 3)} | {"ranef(flare)[Intercept]": 1} for n, x in terms.items()
    }
    given = {"subjects": subjects, "tables": {"rows": rows}}
    result = Known.at(
        jm.JointModel(events=events), truth | {"ranef": {"sd(flare:Intercept)": 1}}, None, *given.values()
    )

    z, weights = np.polynomial.hermite_e.hermegauss(40)
    _, dies, heals = special.expit(np.add.outer(list(terms.values()), z))
    first = [np.average(dies, weights=weights), np.average(heals, weights=weights * (1 - dies))]
    curves = result.survival_check(**given, times=[1, 2, 3], level=0.998)
    assert curves["expected"].between(curves["lower"], curves["upper"]).all()
    expected = [first[0], first[1] * (1 - (dead & (end == 1)).mean())]
    assert curves["expected"][[0, 3]].to_numpy() == pytest.approx(expected, abs=1e-3)
    sums = result.event_residuals(**given).groupby(["event", "id"])["martingale"].sum()
    assert (sums.groupby("event").agg(z_score).abs() < 3).all()
    assert not sums["cure"][dead & (end == 1)].any()


def test_a_nonlinear_term_is_averaged_over_the_random_effects(attacks):
    truth, given = attacks
    table = truth.treatment_effects(**given, treatment="arm", times=3, level=None)
    found = table.set_index(["part", "measure", "effect"])["estimate"]
    assert found["death", "hazard_ratio", "mediated"] == pytest.approx(np.exp(0.4 * 0.25), rel=2e-3)
    assert found["death", "hazard_ratio", "direct"] == pytest.approx(1)
    assert found["attack", "hazard_ratio", "total"] == pytest.approx(np.exp(0.25))
    _, subjects, tables = draw_attacks(100_000, 2, censored=False)
    first = tables["rows"].query("attack and stop < 3")["id"]
    for name, had in (("attack", subjects["id"].isin(first)), ("death", subjects["end"] < 3)):
        expected = had.groupby(subjects["arm"]).mean().diff()[1]
        assert found[name, "risk_difference", "total"] == pytest.approx(expected, abs=0.008)
