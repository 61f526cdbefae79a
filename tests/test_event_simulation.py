"""Simulated event processes against closed forms and a simulator that steps through time."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special, stats

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.data.planned import plan
from jmjax.results.parameters import design_for, with_design
from jmjax.results.replicating import like_dataset

COUNT = 6000
LEVEL = {"y": jm.Marker("y ~ t + (1 | id)")}
LEVEL_TRUTH = {"y": {"Intercept": 0.0, "t": 0.3, "sigma": 0.2}}


def near(found, expected, count=COUNT):
    """Of shares, within four standard errors."""
    assert abs(found - expected) < 4 * np.sqrt(expected * (1 - expected) / count)


def step_through_flares(count, rng):
    """Gap time, a gamma frailty that death shares, a marker, and the count so far."""
    level, log_frailty = rng.normal(0, 0.5, count), np.log(rng.gamma(1 / 0.49, 0.49, count))
    flares, since, stop, dt = np.zeros(count), np.zeros(count), np.full(count, 3.0), 0.002
    first = np.full(count, np.inf)
    for t in np.arange(dt / 2, 3, dt):
        alive, value = stop == 3, level + 0.3 * t
        flare = 1.5 * (t - since) ** 0.5 * np.exp(-0.7 + 0.4 * value + log_frailty)
        death = np.exp(-2.5 + 0.3 * flares + 0.5 * log_frailty)
        flared, died = alive & (rng.uniform(size=(2, count)) < np.stack([flare, death]) * dt)
        first[flared & (flares == 0)], since[flared], stop[died] = t, t, t
        flares += flared
    return flares, first, stop


def test_recurrent_events_agree_with_stepping_through_time():
    flare = jm.Event(
        "Surv(start, stop, flare) ~ value(y) + (1 | id)",
        "weibull",
        table="rows",
        recurrent=True,
        clock="reset",
        frailty="gamma",
    )
    death = jm.Event("Surv(years, dead) ~ count(flare) + ranef(flare)", "exponential")
    model = jm.JointModel(LEVEL, {"flare": flare, "death": death}, time="t", covariance="blocks")
    truth = LEVEL_TRUTH | {
        "flare": {"Intercept": -0.7, "shape": 1.5, "value(y)": 0.4},
        "death": {"Intercept": -2.5, "count(flare)": 0.3, "ranef(flare)[Intercept]": 0.5},
        "ranef": {"sd(y:Intercept)": 0.5, "sd(flare:Intercept)": 0.7},
    }
    visits, subjects, tables = model.simulate(truth, COUNT, visit_times="flare", follow_up=3, seed=0)
    rows, (flares, first, stop) = tables["rows"], step_through_flares(COUNT, np.random.default_rng(1))
    counts, events = rows.groupby("id")["flare"].sum(), rows[rows["flare"] == 1]
    assert stats.ttest_ind(counts, flares).pvalue > 0.003
    assert stats.ks_2samp(events.groupby("id")["stop"].min(), first[np.isfinite(first)]).pvalue > 0.003
    assert stats.ks_2samp(subjects["years"] * counts.to_numpy(), stop * flares).pvalue > 0.003
    # The marker is measured at entry and at each flare, and the model reads its own tables.
    np.testing.assert_array_equal(visits["t"][visits["t"] > 0], events["stop"])
    assert freeze(model.spec, visits, subjects, tables).events[0].count == len(events)


@pytest.mark.parametrize("flag", ["to == {!r}", "status"])
def test_a_reversible_markov_model_occupies_its_states_as_the_matrix_exponential_says(flag):
    states, rates = ["well", "ill", "dead"], {(0, 1): 0.6, (1, 0): 0.9, (0, 2): 0.1, (1, 2): 0.4}
    generator, events, truth = np.zeros((3, 3)), {}, {}
    for (a, b), rate in rates.items():
        formula, generator[a, b] = f"Surv(start, stop, {flag.format(states[b])}) ~ 1", rate
        events[f"{a}{b}"] = jm.Event(formula, "exponential", table="stays", transition=(states[a], states[b]))
        truth[f"{a}{b}"] = {"Intercept": np.log(rate)}
    model, people = jm.JointModel(events=events), pd.DataFrame({"from": ["ill"] * COUNT})
    _, subjects, tables = model.simulate(truth, people, follow_up=2, seed=0)
    last = tables["stays"].groupby("id").tail(1)
    final = last["to"].where(last["to"].isin(states), last["from"])
    for state, share in zip(states, linalg.expm(2 * (generator - np.diag(generator.sum(1))))[1], strict=True):
        near((final == state).mean(), share)
    outcomes = freeze(model.spec, None, subjects, tables).follow_up.outcomes
    for name, own in truth.items():
        rows = outcomes[name].spells
        rate = rows.status.sum() / (rows.stop - rows.start).sum()
        assert abs(np.log(rate) - own["Intercept"]) < 4 / np.sqrt(rows.status.sum())


def test_an_illness_between_visits_is_seen_only_by_those_who_live_to_one():
    death = "Surv(years, dead) ~ 1"
    events = {
        "illness": jm.Event("Interval(lower, upper) ~ 1", "exponential", transition=("well", "ill")),
        "early": jm.Event(death, "exponential", transition=("well", "dead")),
        "late": jm.Event(death, "exponential", transition=("ill", "dead")),
    }
    truth = {name: {"Intercept": np.log(rate)} for name, rate in zip(events, (0.5, 0.1, 0.9), strict=True)}
    model = jm.JointModel(events=events, time="t")
    _, subjects, _ = model.simulate(truth, COUNT, visit_times=[0, 1, 2], follow_up=2.5, seed=0)
    step = linalg.expm(np.array([[-0.6, 0.5], [0, -0.9]]))
    near((subjects["upper"] == 1).mean(), step[0, 1])
    near(((subjects["lower"] == 1) & (subjects["upper"] == 2)).mean(), step[0, 0] * step[0, 1])
    near((subjects["years"] > 2).mean(), (step @ step)[0].sum())
    assert subjects["upper"].max() == 2
    assert (subjects["lower"] <= subjects["years"]).all()


@pytest.mark.quick
def test_accelerated_time_with_cure_strata_and_late_entry_has_its_closed_form():
    event = jm.Event("Surv(entry, stop, hit) ~ t + strata(g)", "loglogistic", scale="aft", cure="~ x")
    model = jm.JointModel(events={"e": event}, time="t", origin=0)
    own = {"Intercept[a]": 0.5, "shape[a]": 2.0, "Intercept[b]": 0.0, "shape[b]": 0.7, "t": -0.4}
    people = pd.DataFrame({"g": ["a", "b"] * COUNT, "x": [0, 1] * COUNT, "entry": [0, 0.5] * COUNT})
    truth = {"e": own, "e.cure": {"Intercept": -1.0, "x": 0.8}}
    _, subjects, _ = model.simulate(truth, people, follow_up=3, seed=0)
    for (stratum, x, entry), group in subjects.groupby(["g", "x", "entry"]):
        cured, times = special.expit(-1 + 0.8 * x), np.array([entry, 1, 2.5])
        clock = np.exp(-own[f"Intercept[{stratum}]"]) * np.expm1(0.4 * times) / 0.4
        survival = cured + (1 - cured) / (1 + clock ** own[f"shape[{stratum}]"])
        for time, share in zip(times[1:], survival[1:] / survival[0], strict=True):
            near((group["stop"] > time).mean(), share)


def test_those_nearly_cured_have_their_event_late():
    model = jm.JointModel(events={"e": jm.Event("Surv(stop, hit) ~ 1", "exponential", cure="~ x")})
    truth = {"e": {"Intercept": 0.0}, "e.cure": {"Intercept": 0.0, "x": 0.5}}
    _, subjects, _ = model.simulate(
        truth, pd.DataFrame({"x": np.linspace(-2, 2, 20_000)}), follow_up=9, seed=0
    )
    assert subjects["stop"].min() > 1e-9
    near(subjects["stop"].between(5, 8).mean(), (np.exp(-5) - np.exp(-8)) / 2, len(subjects))


def test_a_fit_lends_its_centres_periods_and_strata_to_another_model(pbc):
    def model(right, baseline, **options):
        event = jm.Event(f"Surv(years, status == 'dead') ~ {right}", baseline, **options)
        return jm.JointModel({"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, {"e": event}, time="year")

    def lend(right, baseline, subjects, change=lambda design: design, plain=False, **options):
        design = change(freeze(model(right, baseline, **options).spec, *pbc).design)
        values = with_design(design, design.layout.nest([0.5] * len(design.layout.names)))
        values = json.loads(json.dumps(values)) if plain else values
        other = model(f"{right} + drug", baseline, **options).spec
        return design, design_for(other, values, plan(other, subjects, [0, 1], 8), False)

    fitted, lent = lend("center(value(bili))", "discrete", pbc[1], knots=[3, 6])
    assert lent.evaluator.bases == fitted.evaluator.bases
    np.testing.assert_array_equal(lent.layout.events[0].baseline.ends, [3, 6, pbc[1]["years"].max()])
    with pytest.raises(jm.ModelError, match="baseline of 'e' mean nothing"):
        lend("age", "discrete", pbc[1], plain=True, knots=[3, 6])

    def with_jumps(design):
        baseline = design.layout.events[0].baseline
        jumps = np.outer([1.0, 2.0], np.ones_like(baseline.each.times))
        each = replace(baseline.each, jumps=jumps, errors=np.zeros((2, 1, 1)))
        return design.with_baselines({"e": replace(baseline, each=each)})

    turned = pbc[1].assign(sex=pd.Categorical(pbc[1]["sex"], ["m", "f"]))
    fitted, lent = (d.layout.events[0].baseline for d in lend("age + strata(sex)", "cox", turned, with_jumps))
    assert (fitted.levels, lent.levels) == (("f", "m"), ("m", "f"))
    np.testing.assert_array_equal(lent.each.jumps[:, 0], [2, 1])


@pytest.mark.parametrize("deadly", [False, True])
def test_visits_go_on_in_a_last_state_that_is_not_terminal(deadly):
    events = {
        state: jm.Event(
            f"Surv(start, stop, to == {state!r}) ~ 1",
            "exponential",
            table="stays",
            transition=("ill", state),
            terminal=deadly and state == "gone",
        )
        for state in ("cured", "gone")
    }
    model = jm.JointModel(LEVEL, events, time="t")
    truth = LEVEL_TRUTH | {"ranef": {"sd(y:Intercept)": 1.0}} | {name: {"Intercept": -1.0} for name in events}
    visits, subjects, tables = model.simulate(truth, 200, visit_times=range(4), follow_up=3.5, seed=0)
    like, options = like_dataset(freeze(model.spec, visits, subjects, tables), 0)
    # A transition hid when follow-up would have ended, and a terminal one the visits to come.
    assert (like[options["follow_up"]] == 3.5).all()
    np.testing.assert_array_equal(options["visit_times"]["t"], np.tile(range(4), 200))


def test_an_event_that_can_repeat_needs_a_table_to_be_written_in():
    events = {
        "fall": jm.Event("Surv(t1, ill) ~ 1", "exponential", transition=("well", "ill")),
        "rise": jm.Event("Surv(t2, well) ~ 1", "exponential", transition=("ill", "well")),
    }
    with pytest.raises(jm.ModelError, match="give it a table="):
        jm.JointModel(events=events).simulate(
            {n: {"Intercept": 1.0} for n in events}, 50, follow_up=3, seed=0
        )


def test_a_total_effect_that_would_leave_out_cure_is_refused():
    model = jm.JointModel(events={"e": jm.Event("Surv(stop, hit) ~ arm", "exponential", cure="~ arm")})
    truth = {part: {"Intercept": 0.0, "arm": 0.5} for part in ("e", "e.cure")}
    with pytest.raises(jm.ModelError, match="through cure="):
        jm.power(model, truth, pd.DataFrame({"arm": [0, 1]}), test=("e", "total(arm)"), follow_up=4)
