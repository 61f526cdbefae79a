"""The simulator against an independent one, brute force and closed forms; and the tables that it writes."""

import copy
import json
import pickle

import cohorts
import forecasts
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from cases import case_named
from fixed import Fixed
from scipy import stats

import jmjax as jm

pytestmark = pytest.mark.optimised

MODEL = jm.JointModel.from_dict(cohorts.straight_line_model())
# What `cohorts.straight_lines` draws from.
TRUTH = {
    "y": {"Intercept": 1.0, "t": 0.2, "sigma": 0.4},
    "death": {"Intercept": -2.2 - np.log(1.2), "shape": 1.2, "x": 0.4, "value(y)": 0.6},
    "ranef": {"sd(y:Intercept)": 0.8, "sd(y:t)": 0.3, "cor(y:Intercept,y:t)": 0.3},
}
PEOPLE = pd.DataFrame({"x": np.linspace(-1, 1, 50)})
PLAN = {"visit_times": range(5), "follow_up": 5}


def features(visits, subjects):
    by_subject = visits.groupby("id")["y"]
    first, last, stop = by_subject.first(), by_subject.last(), subjects.set_index("id")["stop"]
    dead = subjects.set_index("id")["dead"] == 1
    return {
        "time": stop,
        "time of death": stop[dead],
        "first value": first,
        "last value of the dead": last[dead],
        "change among the censored": (last - first)[~dead],
        "spread": by_subject.std().dropna(),
        "level with time": first * stop,
        "covariate with time": subjects["x"] * subjects["stop"],
    }


@pytest.mark.quick
def test_it_agrees_in_distribution_with_an_independent_simulator():
    count, rng = 20_000, np.random.default_rng(1)
    people = pd.DataFrame(
        {"id": range(count), "x": rng.normal(size=count), "end": rng.uniform(3, 7, count).clip(max=5)}
    )
    schedule = pd.DataFrame(
        {"id": people["id"].repeat(6), "t": cohorts.draw_schedule(rng, count, 6, 5).ravel()}
    )
    visits, subjects, tables = MODEL.simulate(TRUTH, people, visit_times=schedule, follow_up="end", seed=0)
    assert tables == {}
    theirs = features(*cohorts.straight_lines(count, 2))
    for name, ours in features(visits, subjects).items():
        assert stats.ks_2samp(ours, theirs[name]).pvalue > 0.003, name


def check_distribution(name):
    """One subject many times over. With delayed entry, they are conditioned on living to it."""
    case, count = case_named(name), 10_000
    with jax.enable_x64(True):
        parameters = case.parameters()
    person, schedule = case.subjects.query("id == 5"), case.visits.query("id == 5")
    result = Fixed.at(case.model, parameters, case.visits, case.subjects)
    visits, subjects, _ = result.simulate(person, visit_times=schedule, follow_up=3.5, n=count, seed=0)
    late = any(event.start for event in case.truth.events.values())
    (own,), entry = person.assign(cause=0, diagnosed=0).to_dict("records"), person["entry"].item() * late
    unmeasured = schedule.assign(**{marker.column: np.nan for marker in case.truth.markers.values()})
    truth = forecasts.Forecast(case.truth, parameters, own, unmeasured, entry)
    truth.subject.visits = {column: values.to_numpy() for column, values in unmeasured.items()}
    for time in (2.5, 3.5):
        for label, risks in truth.risks(time).items():
            event, expected = case.truth.events[label], truth.weights @ risks
            found = (event.happened(subjects).astype(bool) & (subjects[event.stop] <= time)).mean()
            assert found == pytest.approx(expected, abs=4 * (expected * (1 - expected) / count) ** 0.5)
    for label, marker in case.truth.markers.items():
        first = visits.loc[visits["t"] == 0, marker.column]
        assert len(first) == count
        assert first.mean() == pytest.approx(truth.weights @ truth.marker(label, 0), abs=4 * first.sem())


def test_events_and_markers_have_their_brute_force_distribution():
    check_distribution("families")


