"""Event processes beside their brute-force twins in `intensities`. Each packs in many features."""

import functools
from dataclasses import dataclass

import cases
import cohorts
import intensities
import jax
import numpy as np
import oracle
import pandas as pd
from cases import INTERCEPT, LINE, cause, male, numbered
from intensities import Process, interval, once, rows_of
from jax.flatten_util import ravel_pytree
from scipy import special, stats

import jmjax as jm

X = {"x": lambda at: at.x}
VALUE = {"value(y)": lambda at: at.value("y")}
LEVEL = {"ranef(y)[Intercept]": lambda at: at.ranef("y:Intercept")}
ONE_EFFECT = {"y": jm.Marker("y ~ t + (1 | id)")}, {"y": oracle.Marker("y", LINE, INTERCEPT)}
TWO_EFFECTS = {"y": jm.Marker("y ~ t + (t | id)")}, {"y": oracle.Marker("y", LINE, LINE)}
BINARY = (
    {"flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli")},
    {"flag": oracle.Marker("flag", LINE, INTERCEPT, "bernoulli")},
)


@dataclass
class Case(cases.Case):
    @classmethod
    def of(cls, markers, events, visits, subjects, tables=None, nodes=21, origin=0.0, **truth):
        """`markers`, and each of `events`, is jmjax's and then the brute force's."""
        model = jm.JointModel(
            markers[0], {name: pair[0] for name, pair in events.items()}, time="t", origin=origin
        )
        processes = {name: pair[1] for name, pair in events.items()}
        twin = intensities.Model(markers[1], processes=processes, tables=tables or {}, origin=origin, **truth)
        return cls(model, twin, visits, subjects, nodes)

    @functools.cached_property
    def bound(self):
        return self.model.bind(self.visits, self.subjects, tables=self.truth.tables or None)

    def parameters(self, changes=None):
        """Weibull hazards fall and rise in turn."""
        parameters, shapes = super().parameters(), iter(np.resize([0.7, 1.6, 0.85, 1.25], 99))
        for name, process in self.truth.processes.items():
            for term, value in parameters[name].items():
                if term.startswith("shape"):
                    parameters[name][term] = next(shapes)
                elif term.startswith("Intercept"):
                    parameters[name][term] = 1 + value / 8 if process.aft else -1.5 + value / 8
                elif term.startswith("rate"):
                    parameters[name][term] = abs(value)
        return {part: terms | (changes or {}).get(part, {}) for part, terms in parameters.items()}

    def joint_error(self):
        """Of `log_joint`, over all subjects."""
        parameters = self.parameters()
        prior = stats.multivariate_normal(cov=self.truth.covariance(parameters), seed=0)
        b = prior.rvs(len(self.subjects)).reshape(len(self.subjects), -1)
        assert self.bound.effects == self.truth.effects
        expected = sum(
            subject.log_conditional(own[None])[0] + prior.logpdf(own) - subject.log_reaching_entry(self.nodes)
            for subject, own in zip(
                self.truth.subjects(parameters, self.visits, self.subjects), b, strict=True
            )
        )
        return float(self.bound.log_joint(parameters, b)) - expected

    def gradient_error(self):
        """The largest gap between the gradient and central differences."""
        point, rebuild = ravel_pytree(self.parameters())

        def at(vector):
            return self.bound.log_likelihood(rebuild(vector))

        differences = [(at(point + step) - at(point - step)) / 2e-5 for step in 1e-5 * np.eye(len(point))]
        return float(np.abs(jax.grad(at)(point) - np.array(differences)).max())


def people():
    """Those of `cohorts.awkward`. The odd ones enter late."""
    visits, subjects = cohorts.awkward()
    age = np.resize([0.5, 1.0, 0.0, 1.0, 2.2, 0.3, 1.7], len(subjects))
    return visits, subjects.assign(entry=subjects["entry"] * (subjects["id"] % 2), age=age)


def episodes(subjects, without=(1,)):
    """Rows that end in an event of `kind` 1 or 2, or in none, with gaps and a `load` that changes.

    Subject 0 has one unbroken row, and 3 has an event as they die. Subject 2 has one at time 1, a knot.
    """
    rng, rows = np.random.default_rng(2), []
    for person in subjects[~subjects["id"].isin(without) & (subjects["stop"] > 0)].itertuples():
        inside = {0: [], 2: [0.4, 1.0, 1.1, 1.3]}.get(person.id, rng.uniform(person.entry, person.stop, 4))
        edges = np.sort([person.entry, *inside, person.stop])
        kinds = [1, 2, 0, 1, 1] if person.id in (2, 3) else rng.integers(0, 3, 5) * (person.id not in (0, 7))
        for k in range(len(edges) - 1):
            if k != 2 or person.id % 3 == 0:
                rows.append((person.id, edges[k], edges[k + 1], kinds[k], rng.integers(3) / 2))
    return pd.DataFrame(rows, columns=["id", "start", "stop", "kind", "load"])


