"""States found at checks, late entry in any state, and checks that say only whether there was any."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, special, stats

import jmjax as jm
from tests.hidden_paths import Stays, chain

# The third enters late and ill. The last has a row that ends with no check.
CHECKS = pd.DataFrame(
    [
        *[(0, 0, 1, "well", "ill"), (0, 1, 2.5, "ill", "well"), (0, 2.5, 3, "well", "dead")],
        *[(1, 0, 2, "ill", "ill"), (1, 2, 4, "ill", "dead")],
        *[(2, 1.5, 2, "ill", "well"), (2, 2, 3.5, "well", "ill")],
        *[(3, 0, 1, "well", None), (3, 1, 2, "well", "well"), (3, 2, 2.25, "well", "censored")],
    ],
    columns=["id", "start", "stop", "from", "to"],
)
MOVES = {
    "relapse": ("well", "ill"),
    "remission": ("ill", "well"),
    "death": ("well", "dead"),
    "death_ill": ("ill", "dead"),
}
# Intercept, shape and association.
HAZARDS = {
    "relapse": (-1, 1.3, 0.6),
    "remission": (-0.4, 0.8, -0.5),
    "death": (-3, 1, 0.3),
    "death_ill": (-1.5, 0.9, 0.5),
}
VISITS = pd.DataFrame({"id": range(4), "t": [0, 0, 1.5, 0], "y": [0.5, 1.2, -0.3, -1.0]})
MARKER = {"y": jm.Marker("y ~ t + (1 | id)")}
MARKER_TRUTH = {"y": {"Intercept": 0, "t": 0.2, "sigma": 0.8}, "ranef": {"sd(y:Intercept)": 0.7}}
B = np.linspace(-4.2, 4.2, 29)


def relapsing(terms="1", baseline="weibull", left="Interval", **options):
    return {
        name: jm.Event(
            f"{'Surv' if b == 'dead' else left}(start, stop, to == '{b}') ~ {terms}",
            baseline,
            table="rows",
            transition=(a, b),
            **options,
        )
        for name, (a, b) in MOVES.items()
    }


def weibulls(terms=("Intercept", "shape")):
    return {name: dict(zip(terms, own, strict=False)) for name, own in HAZARDS.items()}


def log_likelihoods(model, truth, rows, visits=None, subjects=None):
    with jax.enable_x64(True):
        return model.bind(visits, subjects, tables={"rows": rows}).subject_log_likelihood(truth)


def over_effects(who, given, entering=1.0):
    visit, prior = VISITS.iloc[who], stats.norm.pdf(B, 0, 0.7) * (B[1] - B[0])
    marker = stats.norm.pdf(visit["y"], B + 0.2 * visit["t"], 0.8)
    return np.log(prior @ (marker * given) / (prior @ (entering + 0 * B)))


def test_states_at_checks_have_the_likelihood_of_a_markov_chain():
    def rates(t):
        return [np.exp(a + c * (B + 0.2 * t)) * k * t ** (k - 1) for a, k, c in HAZARDS.values()]

    def generator(t):
        up, down, death, death_ill = rates(t)
        return np.moveaxis([[-up - death, up], [down, -down - death_ill]], -1, 0)

    expected, named = [], np.array(["well", "ill"])
    for who, rows in CHECKS.groupby("id"):
        entry, first = rows["start"].iloc[0], named == rows["from"].iloc[0]
        held = (
            chain(
                np.tile(1.0 * (named == "well") if entry else 1.0 * first, (len(B), 1)), generator, 0, entry
            )
            * first
        )
        entering = held.sum(1)
        for row in rows.itertuples():
            held = chain(held, generator, row.start, row.stop)
            held *= (
                named == row.to
                if row.to in named
                else np.transpose(rates(row.stop)[2:])
                if row.to == "dead"
                else 1
            )
        expected.append(over_effects(who, held.sum(1), entering))
    model = jm.JointModel(MARKER, relapsing("value(y)"), time="t")
    truth = weibulls(["Intercept", "shape", "value(y)"]) | MARKER_TRUTH
    np.testing.assert_allclose(log_likelihoods(model, truth, CHECKS, VISITS), expected, atol=1e-4)


def stays(first):
    def cumulative(a, k, _):
        return lambda age: np.exp(a) * age**k

    moves = {(a, None if b == "dead" else b): cumulative(*HAZARDS[name]) for name, (a, b) in MOVES.items()}
    return Stays(moves, ["well", "ill"], first, 1 / 400)


@pytest.mark.parametrize("scale", ["hazard", "aft"])
def test_states_at_checks_have_the_likelihood_of_a_semi_markov_process(scale):
    expected = []
    for _, rows in CHECKS.groupby("id"):
        entry, first = rows["start"].iloc[0], rows["from"].iloc[0]
        path = stays("well" if entry else first).run(entry).only(first)
        entering = path.total()
        for row in rows.itertuples():
            path.run(row.stop).only(*([row.to] if row.to in ("well", "ill") else ["well", "ill"]))
        dead = path.density("well", None) + path.density("ill", None)
        expected.append(np.log((dead if row.to == "dead" else path.total()) / entering))
    model = jm.JointModel(events=relapsing(clock="reset", scale=scale))
    truth = {
        n: {"Intercept": a if scale == "hazard" else -a / k, "shape": k} for n, (a, k, _) in HAZARDS.items()
    }
    np.testing.assert_allclose(log_likelihoods(model, truth, CHECKS), expected, atol=1e-3)


def test_a_late_entrant_came_to_their_state_by_any_way_at_any_time():
    rows = CHECKS.query("id < 3 and to != `from`").assign(
        start=lambda t: t["start"] + 0.5, stop=lambda t: t["stop"] + 0.5
    )
    expected = []
    for _, own in rows.groupby("id"):
        first = own["from"].iloc[0]
        path = stays("well").run(own["start"].iloc[0], free=first != "well").only(first)
        entering = path.total()
        for state, row in zip(own["from"], own.itertuples(), strict=True):
            target = None if row.to == "dead" else row.to
            path.enter(target, chance := path.run(row.stop, free=False).density(state, target))
        expected.append(np.log(chance / entering))
    model = jm.JointModel(events=relapsing(left="Surv", clock="reset"), origin=0)
    np.testing.assert_allclose(log_likelihoods(model, weibulls(), rows), expected, atol=1e-4)


ANY = pd.DataFrame(
    [(0, 0, 1, 2), (0, 1, 2, 0), (0, 2, 3, 1), (1, 0, 2, 0), (1, 2, 4, 3), (2, 0, 1, 1), (3, 0, 3, 0)],
    columns=["id", "start", "stop", "n"],
)
SUBJECTS = pd.DataFrame({"id": range(4), "years": [3.6, 4, 2.5, 3], "dead": [1, 0, 1, 1]})
COUNT, LEVELS = "log(count(flare) + 1)", np.arange(40)


def flares(terms, baseline, **options):
    return jm.Event(
        f"Interval(start, stop, n > 0) ~ {terms}", baseline, table="rows", recurrent=True, **options
    )


def counts_at(rows, until, births, deaths):
    """The chance of each count at that time, and of being alive with what the checks found."""
    generator, held, last = np.diag(births[:-1], 1) - np.diag(births + deaths), 1.0 * (LEVELS == 0), 0
    for row in rows.itertuples():
        moved, last = linalg.expm(generator * (row.stop - row.start)), row.stop
        held = held @ (np.triu(moved, 1) if row.n else np.diag(np.diag(moved)))
    return held @ linalg.expm(generator * (until - last))


def test_a_count_is_summed_over_where_checks_say_only_whether_there_was_any():
    events = {
        "flare": flares(f"{COUNT} + ranef(y)", "exponential"),
        "death": jm.Event(f"Surv(years, dead) ~ {COUNT}", "exponential"),
    }
    truth = MARKER_TRUTH | {
        "flare": {"Intercept": -0.5, COUNT: 0.3, "ranef(y)[Intercept]": 0.5},
        "death": {"Intercept": -2, COUNT: 0.8},
    }
    deaths, expected = np.exp(-2) * (LEVELS + 1) ** 0.8, []
    for person in SUBJECTS.itertuples():
        rows, births = ANY[ANY["id"] == person.id], np.exp(0.5 * B[:, None] - 0.5) * (LEVELS + 1) ** 0.3
        given = [counts_at(rows, person.years, own, deaths) @ deaths**person.dead for own in births]
        expected.append(over_effects(person.id, given))
    found = log_likelihoods(jm.JointModel(MARKER, events, time="t"), truth, ANY, VISITS, SUBJECTS)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def renewals(rows, shape):
    def cumulative(age):
        return np.exp(-0.3) * age**shape

    path = Stays(
        {("none", "some"): cumulative, ("some", "some"): cumulative}, ["none", "some"], "none", 1 / 400
    )
    for row in rows.itertuples():
        found = path.run(row.stop).held["some" if row.n else "none"]
        path.held = {"none": found, "some": 0 * found}
    return path


def test_gap_times_are_summed_over_where_checks_say_only_whether_there_was_any():
    model = jm.JointModel(events={"flare": flares("1", "weibull", clock="reset")})
    expected = [np.log(renewals(rows, 0.8).total()) for _, rows in ANY.groupby("id")]
    found = log_likelihoods(model, {"flare": {"Intercept": -0.3, "shape": 0.8}}, ANY)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_in_discrete_time_a_period_has_room_for_one_transition():
    rows = CHECKS.query("id != 2 and stop != 2.25").assign(
        start=lambda t: 2 * t["start"], stop=lambda t: 2 * t["stop"]
    )
    rows.loc[rows["id"] == 3, "stop"] = [2, 8]
    logits = dict(zip(MOVES, np.sin(np.arange(32).reshape(4, 8)) - [[0], [0], [2], [1]], strict=True))
    up, down, death, death_ill = special.expit(list(logits.values()))
    expected = []
    for _, own in rows.groupby("id"):
        total, periods, seen = 0, int(own["stop"].max()), dict(zip(own["stop"], own["to"], strict=True))
        for later in itertools.product(["well", "ill", "dead"], repeat=periods):
            path, chance = [own["from"].iloc[0], *later], 1.0
            for k, (a, b) in enumerate(itertools.pairwise(path)):
                moves, dies = (up[k], death[k]) if a == "well" else (down[k], death_ill[k])
                chance *= (a != "dead") * (
                    (1 - moves) * (dies if b == "dead" else 1 - dies) if b in (a, "dead") else moves
                )
                chance *= b == seen[k + 1] if seen.get(k + 1) in ("well", "ill", "dead") else b != "dead"
            total += chance
        expected.append(np.log(total))
    model = jm.JointModel(events=relapsing(baseline="discrete", knots=range(1, 8)))
    truth = {name: {f"period[{k + 1}]": logit for k, logit in enumerate(own)} for name, own in logits.items()}
    np.testing.assert_allclose(log_likelihoods(model, truth, rows), expected, atol=1e-9)


def exponentials(parameters):
    up, down, death, death_ill = (np.exp(parameters[name]["Intercept"]) for name in MOVES)
    return np.array([[-up - death, up, death], [down, -down - death_ill, death_ill], [0, 0, 0]])


def test_a_relapsing_illness_is_simulated_fitted_saved_predicted_and_scored(tmp_path):
    model, states = jm.JointModel(events=relapsing(baseline="exponential"), time="t"), ["well", "ill", "dead"]
    options = {"visit_times": range(4), "follow_up": 3.5, "seed": 0}
    _, subjects, tables = model.simulate(weibulls(["Intercept"]), 128, **options)
    model.fit(subjects=subjects, tables=tables).save(tmp_path / "fit.jmjax")
    fit, expected = jm.load(tmp_path / "fit.jmjax"), 0
    generator = exponentials(fit.parameters)
    for row in tables["rows"].rename(columns={"from": "was"}).itertuples():
        held = linalg.expm(generator * (row.stop - row.start))[states.index(row.was), :2]
        expected += np.log(
            held @ {"well": [1, 0], "ill": [0, 1], "dead": generator[:2, 2]}.get(row.to, [1, 1])
        )
    assert fit.log_likelihood == pytest.approx(expected, abs=0.01)
    assert (abs(generator - exponentials(weibulls(["Intercept"]))) < 0.2).all()

    # The state at the landmark is not known: the last check, a year before, found them ill.
    given = {"subjects": pd.DataFrame({"id": [0]}), "tables": {"rows": CHECKS.query("id == 0")}}
    found = fit.predict_states(**given, landmark=2, times=[2, 3], level=None)
    now = linalg.expm(generator)[1] * [1, 1, 0]
    ahead = np.stack([now, now @ linalg.expm(generator)]) / now.sum()
    np.testing.assert_allclose(
        found.pivot(index="time", columns="state", values="estimate")[states], ahead, atol=0.002
    )

    scores = fit.score(subjects=subjects, tables=tables, landmark=1, horizon=3).query("model == 'joint'")
    deaths = tables["rows"].query("to == 'dead' and 1 < stop <= 3")
    assert set(scores["event"]) == {"death or death_ill"} and set(scores["n_events"]) == {len(deaths)}
    assert scores.set_index("metric")["estimate"]["observed_expected"] == pytest.approx(1, abs=0.25)


def test_states_that_change_far_faster_than_the_checks_keep_their_balance():
    truth = weibulls(["Intercept"]) | {"relapse": {"Intercept": 4}, "remission": {"Intercept": 5}}
    generator = exponentials(truth)
    expected = linalg.expm(generator)[0, 1] * linalg.expm(1.5 * generator)[1, 0]
    expected *= linalg.expm(generator / 2)[0, :2] @ generator[:2, 2]
    found = log_likelihoods(jm.JointModel(events=relapsing(baseline="exponential")), truth, CHECKS)
    assert found[0] == pytest.approx(np.log(expected), abs=0.01)


def test_a_simulated_late_entrant_has_been_ill_for_as_long_as_the_model_says():
    model = jm.JointModel(events=relapsing(left="Surv", clock="reset"), origin=0)
    truth = weibulls() | {"death_ill": {"Intercept": -1, "shape": 3}}
    entrants = pd.DataFrame({"start": [2.0] * 4000, "from": "ill"})
    rows = model.simulate(truth, entrants, follow_up=2.5, seed=0)[2]["rows"]
    path = stays("well")
    path.moves["ill", None] = lambda age: np.exp(-1) * age**3
    entering = path.run(2).only("ill").total()
    assert rows["start"].min() == 2
    stayed = (rows.groupby("id")["stop"].first() == 2.5).sum()
    assert stats.binomtest(stayed, 4000, path.run(2.5, free=False).total() / entering).pvalue > 1e-3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"relapse": "Interval(start, stop, fell_ill) ~ 1"}, "needs the state that each one found"),
        ({"remission": "Surv(start, stop, to == 'well') ~ 1"}, "0/1 column of its own"),
        ({"baseline": "cox"}, "where a cox baseline would jump"),
        ({"scale": "aft", "terms": "count(relapse)"}, "only their number is followed"),
        ({"baseline": "discrete", "knots": [1], "clock": "reset"}, "in discrete time"),
    ],
)
def test_a_path_that_cannot_be_followed_is_refused(change, cause):
    events = relapsing(**{key: value for key, value in change.items() if key not in MOVES})
    for name in change.keys() & MOVES:
        events[name] = jm.Event(change[name], "weibull", table="rows", transition=MOVES[name])
    with pytest.raises(jm.ModelError, match=cause):
        jm.JointModel(events=events)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ((0, 3, 4, "dead", "ill"), {}, "from 'dead' at 3 to 'ill' at 4"),
        ((2, 3.5, 4, "ill", "wel"), {}, "not quite 'well'"),
        ((2, 3.75, 4, "ill", "well"), {}, "gap"),
        (
            (2, 3.5, 3.75, "ill", "well"),
            {"baseline": "discrete", "knots": [1, 2, 2.5, 3, 3.5]},
            "by time 3.75",
        ),
    ],
)
def test_checks_that_no_path_explains_are_refused(row, options, cause):
    rows = pd.concat([CHECKS, pd.DataFrame([row], columns=CHECKS.columns)])
    with pytest.raises(jm.DataError, match=cause):
        jm.JointModel(events=relapsing(**options)).fit(tables={"rows": rows})
