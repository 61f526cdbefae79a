"""Recurrent events whose unseen times between checks bear on a hazard, against chains and lattices."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special, stats

import jmjax as jm

LEVELS = np.arange(30)
ROWS = pd.DataFrame(
    [(0, 0, 1, 2), (0, 1, 2, 0), (0, 2, 3, 1), (1, 0, 2, 0), (1, 2, 4, 3), (2, 0, 1, 1), (3, 0, 3, 0)],
    columns=["id", "start", "stop", "n"],
)
# The last has never been checked.
SUBJECTS = pd.DataFrame({"id": range(5), "years": [3.6, 4, 2.5, 3, 1.2], "dead": [1, 0, 1, 1, 0]})
COUNT = "log(count(flare) + 1)"


def flares(terms, baseline, **options):
    return jm.Event(f"Interval(start, stop, n) ~ {terms}", baseline, table="rows", recurrent=True, **options)


def log_likelihoods(model, truth, visits=None):
    with jax.enable_x64(True):
        return model.bind(visits, SUBJECTS, tables={"rows": ROWS}).subject_log_likelihood(truth)


def chain(rows, until, births, deaths):
    """The chance of each count at that time, and of being alive with what the checks found."""
    generator = np.diag(births[:-1], 1) - np.diag(births + deaths)
    levels = np.arange(len(births))
    chances, last, total = 1.0 * (levels == 0), 0, 0
    for row in rows.itertuples():
        moved, last, total = linalg.expm(generator * (row.stop - row.start)), row.stop, total + row.n
        chances = chances @ moved * (total == levels)
    return chances @ linalg.expm(generator * (until - last))


def test_a_death_that_reads_the_count_has_the_likelihood_of_a_chain():
    events = {
        "flare": flares(f"{COUNT} + value(y)", "exponential"),
        "death": jm.Event(f"Surv(years, dead) ~ {COUNT}", "exponential"),
    }
    truth = {
        "y": {"Intercept": 0, "sigma": 0.8},
        "flare": {"Intercept": -0.5, COUNT: 0.3, "value(y)": 0.6},
        "death": {"Intercept": -2, COUNT: 0.8},
        "ranef": {"sd(y:Intercept)": 0.7},
    }
    visits = pd.DataFrame({"id": range(5), "t": 0.0, "y": np.sin(np.arange(5))})
    b, deaths, expected = np.linspace(-3.5, 3.5, 29), np.exp(-2) * (LEVELS + 1) ** 0.8, []
    for person, y in zip(SUBJECTS.itertuples(), visits["y"], strict=True):
        rows, births = ROWS[ROWS["id"] == person.id], np.exp(0.6 * b[:, None] - 0.5) * (LEVELS + 1) ** 0.3
        given = [chain(rows, person.years, own, deaths) @ deaths**person.dead for own in births]
        expected.append(np.log(stats.norm.pdf(b, 0, 0.7) * stats.norm.pdf(y, b, 0.8) @ given / 4))
    model = jm.JointModel({"y": jm.Marker("y ~ 1 + (1 | id)")}, events, time="t")
    np.testing.assert_allclose(log_likelihoods(model, truth, visits), expected, atol=0.002)


def renewals(rows, law, cells=400):
    """The chance of the counts, with the last event by then at each midpoint of a lattice, or at 0."""
    at, chances = np.zeros(1), np.ones(1)
    for row in rows.itertuples():
        edges = np.linspace(row.start, row.stop, cells + 1)
        for _ in range(row.n):
            chances, at = chances @ np.diff(law.cdf(edges - at[:, None])), (edges[1:] + edges[:-1]) / 2
    return at, chances


@pytest.mark.parametrize(("scale", "shape"), [("hazard", 0.8), ("aft", 1.6)])
def test_gap_times_between_checks_have_the_likelihood_of_a_renewal_process(scale, shape):
    model = jm.JointModel(events={"flare": flares("1", "weibull", clock="reset", scale=scale)})
    law, expected = stats.weibull_min(shape, scale=np.exp(0.3 if scale == "aft" else -0.3 / shape)), []
    for who in SUBJECTS["id"]:
        at, chances = renewals(rows := ROWS[ROWS["id"] == who], law)
        expected.append(np.log(chances @ law.sf(max([0, *rows["stop"]]) - at)))
    found = log_likelihoods(model, {"flare": {"Intercept": 0.3, "shape": shape}})
    np.testing.assert_allclose(found, expected, atol=0.002)


def test_gap_times_in_periods_are_summed_over():
    event, logits = flares("1", "discrete", clock="reset", knots=np.arange(1, 6) / 2), np.sin(range(6))
    truth = {"flare": {f"period[{k + 1}]": logit for k, logit in enumerate(logits)}}
    chance, expected = np.insert(special.expit(logits), [5, 5], 0), []
    for who in SUBJECTS["id"]:
        rows, total = ROWS[ROWS["id"] == who], 0
        for path in itertools.product([0, 1], repeat=2 * max([0, *rows["stop"]])):
            weight, age = all(sum(path[2 * r.start : 2 * r.stop]) == r.n for r in rows.itertuples()), 1
            for happens in path:
                weight *= chance[age - 1] if happens else 1 - chance[age - 1]
                age = 1 if happens else age + 1
            total += weight
        expected.append(np.log(total))
    np.testing.assert_allclose(
        log_likelihoods(jm.JointModel(events={"flare": event}), truth), expected, atol=0.002
    )


def test_flares_before_death_are_simulated_fitted_saved_and_predicted(tmp_path):
    events = {
        "flare": flares("1", "exponential"),
        "death": jm.Event(f"Surv(years, dead) ~ {COUNT}", "exponential"),
    }
    model = jm.JointModel(events=events, time="t")
    truth = {"flare": {"Intercept": -0.5}, "death": {"Intercept": -2, COUNT: 1.0}}
    _, subjects, tables = model.simulate(truth, 64, visit_times=range(3), follow_up=2.5, seed=0)
    model.fit(subjects=subjects, tables=tables).save(tmp_path / "fit.jmjax")
    fit, rows = jm.load(tmp_path / "fit.jmjax"), tables["rows"]
    (birth,), (death, power) = (fit.parameters[name].values() for name in events)
    rates = np.exp(birth) + 0 * LEVELS, np.exp(death) * (LEVELS + 1) ** power
    expected = sum(
        np.log(chain(rows[rows["id"] == p.id], p.years, *rates) @ rates[1] ** p.dead)
        for p in subjects.itertuples()
    )
    assert fit.log_likelihood == pytest.approx(expected, abs=0.02)

    own = ROWS[ROWS["id"] == 0]
    risk = fit.predict_risk(None, SUBJECTS[:1][["id"]], tables={"rows": own}, landmark=3, times=4, level=None)
    now, later = (chain(own, until, *rates).sum() for until in (3, 4))
    assert risk.query("event == 'death'")["risk"].item() == pytest.approx(1 - later / now, abs=0.002)


@pytest.mark.parametrize(("baseline", "knots"), [("discrete", range(1, 12)), ("piecewise", [0.3])])
def test_gaps_may_be_as_short_as_the_baseline_allows(baseline, knots):
    rows = pd.DataFrame({"id": [0, 1], "start": 0, "stop": 12, "n": [12, 0]})
    model = jm.JointModel(events={"flare": flares("1", baseline, clock="reset", knots=knots)})
    with jax.enable_x64(True):
        bound = model.bind(tables={"rows": rows})
        found = bound.subject_log_likelihood({"flare": dict.fromkeys(bound.initial["flare"], 0.0)})
    expected = np.log([0.5**12] * 2) if baseline == "discrete" else stats.poisson.logpmf([12, 0], 12)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_too_many_unseen_times_are_refused():
    model = jm.JointModel(events={"flare": flares("1", "weibull", clock="reset")})
    with pytest.raises(jm.DataError, match="over 200 times of 'flare'"):
        model.fit(tables={"rows": ROWS.assign(n=ROWS["n"] * 10**12)})