def stays(subjects):
    """A row for each stay in a state. Some fall ill and recover several times, and 2 and 6 start out ill."""
    rng, rows = np.random.default_rng(3), []
    for person in subjects[subjects["stop"] > 0].itertuples():
        edges = np.sort([person.entry, *rng.uniform(person.entry, person.stop, person.id % 4), person.stop])
        path = np.resize(["ill", "healthy"] if person.id in (2, 6) else ["healthy", "ill"], len(edges) - 1)
        ends = [*path[1:], "dead" if person.cause else None]
        rows += zip([person.id] * len(path), edges[:-1], edges[1:], path, ends, strict=True)
    return pd.DataFrame(rows, columns=["id", "start", "stop", "from", "to"])


def with_intervals(subjects):
    """Subject 0 is left-censored, 2 has an exact time, 3 is found ill as they die, and 1 and 6 never are."""
    rng, entry, length = np.random.default_rng(4), subjects["entry"], subjects["stop"] - subjects["entry"]
    lower, upper = (entry + length * rng.uniform(*shares, len(entry)) for shares in ((0.1, 0.4), (0.5, 0.9)))
    upper[(subjects["id"] % 5 == 1) | (length == 0)] = np.nan
    lower[0], lower[2], upper[3] = np.nan, upper[2], subjects["stop"][3]
    return subjects.assign(lower=lower, upper=upper)


def kind(number):
    return lambda row: row["kind"] == number


def died(person):
    return person["cause"] > 0


def watched(person):
    """The rows of an event that is censored in an interval, when others depend on it."""
    return [(person["entry"], person["stop"], False)]


def until_checked(start=None):
    """The rows of one that nothing depends on."""
    return lambda p: [(p[start] if start else 0.0, np.fmax(p["lower"], p["upper"]), False)]


def frailty_of(name):
    return {f"ranef({name})[Intercept]": lambda at: at.log_frailty(name)}


def start_stop():
    """Gaps, a covariate of the rows, strata, the age scale, late entry and a shared coefficient."""
    visits, subjects = people()
    subjects = subjects[subjects["stop"] > 0]
    rows = episodes(subjects, without=()).merge(
        subjects[["id", "cause", "stop"]], on="id", suffixes=("", "s")
    )
    rows["dead"] = (rows["stop"] == rows.pop("stops")) & (rows.pop("cause") == 1)
    load = {"load": lambda at: at.load, "value(y):load": lambda at: at.value("y") * at.load}
    events = {
        "death": (
            jm.Event("Surv(start, stop, dead) ~ value(y) * load + strata(sex)", "weibull", table="rows"),
            Process(rows_of("rows", lambda row: row["dead"]), oracle.weibull, VALUE | load, strata="sex"),
        ),
        "other": (
            jm.Event(
                "Surv(entry, stop, cause == 2) ~ x:t + value(y) + strata(sex)",
                "piecewise",
                knots=[3],
                time_offset="age",
                shared={"value(y)": "death"},
            ),
            Process(
                once("stop", cause(2), "entry"),
                oracle.piecewise([3]),
                VALUE | {"x:t": lambda at: at.x * at.t},
                knots=(3,),
                time_offset="age",
                strata="sex",
                shared={"value(y)": "death"},
            ),
        ),
    }
    return Case.of(TWO_EFFECTS, events, visits[visits["id"] != 4], subjects, {"rows": rows})


