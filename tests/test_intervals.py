"""Events that are only found at checks: in tables, again and again, and in discrete time."""

import functools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, optimize, special, stats

import jmjax as jm

NAN = np.nan
MARKER = {"y": jm.Marker("y ~ t + (1 | id)")}


def checked(found, baseline="weibull", terms="z + value(y)", **options):
    return jm.Event(f"Interval(start, stop, {found}) ~ {terms}", baseline, table="rows", **options)


def test_tables_of_checks_match_brute_force():
    """Some rows only change `z`, one subject is never checked, and `onset` is 1 from when it is found."""
    rows = pd.DataFrame(
        [
            (0, 0.0, 1.0, 0, 2, 0),
            (0, 1.0, 1.6, 1, NAN, NAN),
            (0, 1.6, 2.5, 0, 3, 1),
            (0, 2.5, 3.0, 1, 1, 1),
            (1, 0.0, 2.0, 1, 0, 0),
            (1, 2.0, 3.5, 0, 4, 0),
            (1, 3.5, 4.0, 1, NAN, NAN),
            (2, 0.0, 0.7, 1, NAN, NAN),
            (2, 0.7, 2.0, 0, 1, 1),
            (3, 0.0, 2.0, 0, NAN, NAN),
        ],
        columns=["id", "start", "stop", "z", "n", "onset"],
    )
    visits = pd.DataFrame({"id": np.repeat(range(4), 2), "t": [0.5, 1.5] * 4, "y": np.sin(np.arange(8))})
    events = {
        "many": checked("n", recurrent=True),
        "any": checked("n > 0", recurrent=True),
        "once": checked("onset", terminal=False),
    }
    hazard = {"Intercept": -0.3, "shape": 1.4, "z": 0.6, "value(y)": 0.7}
    truth = {"y": {"Intercept": 0.1, "t": -0.2, "sigma": 0.8}, "ranef": {"sd(y:Intercept)": 0.6}}
    b = np.linspace(-5, 5, 201)

    def accrued(row):
        def rate(t):
            return 1.4 * t**0.4 * np.exp(-0.3 + 0.6 * row.z + 0.7 * (0.1 - 0.2 * t))

        return integrate.quad(rate, row.start, row.stop)[0] * np.exp(0.7 * b)

    expected = []
    for who, own in rows.groupby("id"):
        density, since, found = stats.norm.pdf(b, 0, 0.6), 0, False
        for visit in visits[visits["id"] == who].itertuples():
            density *= stats.norm.pdf(visit.y, 0.1 - 0.2 * visit.t + b, 0.8)
        for row in own.itertuples():
            since += accrued(row)
            if not np.isnan(row.n):
                none = np.exp(-since)
                density *= stats.poisson.pmf(row.n, since) * (1 - none if row.n else none)
                density *= 1 if found else 1 - none if row.onset else none
                since, found = 0, found or row.onset
        expected.append(np.log(integrate.trapezoid(density, b)))
    model = jm.JointModel(MARKER, events, time="t")
    with jax.enable_x64(True):
        bound = model.bind(visits, tables={"rows": rows})
        found = bound.subject_log_likelihood(truth | dict.fromkeys(events, hazard))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("baseline", ["weibull", "discrete"])