@pytest.mark.parametrize("shape", [0.3, 3.0])
def test_weibull_times_with_dropout_in_closed_form(shape):
    model = jm.JointModel(events={"death": jm.Event("Surv(days / 365, dead) ~ 1", "weibull")})
    parameters = {"death": {"Intercept": -1.0, "shape": shape}}
    visits, subjects, _ = model.simulate(parameters, 20_000, follow_up=1e3, dropout=0.2, seed=0)
    assert visits is None
    assert (
        stats.kstest(subjects["days"] / 365, lambda t: -np.expm1(-np.exp(-1) * t**shape - 0.2 * t)).pvalue
        > 0.003
    )


def test_a_hazard_can_read_the_last_measurement():
    death = jm.Event("Surv(stop, dead) ~ last(y)", "exponential")
    model = jm.JointModel({"y": jm.Marker("y ~ 1")}, {"death": death}, time="t")
    truth = {"y": {"Intercept": 0, "sigma": 1}, "death": {"Intercept": -2, "last(y)": 1}}
    visits, subjects, _ = model.simulate(truth, 3000, **PLAN, missed=0.3, seed=0)
    row = model.fit(visits, subjects).summary().set_index("term").loc["last(y)"]
    assert row["estimate"] == pytest.approx(1, abs=3 * row["std_error"])


