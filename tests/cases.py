"""Models beside their brute-force twins. Compiling is the cost, so each packs in many features."""

import functools
from dataclasses import dataclass

import cohorts
import numpy as np
import oracle
import pandas as pd

import jmjax as jm

# The awkward subjects come first.
CHECKED = 8
# For each subject. A fit promises 0.02 in all, on a few hundred.
TOLERANCE = 5e-5

INTERCEPT = {"Intercept": lambda at: 1.0}
LINE = {**INTERCEPT, "t": lambda at: at.t}


def male(at):
    return at.sex == "m"


def cause(number):
    return lambda person: person["cause"] == number


def numbered(call, columns):
    return {f"{call}[{k + 1}]": column for k, column in enumerate(columns)}


def reads(form, marker):
    return {f"{form}({marker})": lambda at, read: getattr(read, form)(marker, at)}


@dataclass
class Case:
    model: jm.JointModel
    truth: oracle.Model
    visits: object
    subjects: object
    # The brute force's Gauss-Hermite nodes for each random effect.
    nodes: int

    @functools.cached_property
    def bound(self):
        return self.model.bind(self.visits, self.subjects)

    def parameters(self, changes=None):
        """Every coefficient is well away from zero, and differs from every other."""
        rng = np.random.default_rng(1)

        def draw(part, term):
            if term.startswith("log_hazard") or (part in self.truth.events and term == "Intercept"):
                return rng.uniform(-2.5, -1.5)
            if term in ("sigma", "shape") or term.startswith("sd("):
                return {"sigma": 1.0, "shape": 2.5}.get(
                    term, 1.0 if "Intercept" in term else 0.4
                ) * rng.uniform(0.5, 0.7)
            return rng.choice([-1, 1]) * rng.uniform(0.15, 0.3 if term.startswith("cor(") else 0.45)

        return {
            part: {term: draw(part, term) for term in terms} | (changes or {}).get(part, {})
            for part, terms in self.bound.initial.items()
        }

    def check_marginal(self, parameters):
        people = self.truth.subjects(parameters, self.visits, self.subjects.iloc[:CHECKED])
        found = dict(
            zip(self.bound.ids, np.asarray(self.bound.subject_log_likelihood(parameters)), strict=True)
        )
        np.testing.assert_allclose(
            [found[subject.person["id"]] for subject in people],
            [subject.log_likelihood(self.nodes) for subject in people],
            rtol=0,
            atol=TOLERANCE,
        )


def families():
    """Three families on their own schedules, competing events, and a subject with no visits at all."""
    visits, subjects = cohorts.awkward()
    visits = visits[visits["id"] != 0]
    seen = visits.loc[visits["y"].notna(), "t"].to_numpy()
    edges = np.quantile(seen, np.linspace(0, 1, 4))
    model = jm.JointModel(
        {
            "y": jm.Marker("y ~ ns(t, 3) + sex + (1 | id)"),
            "flag": jm.Marker("flag ~ t + x + (1 | id)", family="bernoulli"),
            "count": jm.Marker("count ~ t + offset(log(weeks)) + (1 | id)", family="poisson"),
        },
        {
            "death": jm.Event(
                "Surv(stop, cause == 1) ~ x + value(y) + value(flag) + value(count):x", baseline="weibull"
            ),
            "other": jm.Event(
                "Surv(stop, cause == 2) ~ sex + slope(y) + ranef(count)", baseline="piecewise", knots=[2]
            ),
        },
        time="t",
    )
    death = {
        "x": lambda at, read: at.x,
        **reads("value", "y"),
        **reads("value", "flag"),
        "value(count):x": lambda at, read: read.value("count", at) * at.x,
    }
    other = {
        "sex[T.m]": lambda at, read: male(at),
        **reads("slope", "y"),
        "ranef(count)[Intercept]": lambda at, read: read.ranef("count:Intercept", at),
    }
    truth = oracle.Model(
        {
            "y": oracle.Marker(
                "y", {**INTERCEPT, **numbered("ns(t, 3)", oracle.ns(edges)), "sex[T.m]": male}, INTERCEPT
            ),
            "flag": oracle.Marker("flag", {**LINE, "x": lambda at: at.x}, INTERCEPT, "bernoulli"),
            "count": oracle.Marker("count", LINE, INTERCEPT, "poisson", lambda at: np.log(at.weeks)),
        },
        {
            "death": oracle.Event("stop", cause(1), oracle.weibull, death),
            "other": oracle.Event("stop", cause(2), oracle.piecewise([2]), other),
        },
        kinks=[*edges, 2],
    )
    return Case(model, truth, visits, subjects, nodes=15)