def test_counts_that_are_not_poisson_solve_the_forward_equations(baseline):
    """With cure and `count()`. Two subjects have a gap in their rows, and two never have any."""
    rows = pd.DataFrame(
        [
            (0, 0.0, 2.0, 0, 2),
            (0, 2.0, 2.6, 1, NAN),
            (0, 2.6, 5.5, 0, 3),
            (1, 0.0, 2.0, 1, 0),
            (1, 2.0, 3.5, 0, 1),
            (1, 3.5, 6.0, 0, 0),
            (2, 0.0, 0.5, 1, 0),
            (2, 1.5, 4.0, 1, 1),
            (3, 0.0, 2.0, 0, 0),
            (4, 0.0, 1.0, 0, 0),
            (4, 2.0, 3.0, 0, 0),
        ],
        columns=["id", "start", "stop", "z", "n"],
    )
    periods, levels, cured = np.sin(np.arange(6)), np.arange(7), special.expit(-0.4)
    own, knots = {"Intercept": -0.8, "shape": 1.4}, None
    if baseline == "discrete":
        own, knots = {f"period[{k + 1}]": value for k, value in enumerate(periods)}, range(1, 6)

    def moved(chances, start, stop, z):
        def flow(rates, chances):
            return -np.diff(rates * chances, prepend=0)

        terms = 0.6 * z - 0.5 * np.log(levels + 1)
        if baseline == "weibull":
            rates = np.exp(terms - 0.8) * (stop**1.4 - start**1.4)
            return linalg.expm(flow(rates, np.eye(len(levels))).T) @ chances
        for k in range(int(start), int(stop)):
            chances = chances + flow(special.expit(periods[k] + terms), chances)
        return chances

    expected = []
    for _, theirs in rows.groupby("id"):
        chances, total, last, given = (1 - cured) * (levels == 0), 0, 0, 1
        for row in theirs.itertuples():
            if row.start > last:
                before, chances = chances[0], moved(chances, last, row.start, row.z) * (levels == 0)
                given = (chances[0] + cured) / (before + cured)
            chances, last = moved(chances, row.start, row.stop, row.z), row.stop
            if not np.isnan(row.n):
                total += row.n
                chances *= levels == total
        expected.append(np.log((chances.sum() + cured * (total == 0)) / given))
    event = checked("n", baseline, "z + log(count(flare) + 1)", recurrent=True, cure="~ 1", knots=knots)
    truth = {"flare": own | {"z": 0.6, "log(count(flare) + 1)": -0.5}, "flare.cure": {"Intercept": -0.4}}
    with jax.enable_x64(True):
        bound = jm.JointModel(events={"flare": event}).bind(tables={"rows": rows})
        np.testing.assert_allclose(bound.subject_log_likelihood(truth), expected, atol=1e-4)


def bracketed(checks, time):
    lower = np.where(checks < time[:, None], checks, 0).max(1)
    upper = np.where(checks >= time[:, None], checks, np.inf).min(1)
    return pd.DataFrame(
        {"id": range(len(time)), "lower": lower, "upper": np.where(upper < np.inf, upper, NAN)}
    )


def test_an_interval_of_several_periods_gives_finkelsteins_estimate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    checks = np.arange(1, 5) * (rng.uniform(size=(500, 4)) < 0.6)
    subjects = bracketed(checks, rng.exponential(3 * np.exp(-0.5 * x))).assign(x=x)
    event = jm.Event("Interval(lower, upper) ~ x", "discrete", link="cloglog")
    fit = jm.JointModel(events={"onset": event}).fit(subjects)

    def loss(free):
        accrued = np.concatenate([[0], np.exp(free[1:]).cumsum(), [np.inf]])
        lower, upper = (accrued[subjects[side].fillna(5).astype(int)] for side in ("lower", "upper"))
        return -np.log(np.exp(-lower * np.exp(free[0] * x)) - np.exp(-upper * np.exp(free[0] * x))).sum()

    found = optimize.minimize(loss, [0, -1, -1, -1, -1], method="SLSQP", tol=1e-10, bounds=[(-3, 1)] * 5)
    np.testing.assert_allclose(fit.summary()["estimate"], found.x, atol=2e-3)
    assert fit.log_likelihood == pytest.approx(-found.fun, abs=1e-4)