def test_schedules_are_jittered_missed_and_cut_at_the_end_of_follow_up():
    calm = TRUTH | {"death": TRUTH["death"] | {"Intercept": -30.0}}
    visits, subjects, _ = MODEL.simulate(calm, PEOPLE, **PLAN, n=4000, jitter=0.25, missed=0.3, seed=0)
    assert (subjects["stop"] == 5).all() and not subjects["dead"].any()
    later = visits.loc[visits["t"] > 0, "t"]
    assert len(visits) - len(later) == 4000 and len(later) / 16_000 == pytest.approx(0.7, abs=0.015)
    assert stats.kstest(later - later.round(), stats.uniform(-0.25, 0.5).cdf).pvalue > 0.003
    visits, subjects, _ = MODEL.simulate(TRUTH, PEOPLE, **PLAN, dropout=0.3, seed=0)
    assert visits.groupby("id").size().tolist() == (subjects["stop"].clip(upper=4) // 1 + 1).tolist()


@pytest.fixture(scope="module")
def splined():
    """The knots of both the marker and the baseline are learnt."""
    markers = {"bili": jm.Marker("log(bili) ~ ns(year, 2) + (1 | id)")}
    model = jm.JointModel(
        markers, {"death": jm.Event("Surv(years, status == 'dead') ~ value(bili)")}, time="year"
    )
    return model, model.fit(*jm.datasets.pbc()), {"visit_times": [0, 1, 2, 3], "follow_up": 3}


def assert_same_cohort(ours, theirs):
    for one, other in zip(ours[:2], theirs[:2], strict=True):
        pd.testing.assert_frame_equal(one, other)


def test_a_fits_parameters_bring_its_knots_however_they_are_copied(splined):
    model, fit, plan = splined
    own, expected = fit.parameters, fit.simulate(300, **plan, seed=0)
    rebuilt = {part: dict(terms) for part, terms in own.items()}
    for given in (fit, own, rebuilt, copy.deepcopy(own), pickle.loads(pickle.dumps(own))):
        assert_same_cohort(model.simulate(given, 300, **plan, seed=0), expected)
    plain = json.loads(json.dumps(own))
    assert plain == own and jax.tree.structure(plain) == jax.tree.structure(own)
    assert jax.grad(lambda p: 2 * p["death"]["log_hazard[1]"])(own)["death"]["log_hazard[1]"] == 2

    death = jm.Event(model.spec.events["death"].formula + " + x")
    wider = jm.JointModel(model.spec.markers, {"death": death}, time="year")
    added, people = own | {"death": own["death"] | {"x": 0}}, pd.DataFrame({"x": np.arange(300)})
    visits, subjects, _ = wider.simulate(added, people, **plan, seed=0)
    assert_same_cohort((visits, subjects.drop(columns="x")), expected)
    with pytest.raises(jm.ModelError, match="of another model"):
        wider.simulate(fit, people, **plan)


def test_plain_numbers_get_knots_from_the_plan_only_if_asked_or_if_any_would_do(splined):
    model, fit, plan = splined
    own, plain = fit.parameters, json.loads(json.dumps(fit.parameters))
    only = jm.JointModel(model.spec.markers, model.spec.events, time="year", covariance="diagonal")
    for part, what in (("bili", r"ns\(year, 2\)"), ("death", "the baseline of 'death'")):
        with pytest.raises(jm.ModelError, match=f"coefficients of {what} mean nothing"):
            only.simulate(own | {part: plain[part]}, 50, **plan)
    with pytest.raises(jm.ModelError, match="mean nothing"):
        jm.power(model, plain, test=("death", "value(bili)"), **plan)
    assert len(model.simulate(plain, 50, **plan, knots="planned")[1]) == 50
    flat = plain | {
        "bili": plain["bili"] | {term: 0 for term in plain["bili"] if "ns" in term},
        "death": dict.fromkeys(plain["death"], -1) | {"value(bili)": 0},
    }
    dead = model.simulate(flat, 4000, **plan, seed=0)[1]["status"] == "dead"
    assert dead.mean() == pytest.approx(-np.expm1(-3 / np.e), abs=0.025)


def test_a_study_has_the_fits_knots_and_a_scenario_drops_the_terms_that_its_model_lacks(splined):
    model, fit, plan = splined
    alone = jm.JointModel(model.spec.markers, time="year")
    methods = {"alone": {"model": alone}}
    scenarios = {"joint": {}, "no event": {"model": alone}}
    study = jm.run_study(
        model, fit.parameters, 50, **plan, replicates=2, scenarios=scenarios, methods=methods
    )
    found = study.estimates().query("replicate == 0").groupby("scenario")["estimate"]
    for name, tables in (
        ("joint", fit.simulate(50, **plan, seed=(0, 0))),
        (
            "no event",
            alone.simulate({p: fit.parameters[p] for p in ("bili", "ranef")}, 50, **plan, seed=(0, 0)),
        ),
    ):
        np.testing.assert_allclose(found.get_group(name), alone.fit(*tables[:2]).summary()["estimate"])
    assert set(study.summary().dropna(subset="truth")["term"]) == {"sigma", "sd(bili:Intercept)"}
    scenarios["no event"]["parameters"] = {"death": {"value(bili)": 0}}
    with pytest.raises(jm.ModelError, match=r"scenario 'no event'.*'death'"):
        jm.run_study(model, fit, 50, **plan, replicates=2, scenarios=scenarios)


def test_times_are_written_and_read_through_surv():
    def simulate(time, people, follow_up, **options):
        model = jm.JointModel(events={"e": jm.Event(f"Surv({time}, dead) ~ x", "exponential")}, **options)
        return model.simulate({"e": {"Intercept": 0, "x": 0}}, people, follow_up=follow_up, seed=0)[1]

    people = PEOPLE.assign(entry=np.arange(50.0), exit=np.arange(50.0) + 2, days=730)
    expected = simulate("t", people, 2)["t"].to_numpy()
    assert 0 < (expected == 2).sum() < 50
    for follow_up in (2, "exit"):
        assert simulate("exit - entry", people, follow_up).eval("exit - entry").to_numpy() == pytest.approx(
            expected
        )
    assert simulate("days / 365", people, "days")["days"].to_numpy() == pytest.approx(365 * expected)
    people.loc[3, "x"] = np.nan
    with pytest.raises(jm.DataError, match='missing="drop"'):
        simulate("t", people, 2)
    assert simulate("t", people, 2, missing="drop")["entry"].tolist() == [k for k in range(50) if k != 3]


def test_draws_that_no_measurement_gives_are_refused():
    model = jm.JointModel({"y": jm.Marker("sqrt(y) ~ 1")}, time="t")
    assert model.simulate({"y": {"Intercept": 6, "sigma": 1}}, 500, visit_times=0, seed=0)[0]["y"].min() > 0
    with pytest.raises(jm.ModelError, match="no measurement gives"):
        model.simulate({"y": {"Intercept": 1, "sigma": 1}}, 500, visit_times=0, seed=0)


@pytest.mark.parametrize(
    ("flag", "given", "expected"),
    [
        ("status == 2", [1, 2], {1, 2}),
        ("status == 'transplant'", ["dead", "dead", "alive", "transplant"], {"alive", "transplant"}),
        ("status == 'transplant'", ["dead", "transplant"], {"none", "transplant"}),
    ],
)
def test_the_censored_get_a_label_that_names_no_event(flag, given, expected):
    model = jm.JointModel(events={"e": jm.Event(f"Surv(stop, {flag}) ~ 1", "exponential")})
    people = pd.DataFrame({"status": given * 30})
    assert set(model.simulate({"e": {"Intercept": 0}}, people, follow_up=1, seed=0)[1]["status"]) == expected


def test_a_schedule_may_not_contradict_the_subjects():
    schedule = pd.DataFrame({"id": 1, "t": [0, 1], "x": [-1, 5]})
    with pytest.raises(jm.DataError, match="'x' differs from subjects"):
        MODEL.simulate(TRUTH, PEOPLE, visit_times=schedule, follow_up=2)


def test_a_seed_repeats_a_cohort_and_ids_are_kept():
    people = PEOPLE.assign(id=[f"{k:03}" for k in range(50)])
    first, same, other = (
        MODEL.simulate(TRUTH, table, **PLAN, seed=seed)
        for table, seed in ((people, (1, 2)), (pl.from_pandas(people), [1, 2]), (people, (1, 3)))
    )
    for ours, theirs in zip(first[:2], same[:2], strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_dtype=False)
    assert first[1]["id"].tolist() == people["id"].tolist() and list(people) == ["x", "id"]
    assert not first[1]["stop"].equals(other[1]["stop"])


def test_a_posterior_draws_its_parameters_too():
    model = jm.JointModel(events={"death": jm.Event("Surv(stop, dead) ~ 1", "exponential")})
    few = pd.DataFrame({"id": range(25), "stop": 1.0, "dead": 1})
    spreads = []
    for result in (model.fit(few), model.sample(few, method="laplace", seed=0)):
        drawn = (result.simulate(2000, follow_up=15, seed=seed)[1]["stop"].mean() for seed in range(40))
        spreads.append(np.log(list(drawn)).std())
    np.testing.assert_allclose(spreads, [2000**-0.5, 25**-0.5], rtol=0.35)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"y": {"Intercept": 1}}, {}, "lack 't' of 'y'. The terms are y: Intercept, t, sigma"),
        ({"y": TRUTH["y"] | {"sigam": 1}}, {}, "Did you mean 'sigma'"),
        ({"y": TRUTH["y"] | {"sigma": 0}}, {}, "sigma of 'y' cannot be 0"),
        ({"ranef": TRUTH["ranef"] | {"cor(y:Intercept,y:t)": 2}}, {}, "any covariance"),
        ({}, {"follow_up": None}, "follow_up= must"),
        ({}, {"follow_up": -1}, "does not end after it starts"),
        ({}, {"visit_times": None}, "visit_times= must"),
        ({}, {"visit_times": [365, 730]}, "No visit falls within follow-up"),
        ({}, {"visit_times": pd.DataFrame({"id": [99], "t": [0]})}, "not in subjects"),
        ({}, {"n": 10**9}, "n must be"),
        ({}, {"missed": 30}, "missed must be a share"),
        ({}, {"seed": 0.5}, "seed must be"),
        ({}, {"drop_out": 0.1}, "Did you mean 'dropout'"),
    ],
)
def test_a_wrong_request_is_refused(changes, options, message):
    with pytest.raises((jm.ModelError, jm.DataError), match=message):
        MODEL.simulate(TRUTH | changes, PEOPLE, **PLAN | options)


def test_entry_that_nobody_lives_to_is_refused():
    death = jm.Event("Surv(entry, stop, dead) ~ value(y)", "exponential")
    model = jm.JointModel({"y": jm.Marker("y ~ 1 + (1 | id)")}, {"death": death}, time="t", origin=0)
    truth = {
        "y": {"Intercept": 0, "sigma": 1},
        "death": {"Intercept": 2, "value(y)": 0.1},
        "ranef": {"sd(y:Intercept)": 1},
    }
    with pytest.raises(jm.ModelError, match="almost nobody"):
        model.simulate(truth, pd.DataFrame({"entry": [70]}), visit_times=70, follow_up=80)