def recurrent():
    """Two types, in calendar and gap time, whose gamma and normal frailties and counts bear on death."""
    visits, subjects = people()
    again = {"table": "rows", "recurrent": True}
    counts = {"count(flare)": lambda at: at.count("flare")}
    logged = {"log(count(fall) + 1)": lambda at: np.log(at.count("fall") + 1)}
    events = {
        "flare": (
            jm.Event(
                "Surv(start, stop, kind == 1) ~ x + value(y) + log(count(fall) + 1) + (1 | id)",
                "weibull",
                frailty="gamma",
                **again,
            ),
            Process(
                rows_of("rows", kind(1)),
                oracle.weibull,
                X | VALUE | logged,
                terminal=False,
                recurrent=True,
                frailty="gamma",
            ),
        ),
        "fall": (
            jm.Event(
                "Surv(start, stop, kind == 2) ~ log(count(fall) + 1) + value(y) + (1 | id)",
                "piecewise",
                knots=[1],
                clock="reset",
                **again,
            ),
            Process(
                rows_of("rows", kind(2)),
                oracle.piecewise([1]),
                VALUE | logged,
                terminal=False,
                recurrent=True,
                reset=True,
                knots=(1,),
                frailty="normal",
            ),
        ),
        "death": (
            jm.Event(
                "Surv(entry, stop, cause > 0) ~ count(flare) + ranef(flare) + ranef(fall) + value(y)",
                "gompertz",
                time_offset="age",
            ),
            Process(
                once("stop", died, "entry"),
                intensities.gompertz,
                VALUE | counts | frailty_of("flare") | frailty_of("fall"),
                time_offset="age",
            ),
        ),
    }
    return Case.of(ONE_EFFECT, events, visits, subjects, {"rows": episodes(subjects)}, nodes=13)


def recurrent_types():
    """Enough to be stacked: two of one form whose pieces are joined, one with a knot, one in gap time."""
    visits, subjects = people()
    again, own = {"table": "rows", "recurrent": True}, {"terminal": False, "recurrent": True}
    events = {
        f"type{k}": (
            jm.Event(f"Surv(start, stop, kind == {k}) ~ x + value(y)", "weibull", **again),
            Process(rows_of("rows", kind(k)), oracle.weibull, X | VALUE, **own),
        )
        for k in (1, 2)
    }
    events["loaded"] = (
        jm.Event("Surv(start, stop, kind == 2) ~ load + value(y)", "piecewise", knots=[1], **again),
        Process(
            rows_of("rows", kind(2)),
            oracle.piecewise([1]),
            VALUE | {"load": lambda at: at.load},
            knots=(1,),
            **own,
        ),
    )
    events["gap"] = (
        jm.Event("Surv(start, stop, kind == 1) ~ value(y) + (1 | id)", "weibull", clock="reset", **again),
        Process(rows_of("rows", kind(1)), oracle.weibull, VALUE, reset=True, frailty="normal", **own),
    )
    events["death"] = (
        jm.Event("Surv(entry, stop, cause > 0) ~ ranef(gap)", "weibull"),
        Process(once("stop", died, "entry"), oracle.weibull, frailty_of("gap")),
    )
    return Case.of(TWO_EFFECTS, events, visits, subjects, {"rows": episodes(subjects)}, nodes=13)


def informative_visits():
    """Each visit is an event, in gap time, which some never have. Nothing is terminal."""
    visits, subjects = people()
    visits = visits[(visits["t"] == 0) | (visits["id"] % 5 != 1)]
    rows = visits[["id", "t"]].rename(columns={"t": "start"})
    following = rows.groupby("id")["start"].shift(-1)
    rows = rows.assign(stop=following.fillna(rows["id"].map(subjects["stop"])), came=following.notna())
    events = {
        "visit": (
            jm.Event(
                "Surv(start, stop, came) ~ expected(flag) + (1 | id)",
                "weibull",
                table="rows",
                recurrent=True,
                clock="reset",
                cure="~ x",
            ),
            Process(
                rows_of("rows", lambda row: row["came"]),
                oracle.weibull,
                {"expected(flag)": lambda at: special.expit(at.value("flag"))},
                terminal=False,
                recurrent=True,
                reset=True,
                frailty="normal",
                cure=INTERCEPT | X,
            ),
        )
    }
    return Case.of(BINARY, events, visits, subjects, {"rows": rows})


def reversible():
    """Markov and semi-Markov transitions, with recovery, prevalent illness and late entry."""
    visits, subjects = people()

    def move(origin, target, right, baseline, twin, terms, reset=False, knots=None):
        event = jm.Event(
            f"Surv(start, stop, to == '{target}') ~ {right}",
            baseline,
            table="stays",
            transition=(origin, target),
            clock="reset" if reset else "forward",
            knots=knots,
        )
        rows = rows_of("stays", lambda row: row["to"] == target)
        own = {"transition": (origin, target), "reset": reset, "knots": knots or ()}
        return event, Process(rows, twin, terms, terminal=target == "dead", **own)

    relapses = {"count(heal)": lambda at: at.count("heal")}
    events = {
        "fall": move(
            "healthy", "ill", "value(y) + count(heal)", "weibull", oracle.weibull, VALUE | relapses, True
        ),
        "heal": move("ill", "healthy", "value(y)", "piecewise", oracle.piecewise([0.5]), VALUE, True, [0.5]),
        "death": move("healthy", "dead", "x + value(y)", "exponential", oracle.exponential, X | VALUE),
        "ill_death": move("ill", "dead", "ranef(y)", "weibull", oracle.weibull, LEVEL),
    }

    def first_state(person):
        return person["stays"][0]["from"] if person["stays"] else "healthy"

    return Case.of(ONE_EFFECT, events, visits, subjects, {"stays": stays(subjects)}, first_state=first_state)