def test_checks_inside_periods_have_the_likelihood_of_steps():
    rng = np.random.default_rng(0)
    subjects = bracketed(rng.uniform(0, 5, (60, 3)), rng.exponential(3, 60)).assign(x=rng.normal(size=60))
    last, values = subjects[["lower", "upper"]].max(axis=None), []
    steps = np.array([-1.0, -0.6, -1.3])
    for baseline, term, own, options in (
        ("piecewise", "log_hazard", steps, {}),
        ("discrete", "period", steps + np.log([1, 2, last - 3]), {"link": "cloglog"}),
    ):
        event = jm.Event("Interval(lower, upper) ~ x", baseline, knots=[1, 3], **options)
        terms = {f"{term}[{k + 1}]": value for k, value in enumerate(own)}
        with jax.enable_x64(True):
            bound = jm.JointModel(events={"onset": event}).bind(subjects)
            values.append(float(bound.log_likelihood({"onset": {"x": 0.4, **terms}})))
    assert values[0] == pytest.approx(values[1], abs=1e-6)


def test_an_unseen_illness_in_discrete_time_is_summed_over_its_periods():
    def move(left, states, **options):
        return jm.Event(f"{left} ~ 1", "discrete", knots=[1, 2, 3], transition=states, **options)

    events = {
        "illness": move("Interval(start, stop, ill)", ("well", "ill"), table="rows"),
        "death": move("Surv(years, dead)", ("well", "dead")),
        "later": move("Surv(years, dead)", ("ill", "dead")),
    }
    logits = np.array([[-1, -0.5, -1.5, -1], [-2, -1.5, -2, -1], [-1, 0, -0.5, -1]])
    truth = {
        n: {f"period[{k + 1}]": v for k, v in enumerate(row)} for n, row in zip(events, logits, strict=True)
    }
    model = jm.JointModel(events=events, time="t")
    _, subjects, tables = model.simulate(
        truth, 60, visit_times=[0, 1, 3.5], missed=0.3, knots="planned", follow_up=4, seed=0
    )
    (fall, die, later), expected = special.expit(logits), []
    for person in subjects.itertuples():
        state, own = np.array([1.0, 0]), tables["rows"].query("id == @person.id").set_index("stop")["ill"]
        for k in range(int(person.years)):
            moves = np.array([[(1 - fall[k]) * (1 - die[k]), fall[k]], [0, 1 - later[k]]])
            dies = person.dead and k + 1 == person.years
            state = state * [(1 - fall[k]) * die[k], later[k]] if dies else state @ moves
            if k + 1 in own.index:
                state *= np.arange(2) == own[k + 1]
        expected.append(np.log(state.sum()))
    with jax.enable_x64(True):
        found = model.bind(subjects=subjects, tables=tables).subject_log_likelihood(truth)
    np.testing.assert_allclose(found, expected, atol=1e-8)
    with pytest.raises(jm.DataError, match="inside its periods"):
        model.fit(subjects=subjects.eval("years = years + 0.3 * (years == 2)"), tables=tables)


def test_a_doubly_interval_censored_time_is_summed_over_periods_of_a_reset_clock():
    events = {
        "infection": jm.Event("Interval(a, b) ~ 1", "discrete", knots=[1, 2, 3], transition=(0, 1)),
        "disease": jm.Event("Interval(c, d) ~ 1", "discrete", knots=[1, 2], transition=(1, 2), clock="reset"),
    }
    bounds = [(0, 2, 2, 4), (0, 3, 0, 3), (1, 2, 4, NAN), (0, 1, 1, 3), (4, NAN, 4, NAN), (1, 4, 4, NAN)]
    subjects = pd.DataFrame(bounds, columns=list("abcd")).assign(id=range(6))
    logits = np.array([[-1, -0.5, -1.5, -1], [-0.7, 0, -0.5, -1]])
    # The chance that each takes 1, 2, 3, 4 or more periods.
    first, second = -np.diff(np.cumprod(special.expit(-logits), 1), prepend=1, append=0)
    infected, ill = np.arange(1, 6)[:, None], np.add.outer(np.arange(1, 6), np.arange(1, 6)).clip(max=5)
    expected = [
        np.outer(first, second)[(a < infected) & (infected <= b) & (c < ill) & (ill <= d)].sum()
        for a, b, c, d in np.nan_to_num(bounds, nan=5)
    ]
    truth = {
        name: {f"period[{k + 1}]": logit for k, logit in enumerate(row)}
        for name, row in zip(events, (logits[0], logits[1, :3]), strict=True)
    }
    with jax.enable_x64(True):
        found = jm.JointModel(events=events).bind(subjects).subject_log_likelihood(truth)
    np.testing.assert_allclose(found, np.log(expected), atol=1e-8)


