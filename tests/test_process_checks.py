"""Scores, residuals and population curves of recurrent events, transitions, intervals, cure and AFT."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from fixed import Fixed
from scipy import special, stats

import jmjax as jm
from jmjax.data.design import apply
from jmjax.predict.product_limit import AtRisk
from jmjax.predict.watch import next_outcome
from jmjax.results.base import Result
from jmjax.results.checks import Checks
from jmjax.results.plotting import Plotting
from jmjax.results.replicating import replicate
from jmjax.results.scoring import Scoring

MARKER = {"y": jm.Marker("y ~ arm + (1 | id)")}
TRUE_MARKER = {"y": {"Intercept": 0.0, "arm": 0.5, "sigma": 0.7}, "ranef": {"sd(y:Intercept)": 0.8}}
# After each attack, a subject is not at risk of the next for so long.
PAUSE = 0.15
WINDOW = {"landmark": 1.5, "horizon": 2.5, "level": 0.998}


@dataclass
class Known(Fixed, Scoring, Checks, Plotting):
    _beliefs = Result._beliefs

    def _forests(self, per, level):
        return {}


def people(count, rng):
    arm = np.arange(count) % 2
    level = 0.5 * arm + 0.8 * rng.standard_normal(count)
    subjects = pd.DataFrame({"id": np.arange(count), "arm": arm, "age": rng.uniform(0, 2, count)})
    return subjects, level, rng.uniform(1, 8, count).clip(max=4)


def measure(level, end, rng):
    who, time = np.nonzero(np.arange(4) < end[:, None])
    return pd.DataFrame({"id": who, "t": time * 1.0, "y": rng.normal(level[who], 0.7)})


def wait(rng, shape, log_scale, since=0.0):
    """A Weibull time that is later than `since`."""
    return (since**shape + rng.exponential(size=len(log_scale)) / np.exp(log_scale)) ** (1 / shape)


def draw_attacks(count, seed, censored=True):
    rng = np.random.default_rng(seed)
    subjects, level, limit = people(count, rng)
    age, limit = subjects["age"].to_numpy(), limit if censored else np.full(count, 4.0)
    death = wait(rng, 1.5, -3 + 0.4 * level**2, age) - age
    end, last, rows = np.minimum(death, limit), np.zeros(count), []
    for k in range(60):
        start, stop = (
            last + PAUSE * (k > 0),
            last + wait(rng, 1.3, -1 + 0.5 * level + 0.2 * np.log(k + 1), PAUSE * (k > 0)),
        )
        row = {"id": subjects["id"], "start": start, "stop": np.minimum(stop, end), "attack": stop < end}
        rows.append(pd.DataFrame(row)[start < end])
        last = stop
    return measure(level, end, rng), subjects.assign(end=end, dead=death < limit), {"rows": pd.concat(rows)}


@pytest.fixture(scope="module")
def attacks():
    events = {
        "attack": jm.Event(
            "Surv(start, stop, attack) ~ value(y) + log(count(attack) + 1)",
            "weibull",
            table="rows",
            recurrent=True,
            clock="reset",
        ),
        "death": jm.Event("Surv(end, dead) ~ I(value(y)**2)", "weibull", time_offset="age"),
    }
    truth = TRUE_MARKER | {
        "attack": {"Intercept": -1.0, "shape": 1.3, "value(y)": 0.5, "log(count(attack) + 1)": 0.2},
        "death": {"Intercept": -3.0, "shape": 1.5, "I(value(y) ** 2)": 0.4},
    }
    visits, subjects, tables = draw_attacks(1000, 0)
    model = jm.JointModel(MARKER, events, time="t")
    return Known.at(model, truth, visits, subjects, tables), {
        "visits": visits,
        "subjects": subjects,
        "tables": tables,
    }


def draw_illness(count, seed):
    """With the time of illness, and what checks at the visits would have shown of it."""
    rng = np.random.default_rng(seed)
    subjects, level, limit = people(count, rng)
    onset, direct = wait(rng, 1.2, -1.6 + level), wait(rng, 1, -2.5 + 0.3 * level)
    death = np.where(onset < direct, onset + wait(rng, 1.3, -1.2 + 0.5 * level), direct)
    end = np.minimum(death, limit)
    ill, seen = onset < end, np.ceil(onset) < end
    subjects = subjects.assign(
        end=end,
        dead=death < limit,
        ill=ill,
        onset=np.minimum(onset, end),
        lower=np.floor(np.minimum(onset, end - 1e-9)),
        upper=np.where(seen, np.ceil(onset), np.nan),
    )
    return measure(level, end, rng), subjects


def illness_death(response, *given):
    events = {
        "onset": jm.Event(f"{response} ~ value(y)", "weibull", transition=("well", "ill")),
        "sudden": jm.Event("Surv(end, dead) ~ value(y)", "exponential", transition=("well", "dead")),
        "late": jm.Event("Surv(end, dead) ~ value(y)", "weibull", transition=("ill", "dead"), clock="reset"),
    }
    truth = TRUE_MARKER | {
        "onset": {"Intercept": -1.6, "shape": 1.2, "value(y)": 1.0},
        "sudden": {"Intercept": -2.5, "value(y)": 0.3},
        "late": {"Intercept": -1.2, "shape": 1.3, "value(y)": 0.5},
    }
    return Known.at(jm.JointModel(MARKER, events, time="t"), truth, *given)


@pytest.fixture(scope="module")
def illness():
    visits, subjects = draw_illness(600, 1)
    return illness_death("Surv(onset, ill)", visits, subjects), {"visits": visits, "subjects": subjects}


def z_score(values):
    return values.mean() / values.sem()


@pytest.mark.parametrize("kind", ["attacks", "illness"])
@pytest.mark.optimised
def test_the_true_model_has_calibrated_residuals_and_curves(kind, request):
    truth, given = request.getfixturevalue(kind)
    table = truth.event_residuals(**given).merge(given["subjects"][["id", "arm"]])
    for _, rows in table.groupby("event"):
        for _, arm in rows.groupby("arm"):
            assert abs(z_score(arm.groupby("id")["martingale"].sum())) < 3
        waits, at = rows["cox_snell"].to_numpy(), rows["cox_snell"].quantile([0.3, 0.6, 0.9]).to_numpy()
        ended = rows["status"].to_numpy() == 1
        _, lower, upper = AtRisk(0 * waits, waits, ended, ended & False).observed(at, 0.998)
        assert (lower < -np.expm1(-at)).all() and (-np.expm1(-at) < upper).all()
    curves = truth.survival_check(**given, times=[1, 2, 3], level=0.998)
    assert curves["expected"].between(curves["lower"], curves["upper"]).all()


def test_a_recurrent_event_has_a_residual_for_each_wait(attacks):
    truth, given = attacks
    rows = given["tables"]["rows"].sort_values(["id", "start"])
    table = truth.event_residuals(**given).query("event == 'attack'")
    assert np.array_equal(table[["id", "time", "status"]], rows[["id", "stop", "attack"]].astype(float))


def test_the_mean_number_of_events_matches_r():
    # survfit(Surv(start, stop, event) ~ 1, id = id, robust = TRUE): cumhaz and std.chaz.
    owner, start = np.array([0, 0, 0, 1, 1, 2, 3, 3]), np.array([0, 2, 5, 0, 3, 1, 0, 2.0])
    stop, event = np.array([2, 4, 8, 3, 7, 6, 2, 6.0]), np.array([1, 1, 1, 1, 0, 1, 1, 0]) == 1
    found = AtRisk(start, stop, event, event & False).observed_hazard(owner, np.array([2, 4, 6, 8.0]), 0.95)
    assert found[0] == pytest.approx([0.5, 1, 1.25, 2.25], abs=1e-6)
    assert np.log(found[2] / found[0]) * found[0] / 1.959964 == pytest.approx(
        [0.25, 0.3535534, 0.2165064, 0.2165064], abs=1e-6
    )


def test_the_outcome_is_the_next_event_and_a_gap_censors(attacks):
    truth, _ = attacks
    rows = pd.DataFrame(
        {
            "id": [0, 0, 0, 0, 1, 1, 2, 2, 3, 3],
            "start": [0, 0.5, 1.5, 2, 0, 2, 0, 1.2, 0, 1],
            "stop": [0.5, 1.5, 2, 3, 1.5, 2.5, 1, 3, 1, 2.5],
            "attack": [1, 0, 1, 1, 0, 1, 1, 1, 1, 0],
        }
    )
    subjects = pd.DataFrame({"id": range(5), "arm": 0, "age": 1, "end": [3, 3, 3, 2.5, 3], "dead": 1})
    dataset = apply(truth.design, subjects[["id"]].assign(t=0, y=0), subjects, {"rows": rows})
    found = next_outcome(truth.design.spec, dataset.follow_up, "attack", 1.0)
    assert np.array_equal(found, [[0, 1, 3], [2, 1.5, 2.5], [1, 0, 2]])


def scores(table, metric, model="joint"):
    return table[(table["metric"] == metric) & (table["model"] == model)].set_index("event")


@pytest.mark.optimised
def test_transitions_are_scored_among_those_who_can_still_make_them(illness):
    table, subjects = illness[0].score(**illness[1], **WINDOW), illness[1]["subjects"]
    alive, well = subjects.query("end > 1.5"), subjects.query("onset > 1.5")
    expected = {
        "onset": [len(well), len(well.query("ill and onset <= 2.5"))],
        "sudden": [len(well), len(well.query("dead and not ill and end <= 2.5"))],
        "late": [len(alive), len(alive.query("dead and ill and end <= 2.5"))],
    }
    ratios = scores(table, "observed_expected")
    assert ratios[["n_at_risk", "n_events"]].T.to_dict("list") == expected
    assert (ratios["lower"] < 1).all() and (ratios["upper"] > 1).all()
    assert scores(table, "auc", "landmark_cox").loc["late", "lower"] > 0.65


def test_simulated_cohorts_have_the_gaps_of_the_observed(attacks):
    truth, given = attacks
    rows = given["tables"]["rows"]
    # Even ids are not watched from 1 to 1.5, and nobody just after an attack.
    away = (rows["id"] % 2 == 0) & (rows["stop"] > 1) & (rows["start"] < 1.5)
    parts = rows[away].assign(stop=1, attack=False), rows[away].assign(start=1.5)
    rows = pd.concat([rows[~away], *parts]).query("start < stop")
    dataset = apply(truth.design, given["visits"], given["subjects"], {"rows": rows})
    old, new = (d.follow_up.outcomes["attack"].rows for d in (dataset, replicate(truth, dataset, 0)))
    pauses = (new.next_start - new.stop)[new.status & np.isfinite(new.next_start)]
    assert np.median(pauses) == pytest.approx(PAUSE) and pauses.min() > PAUSE - 1e-9
    assert not new.covers(np.unique(old.subject[(old.stop == 1) & (old.next_start == 1.5)]), 1.3).any()
    for time in (0.8, 2):
        assert new.covers(np.arange(1000), time).mean() == pytest.approx(
            old.covers(np.arange(1000), time).mean(), abs=0.06
        )


def test_an_interval_has_farringtons_residuals():
    subjects = pd.DataFrame({"id": range(4), "lower": [0, 1, 2, 1.5], "upper": [1, 3, np.nan, 1.5]})
    model = jm.JointModel(events={"onset": jm.Event("Interval(lower, upper) ~ 1", "weibull")})
    truth = Known.at(model, {"onset": {"Intercept": -1.0, "shape": 1.5}}, None, subjects)
    low, high = (np.exp(-np.exp(-1) * subjects[side][:2] ** 1.5) for side in ("lower", "upper"))
    within = (low * np.log(low) - high * np.log(high)) / (low - high)
    expected = [*within, -np.exp(-1) * 2**1.5, 1 - np.exp(-1) * 1.5**1.5]
    assert truth.event_residuals(subjects=subjects)["martingale"].to_numpy() == pytest.approx(
        expected, abs=1e-6
    )


@pytest.fixture(scope="module")
def curable():
    """An accelerated log-logistic time with strata and cure, at risk on rows with gaps."""
    rows = pd.DataFrame({"id": np.repeat(range(6), 2), "start": [0, 2] * 6, "stop": [1, 3.5] * 6})
    rows = rows.assign(
        flag=np.arange(12) % 4 == 1, arm=rows["id"] // 2 % 2, site=np.where(rows["id"] < 3, "a", "b")
    )
    event = jm.Event(
        "Surv(start, stop, flag) ~ arm + strata(site)", "loglogistic", scale="aft", cure="~ arm", table="rows"
    )
    truth = {
        "e": {"Intercept[a]": 0.5, "shape[a]": 2.0, "Intercept[b]": 1.0, "shape[b]": 1.2, "arm": 0.4},
        "e.cure": {"Intercept": -1.0, "arm": 0.8},
    }
    return Known.at(jm.JointModel(events={"e": event}), truth, None, None, {"rows": rows}), rows


def law(site, arm=0):
    return stats.fisk(np.where(site == "a", 2, 1.2), scale=np.exp(np.where(site == "a", 0.5, 1) + 0.4 * arm))


def curable_survival(t, site, arm):
    cured = special.expit(-1 + 0.8 * arm)
    return cured + (1 - cured) * law(site, arm).sf(t)


def test_accelerated_time_and_cure_match_closed_forms(curable):
    truth, rows = curable
    start, stop = (curable_survival(rows[end], rows["site"], rows["arm"]) for end in ("start", "stop"))
    found = truth.event_residuals(tables={"rows": rows})["cox_snell"]
    assert found.to_numpy() == pytest.approx(np.log(start / stop).groupby(rows["id"]).sum(), rel=1e-6)

    table = truth.baseline_hazard([0.5, 2])
    own = law(table["stratum"])
    assert table["estimate"].to_numpy() == pytest.approx(own.pdf(table["time"]) / own.sf(table["time"]))

    effects = truth.treatment_effects(tables={"rows": rows}, treatment="arm", times=3, level=None)
    untreated, treated = (curable_survival(3, rows["site"], arm).mean() for arm in (0, 1))
    expected = {"latency_time_ratio": np.exp(0.4), "risk_difference": untreated - treated}
    total = effects.query("effect == 'total'").set_index("measure")["estimate"]
    assert total.to_dict() == pytest.approx(expected, abs=1e-4)
    by_site = truth.treatment_effects(tables={"rows": rows}, treatment="site", times=3, level=None)
    assert set(by_site["measure"]) == {"risk_difference"}


def test_plots_name_their_clocks_and_what_they_leave_out(attacks, illness):
    truth, given = attacks
    labels = [
        (axes.get_xlabel(), axes.get_ylabel()) for axes in truth.plot_survival(**given, times=[1, 2]).axes
    ]
    assert labels == [("t since the last event", "Cumulative hazard"), ("t + age", "Cumulative incidence")]
    with pytest.raises(jm.ModelError, match="Give times="):
        truth.baseline_hazard()
    subjects = illness[1]["subjects"]
    model = jm.JointModel(events={"death": jm.Event("Surv(end, dead) ~ 1", "discrete", knots=[2])})
    grouped = Known.at(model, {"death": {"period[1]": -1, "period[2]": -1}}, None, subjects)
    assert grouped.plot_diagnostics(subjects=subjects).get_suptitle().endswith("exact times: death")
    with pytest.raises(jm.ModelError, match="'death' is recorded inside"):
        grouped.event_residuals(subjects=subjects)


def test_folds_split_further_tables_by_subject(attacks):
    rows = attacks[1]["tables"]["rows"].query("id < 120").sample(frac=1, random_state=0)
    event = jm.Event("Surv(start, stop, attack) ~ 1", "exponential", table="rows", recurrent=True)
    study = jm.cross_validate(
        jm.JointModel(events={"attack": event}), tables={"rows": rows}, landmark=1, within=1, folds=2
    )
    for fold, own in study.risks().query("model == 'joint'").groupby("fold"):
        others = rows.merge(study.folds).loc[lambda table, fold=fold: table["fold"] != fold]
        rate = others["attack"].sum() / (others["stop"] - others["start"]).sum()
        assert own["risk"].to_numpy() == pytest.approx(-np.expm1(-rate), rel=1e-3)


def test_a_cox_baseline_expects_of_its_own_data_what_kaplan_meier_sees():
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame(
        {
            "id": range(60),
            "x": rng.normal(size=60),
            "end": rng.integers(1, 30, 60),
            "dead": rng.uniform(size=60) < 0.7,
        }
    )
    fit = jm.JointModel(events={"death": jm.Event("Surv(end, dead) ~ x", "cox")}).fit(subjects)
    curves = fit.survival_check(subjects)
    assert curves["expected"].to_numpy() == pytest.approx(curves["observed"], abs=1e-6)