TWINS = {
    "exponential": ((), oracle.exponential),
    "weibull": ((), oracle.weibull),
    "piecewise": ((1.3,), oracle.piecewise([1.3])),
}


def transition(left, rows, states, baseline, reset=False, **more):
    knots, twin = TWINS[baseline]
    clock = "reset" if reset else "forward"
    return (
        jm.Event(f"{left} ~ value(y)", baseline, knots=knots or None, transition=states, clock=clock),
        Process(
            rows,
            twin,
            VALUE,
            terminal=states[1] == "dead",
            transition=states,
            reset=reset,
            knots=knots,
            **more,
        ),
    )


def illness_death(falling_ill, dying, dying_ill, reset):
    """The time of illness is not seen, and some enter late."""
    visits, subjects = people()
    death = "Surv(entry, stop, cause > 0)", once("stop", died, "entry")
    events = {
        "illness": transition(
            "Interval(lower, upper)",
            watched,
            ("healthy", "ill"),
            falling_ill,
            between=interval("lower", "upper"),
        ),
        "death": transition(*death, ("healthy", "dead"), dying),
        "ill_death": transition(*death, ("ill", "dead"), dying_ill, reset),
    }
    return Case.of(ONE_EFFECT, events, early_visits(visits, subjects), with_intervals(subjects))


def early_visits(visits, subjects):
    """Few distinct times keep the brute force quick."""
    return visits[(visits["t"] == 0) | ((visits["t"] < 0.4) & (visits["id"] >= cases.CHECKED))]


def doubly_censored():
    """Infection and then onset, each within an interval. Some of the intervals overlap."""
    visits, subjects = people()
    subjects = with_intervals(subjects.assign(entry=0.0))
    sick = subjects["upper"].notna() & died(subjects)
    early = subjects["stop"] * np.resize([0.45, 0.95], len(subjects))
    subjects = subjects.assign(before=early.where(sick, subjects["stop"]), after=subjects["stop"].where(sick))
    events = {
        "infection": transition(
            "Interval(lower, upper)",
            watched,
            ("healthy", "ill"),
            "exponential",
            between=interval("lower", "upper"),
        ),
        "onset": transition(
            "Interval(before, after)",
            watched,
            ("ill", "dead"),
            "weibull",
            True,
            between=interval("before", "after"),
        ),
    }
    return Case.of(ONE_EFFECT, events, early_visits(visits, subjects), subjects)


def competing_interval():
    """Whoever dies after their last check is known not to have had the other terminal event."""
    visits, subjects = people()
    subjects = with_intervals(subjects)
    subjects.loc[died(subjects) & (subjects["id"] > 4), "upper"] = np.nan
    seen = subjects["upper"].notna()
    subjects = subjects.assign(
        stop=subjects["upper"].fillna(subjects["stop"]), cause=subjects["cause"] * ~seen
    )
    events = {
        "failure": (
            jm.Event("Interval(lower, upper) ~ value(y)", "weibull"),
            Process(watched, oracle.weibull, VALUE, between=interval("lower", "upper")),
        ),
        "death": (
            jm.Event("Surv(entry, stop, cause > 0) ~ x + value(y)", "piecewise", knots=[1.5]),
            Process(once("stop", died, "entry"), oracle.piecewise([1.5]), X | VALUE, knots=(1.5,)),
        ),
    }
    return Case.of(ONE_EFFECT, events, early_visits(visits, subjects), subjects)