def test_a_late_entrant_who_is_already_ill_fell_ill_at_an_unseen_time():
    def move(left, states, **options):
        return jm.Event(f"{left} ~ value(y)", "weibull", transition=states, **options)

    events = {
        "illness": move("Interval(lower, upper)", ("well", "ill")),
        "death": move("Surv(entry, years, dead)", ("well", "dead")),
        "later": move("Surv(entry, years, dead)", ("ill", "dead"), clock="reset"),
    }
    subjects = pd.DataFrame(
        [(0, 2.0, NAN, 2.0, 3.5, 1), (1, 1.0, 0, 1.0, 4.0, 0), (2, 1.5, 2.0, NAN, 4.0, 1)],
        columns=["id", "entry", "lower", "upper", "years", "dead"],
    )
    visits = subjects.assign(t=subjects["entry"], y=[1.0, -0.5, 0.3])[["id", "t", "y"]]
    hazards = {"illness": (-1.5, 1.3, 0.8), "death": (-2.5, 1.0, 0.4), "later": (-1.2, 1.5, 0.6)}
    b = np.linspace(-6, 6, 61)
    prior = stats.norm.pdf(b) * 0.2

    @functools.cache
    def law(name):
        intercept, shape, slope = hazards[name]
        return stats.weibull_min(shape, scale=np.exp(-(intercept + slope * b) / shape))

    def ill(lower, upper, until, dies):
        def path(t):
            then = law("later").pdf if dies else law("later").sf
            return law("illness").pdf(t) * law("death").sf(t) * then(until - t)

        return integrate.quad_vec(path, lower, upper, epsrel=1e-6)[0]

    expected = []
    for person, y in zip(subjects.fillna(0).itertuples(), visits["y"], strict=True):
        entering = law("illness").sf(person.entry) * law("death").sf(person.entry)
        if person.upper == person.entry:
            entering = ill(0, person.entry, person.entry, False)
        seen = ill(person.lower, person.upper or person.years, person.years, person.dead)
        if not person.upper:
            seen += law("illness").sf(person.years) * law("death").pdf(person.years)
        expected.append(np.log(prior @ (seen * stats.norm.pdf(y, b, 0.7)) / (prior @ entering)))
    truth = {n: dict(zip(["Intercept", "shape", "value(y)"], v, strict=True)) for n, v in hazards.items()}
    truth |= {"y": {"Intercept": 0, "sigma": 0.7}, "ranef": {"sd(y:Intercept)": 1}}
    model = jm.JointModel({"y": jm.Marker("y ~ 1 + (1 | id)")}, events, time="t", origin=0)
    with jax.enable_x64(True):
        found = model.bind(visits, subjects).subject_log_likelihood(truth)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"terms": "count(flare)", "baseline": "cox"}, "in no order"),
        ({"clock": "reset", "baseline": "cox"}, "in no order"),
        ({"baseline": "discrete"}, "one event a period"),
    ],
)
def test_what_checks_cannot_inform_is_refused(options, cause):
    with pytest.raises(jm.ModelError, match=cause):
        jm.JointModel(MARKER, {"flare": checked(**{"found": "n"} | options, recurrent=True)}, time="t")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"start": [0, 2]}, "gap"), ({"start": [0, 0.5]}, "overlaps"), ({"n": [0, 2.5]}, "neither 0 nor 1")],
)
def test_faulty_checks_are_refused(change, cause):
    rows = pd.DataFrame({"id": 1, "start": [0, 1], "stop": [1, 3], "n": [0, 1]} | change)
    with pytest.raises(jm.DataError, match=cause):
        jm.JointModel(events={"onset": checked("n", terms="1")}).fit(tables={"rows": rows})