def forms():
    """Every association form and interaction, on a bent trajectory with a step, under a P-spline."""
    visits, subjects = cohorts.awkward()
    spline = "bs(t, knots=[1.5], boundary=[0, 4])"
    model = jm.JointModel(
        {"y": jm.Marker(f"y ~ {spline} + I(t > 2) + log(t + 1):x + (log(t + 1) | id)")},
        {
            "death": jm.Event(
                "Surv(stop, cause > 0) ~ x:t + value(y)*sex + value(y):log(t + 1) + slope(y):x + area(y)"
                " + average(y):x + ranef(y):x",
                knots=[1, 2.5],
            )
        },
        time="t",
    )
    fixed = {
        **INTERCEPT,
        **numbered(spline, oracle.bs([0, 1.5, 4])),
        "I(t > 2)": lambda at: at.t > 2,
        "log(t + 1):x": lambda at: np.log1p(at.t) * at.x,
    }
    terms = {
        "x:t": lambda at, read: at.x * at.t,
        **reads("value", "y"),
        "sex[T.m]": lambda at, read: male(at),
        "value(y):sex[T.m]": lambda at, read: read.value("y", at) * male(at),
        "value(y):log(t + 1)": lambda at, read: read.value("y", at) * np.log1p(at.t),
        "slope(y):x": lambda at, read: read.slope("y", at) * at.x,
        **reads("area", "y"),
        "average(y):x": lambda at, read: read.average("y", at) * at.x,
        "ranef(y)[Intercept]:x": lambda at, read: read.ranef("y:Intercept", at) * at.x,
        "ranef(y)[log(t + 1)]:x": lambda at, read: read.ranef("y:log(t + 1)", at) * at.x,
    }
    truth = oracle.Model(
        {"y": oracle.Marker("y", fixed, {**INTERCEPT, "log(t + 1)": lambda at: np.log1p(at.t)})},
        {
            "death": oracle.Event(
                "stop", lambda person: person["cause"] > 0, oracle.pspline([0, 1, 2.5, 4]), terms
            )
        },
        kinks=[1, 1.5, 2, 2.5],
    )
    return Case(model, truth, visits, subjects, nodes=41)


def projected():
    """Five random effects that the hazard sees through two directions."""
    visits, subjects = cohorts.awkward()
    model = jm.JointModel(
        {
            "y": jm.Marker("y ~ t*x + (t | id)"),
            "v": jm.Marker("v ~ t + (t | id)"),
            "w": jm.Marker("w ~ t + (1 | id)"),
        },
        {
            "death": jm.Event(
                "Surv(stop, cause > 0) ~ value(y) + value(v) + value(w) + slope(v) + average(y) + value(v):x",
                baseline="weibull",
            )
        },
        time="t",
    )
    terms = {
        **reads("value", "y"),
        **reads("value", "v"),
        **reads("value", "w"),
        **reads("slope", "v"),
        **reads("average", "y"),
        "value(v):x": lambda at, read: read.value("v", at) * at.x,
    }
    truth = oracle.Model(
        {
            "y": oracle.Marker("y", {**LINE, "x": lambda at: at.x, "t:x": lambda at: at.t * at.x}, LINE),
            "v": oracle.Marker("v", LINE, LINE),
            "w": oracle.Marker("w", LINE, INTERCEPT),
        },
        {"death": oracle.Event("stop", lambda person: person["cause"] > 0, oracle.weibull, terms)},
    )
    return Case(model, truth, visits, subjects, nodes=7)


def projected_beside_binary():
    """Two events with a projection each, a random effect that cannot be projected, and delayed entry."""
    visits, subjects = cohorts.awkward()
    subjects = subjects.assign(entry=subjects["entry"] * (subjects["id"] % 2))
    markers = {name: jm.Marker(f"{name} ~ t + (log(t + 1) | id)") for name in "yv"}
    model = jm.JointModel(
        {"flag": jm.Marker("flag ~ 1 + (1 | id)", family="bernoulli"), **markers},
        {
            "death": jm.Event(
                "Surv(entry, stop, cause == 1) ~ value(y) + value(v) + value(flag)", baseline="exponential"
            ),
            "other": jm.Event(
                "Surv(entry, stop, cause == 2) ~ slope(y) + slope(v):x", baseline="exponential"
            ),
        },
        time="t",
    )
    bent = {**INTERCEPT, "log(t + 1)": lambda at: np.log1p(at.t)}
    death = {**reads("value", "y"), **reads("value", "v"), **reads("value", "flag")}
    other = {**reads("slope", "y"), "slope(v):x": lambda at, read: read.slope("v", at) * at.x}
    truth = oracle.Model(
        {
            "flag": oracle.Marker("flag", INTERCEPT, INTERCEPT, "bernoulli"),
            **{name: oracle.Marker(name, LINE, bent) for name in "yv"},
        },
        {
            "death": oracle.Event("stop", cause(1), oracle.exponential, death, "entry"),
            "other": oracle.Event("stop", cause(2), oracle.exponential, other, "entry"),
        },
    )
    return Case(model, truth, visits, subjects, nodes=7)


