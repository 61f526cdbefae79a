"""PBC as event histories, and models that use every argument of `Event` between them."""

import numpy as np
import pandas as pd

import jmjax as jm

DEATH = "Surv(years, status == 'dead') ~ "
TRANSPLANT = "Surv(years, status == 'transplant') ~ "
FLARE = "Surv(start, stop, flare) ~ "
BILI = {"bili": jm.Marker("log(bili) ~ year + (1 | id)")}


def pbc():
    """`(visits, subjects, tables)`. A flare is a visit with spiders, and `swollen` holds between visits."""
    visits, subjects = jm.datasets.pbc()
    subjects = subjects.merge(jm.onset(visits, "ascites == 1", time="year"))
    subjects["ill_at"] = (subjects["lower"] + np.minimum(subjects["upper"], subjects["years"])) / 2
    seen = visits.merge(subjects[["id", "years"]]).query("year < years")
    following = seen.groupby("id")[["year", "spiders"]].shift(-1)
    flares = pd.DataFrame(
        {
            "id": seen["id"],
            "start": seen["year"],
            "stop": following["year"].fillna(seen["years"]),
            "flare": following["spiders"] == 1,
            "swollen": np.where(seen["edema"] > 0, "yes", "no"),
        }
    )
    states = {"ill": "ill_at", "dead": ("years", "status == 'dead'")}
    stays = jm.transitions(subjects, states, initial="well", end="years")
    return visits, subjects, {"flares": flares, "stays": stays}


def arguments(model, visits, subjects, tables):
    """Those that this model reads."""
    return {
        "visits": visits,
        "subjects": subjects,
        "tables": {name: tables[name] for name in model.spec.tables},
    }


def recurrent(**options):
    events = {
        "flare": jm.Event(
            FLARE + "swollen + log(count(flare) + 1) + value(bili) + (1 | id)",
            "weibull",
            table="flares",
            recurrent=True,
            clock="reset",
            frailty="gamma",
        ),
        "death": jm.Event(
            DEATH + "strata(sex) + ns(value(bili), 2) + ranef(flare)", "gompertz", time_offset="age"
        ),
    }
    return jm.JointModel(BILI, events, time="year", covariance="blocks", **options)


def multistate(**options):
    events = {
        "ascites": jm.Event(
            "Interval(lower, upper) ~ value(bili)", "exponential", transition=("well", "ill")
        ),
        "death": jm.Event(DEATH + "age + value(bili)", "exponential", transition=("well", "dead")),
        "late_death": jm.Event(
            DEATH + "age + value(bili, lag=1)",
            "exponential",
            transition=("ill", "dead"),
            shared={"age": "death"},
        ),
    }
    return jm.JointModel(BILI, events, time="year", **options)


def stepped(**options):
    events = {
        "death": jm.Event(DEATH + "ps(age) + strata(sex) + value(bili)", "cox"),
        "transplant": jm.Event(TRANSPLANT + "age", "discrete", knots=[3, 6], link="cloglog"),
    }
    return jm.JointModel(BILI, events, time="year", **options)


def cured(**options):
    events = {
        "death": jm.Event(DEATH + "drug + value(bili)", "loglogistic", scale="aft"),
        "transplant": jm.Event(TRANSPLANT + "ranef(bili)", "piecewise", knots=[4], cure="~ scale(age)"),
    }
    return jm.JointModel(BILI, events, time="year", **options)