def accelerated():
    """A marker and a dose that change, strata and late entry; a recurrent event in gap time, with gaps."""
    visits, subjects = people()
    events = {
        "death": (
            jm.Event("Surv(entry, stop, cause > 0) ~ dose + value(y) + strata(sex)", "weibull", scale="aft"),
            Process(
                once("stop", died, "entry"),
                intensities.weibull_law,
                VALUE | {"dose": lambda at: at.dose},
                aft=True,
                strata="sex",
            ),
        ),
        "flare": (
            jm.Event(
                "Surv(start, stop, kind == 1) ~ value(y) + count(flare)",
                "lognormal",
                scale="aft",
                table="rows",
                recurrent=True,
                clock="reset",
            ),
            Process(
                rows_of("rows", kind(1)),
                intensities.lognormal_law,
                VALUE | {"count(flare)": lambda at: at.count("flare")},
                terminal=False,
                recurrent=True,
                reset=True,
                aft=True,
            ),
        ),
    }
    return Case.of(TWO_EFFECTS, events, visits, subjects, {"rows": episodes(subjects)})


def cured():
    """A mixture with a zero tail and late entry, and promotion under AFT, left or interval censored."""
    visits, subjects = people()
    subjects = with_intervals(subjects.assign(cause=subjects["cause"] * (subjects["stop"] < 3.2)))
    subjects = subjects.assign(zero=0.0)
    tail = subjects.loc[died(subjects), "stop"].max()
    events = {
        "death": (
            jm.Event(
                "Surv(entry, stop, cause > 0) ~ value(y)", "piecewise", knots=[2], cure="~ x + ranef(y)"
            ),
            Process(
                once("stop", died, "entry"),
                oracle.piecewise([2]),
                VALUE,
                knots=(2, tail),
                cure=INTERCEPT | X | LEVEL,
                tail=tail,
            ),
        ),
        "illness": (
            jm.Event(
                "Interval(lower, upper) ~ value(y)",
                "loglogistic",
                terminal=False,
                scale="aft",
                cure="~ coef(y)",
                cure_model="promotion",
            ),
            Process(
                until_checked("entry"),
                intensities.loglogistic_law,
                VALUE,
                between=interval("lower", "upper"),
                terminal=False,
                aft=True,
                cure=INTERCEPT | {"coef(y)[Intercept]": lambda at: at.coef("y", "Intercept")},
                promotion=True,
            ),
        ),
    }
    return Case.of(ONE_EFFECT, events, visits, subjects)


def bent():
    """Nonlinear associations, of a Gaussian and a binary marker, with late entry."""
    visits, subjects = people()
    spline = oracle.ns(np.quantile(visits["y"].dropna(), [0, 0.5, 1]))

    def through(column):
        return lambda at: column(oracle.At({}, {}, at.value("y").ravel())).reshape(at.value("y").shape)

    product = {"value(y):value(flag)": lambda at: at.value("y") * at.value("flag")}
    death = numbered("ns(value(y), 2)", map(through, spline)) | product
    other = {
        "I(value(y) ** 2)": lambda at: at.value("y") ** 2,
        "log(expected(flag)):sex[T.m]": lambda at: special.log_expit(at.value("flag")) * male(at),
        "log(expected(flag))": lambda at: special.log_expit(at.value("flag")),
        "coef(y)[Intercept]": lambda at: at.coef("y", "Intercept"),
    }
    events = {
        "death": (
            jm.Event("Surv(entry, stop, cause == 1) ~ ns(value(y), 2) + value(y):value(flag)", "exponential"),
            Process(once("stop", cause(1), "entry"), oracle.exponential, death),
        ),
        "other": (
            jm.Event(
                "Surv(entry, stop, cause == 2) ~ I(value(y)**2) + log(expected(flag))"
                " + log(expected(flag)):sex + coef(y) + value(y):value(flag)",
                "weibull",
                shared={"value(y):value(flag)": "death"},
            ),
            Process(
                once("stop", cause(2), "entry"),
                oracle.weibull,
                other | product,
                shared={"value(y):value(flag)": "death"},
            ),
        ),
    }
    markers = [{**a, **b} for a, b in zip(ONE_EFFECT, BINARY, strict=True)]
    return Case.of(markers, events, visits, subjects, nodes=41)


BUILDERS = {
    "start_stop": start_stop,
    "recurrent": recurrent,
    "recurrent_types": recurrent_types,
    "informative_visits": informative_visits,
    "reversible": reversible,
    "markov_illness": functools.partial(illness_death, "exponential", "exponential", "piecewise", False),
    "weibull_illness": functools.partial(illness_death, "weibull", "weibull", "weibull", True),
    "piecewise_illness": functools.partial(illness_death, "piecewise", "exponential", "piecewise", True),
    "doubly_censored": doubly_censored,
    "competing_interval": competing_interval,
    "accelerated": accelerated,
    "cured": cured,
    "bent": bent,
}


@functools.cache
def case_named(name):
    return BUILDERS[name]()