def uneven_visits():
    """Two subjects have a hundred times the visits of the rest, and so a batch of their own."""
    visits, subjects = cohorts.awkward()
    often = visits[visits["id"].isin([2, 5])]
    visits = pd.concat([visits, *(often.assign(t=often["t"] * k / 100) for k in range(1, 100))])
    model = jm.JointModel({"flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli")}, time="t")
    truth = oracle.Model({"flag": oracle.Marker("flag", LINE, INTERCEPT, "bernoulli")})
    return Case(model, truth, visits.drop_duplicates(["id", "t"]), subjects, nodes=31)


def delayed_entry(origin):
    """Competing events and a diagnosis that ends nothing, in a cohort where everyone enters after 0."""
    visits, subjects = cohorts.awkward()
    subjects = subjects[subjects["stop"] > 0]
    visits = visits[visits["id"].isin(subjects["id"])]
    model = jm.JointModel(
        {"y": jm.Marker("y ~ poly(t, 2) + (t | id)")},
        {
            "death": jm.Event("Surv(entry, stop, cause == 1) ~ x + value(y)", baseline="weibull"),
            "other": jm.Event("Surv(entry, stop, cause == 2) ~ area(y)", baseline="exponential"),
            "illness": jm.Event(
                "Surv(entry, onset, diagnosed) ~ average(y)", baseline="exponential", terminal=False
            ),
        },
        time="t",
        origin=origin,
    )
    curve = oracle.poly(visits.loc[visits["y"].notna(), "t"].to_numpy(), 2)
    death = {"x": lambda at, read: at.x, **reads("value", "y")}
    truth = oracle.Model(
        {"y": oracle.Marker("y", {**INTERCEPT, **numbered("poly(t, 2)", curve)}, LINE)},
        {
            "death": oracle.Event("stop", cause(1), oracle.weibull, death, "entry"),
            "other": oracle.Event("stop", cause(2), oracle.exponential, reads("area", "y"), "entry"),
            "illness": oracle.Event(
                "onset",
                lambda person: person["diagnosed"],
                oracle.exponential,
                reads("average", "y"),
                "entry",
                terminal=False,
            ),
        },
        origin=subjects["entry"].min() if origin is None else origin,
    )
    return Case(model, truth, visits, subjects, nodes=31)


def changing_covariates():
    """A dose carried forward, in the hazard and in the marker that it reads, with delayed entry."""
    visits, subjects = cohorts.awkward()
    subjects = subjects.assign(entry=subjects["entry"] * (subjects["id"] % 2))
    model = jm.JointModel(
        {"y": jm.Marker("y ~ t*dose + first(score) + (dose | id)")},
        {
            "death": jm.Event(
                "Surv(entry, stop, cause > 0) ~ dose + first(score) + last(score) + value(y) + slope(y):x"
                " + area(y) + average(y):dose",
                baseline="exponential",
            )
        },
        time="t",
    )
    dose = {"dose": lambda at: at.dose}
    fixed = {
        **LINE,
        **dose,
        "t:dose": lambda at: at.t * at.dose,
        "first(score)": lambda at: at.first("score"),
    }
    terms = {
        "dose": lambda at, read: at.dose,
        "first(score)": lambda at, read: at.first("score"),
        "last(score)": lambda at, read: at.score,
        **reads("value", "y"),
        "slope(y):x": lambda at, read: read.slope("y", at) * at.x,
        **reads("area", "y"),
        "average(y):dose": lambda at, read: read.average("y", at) * at.dose,
    }
    truth = oracle.Model(
        {"y": oracle.Marker("y", fixed, {**INTERCEPT, **dose})},
        {
            "death": oracle.Event(
                "stop", lambda person: person["cause"] > 0, oracle.exponential, terms, "entry"
            )
        },
    )
    return Case(model, truth, visits, subjects, nodes=25)


BUILDERS = {
    "families": families,
    "forms": forms,
    "projected": projected,
    "projected_beside_binary": projected_beside_binary,
    "uneven_visits": uneven_visits,
    "entry_after_earliest": functools.partial(delayed_entry, None),
    "entry_after_origin": functools.partial(delayed_entry, 0.0),
    "changing_covariates": changing_covariates,
}
QUICK = ("families", "forms", "changing_covariates")


@functools.cache
def case_named(name):
    return BUILDERS[name]()
