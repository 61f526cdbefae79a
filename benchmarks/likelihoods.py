"""Check event processes against brute force: each likelihood, joint density and gradient, as Markdown.

These are the tests' models, and more combinations than the tests have time to compile.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np

import jmjax as jm

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import intensities
import oracle
import process_cases as known
from cases import CHECKED, INTERCEPT, TOLERANCE, cause
from intensities import Process, interval, once, rows_of
from process_cases import LEVEL, ONE_EFFECT, VALUE, Case, X, died, watched

GRADIENT_TOLERANCE = 1e-5
DEATH = "Surv(entry, stop, cause > 0)"
DEATH_ROWS = once("stop", died, "entry")
BETWEEN = interval("lower", "upper")


def accelerated_cure() -> Case:
    """Both cure models with late entry, and mixture cure of a recurrent event under AFT in calendar time."""
    visits, subjects = known.people()
    events = {
        "death": (
            jm.Event("Surv(entry, stop, cause == 1) ~ value(y)", "gompertz", scale="aft", cure="~ ranef(y)"),
            Process(
                once("stop", cause(1), "entry"),
                intensities.gompertz_law,
                VALUE,
                aft=True,
                cure=INTERCEPT | LEVEL,
            ),
        ),
        "other": (
            jm.Event(
                "Surv(entry, stop, cause == 2) ~ x", "weibull", cure="~ ranef(y)", cure_model="promotion"
            ),
            Process(
                once("stop", cause(2), "entry"), oracle.weibull, X, cure=INTERCEPT | LEVEL, promotion=True
            ),
        ),
        "flare": (
            jm.Event(
                "Surv(start, stop, kind == 1) ~ value(y)",
                "weibull",
                scale="aft",
                table="rows",
                recurrent=True,
                cure="~ x",
            ),
            Process(
                rows_of("rows", known.kind(1)),
                intensities.weibull_law,
                VALUE,
                terminal=False,
                recurrent=True,
                aft=True,
                cure=INTERCEPT | X,
            ),
        ),
    }
    return Case.of(ONE_EFFECT, events, visits, subjects, {"rows": known.episodes(subjects)})


def spline_tail() -> Case:
    """Promotion with a P-spline and its zero tail, on the age scale."""
    visits, subjects = known.people()
    subjects = subjects.assign(age=1.0, cause=subjects["cause"] * (subjects["stop"] < 3.2))
    tail = subjects.loc[died(subjects), "stop"].max()
    event = jm.Event(
        f"{DEATH} ~ value(y)", knots=[2, 3], time_offset="age", cure="~ x + ranef(y)", cure_model="promotion"
    )
    twin = Process(
        DEATH_ROWS,
        oracle.pspline([1, 2, 3, tail + 1]),
        VALUE,
        time_offset="age",
        cure=INTERCEPT | X | LEVEL,
        promotion=True,
        tail=tail,
        knots=(2, 3),
    )
    return Case.of(ONE_EFFECT, {"death": (event, twin)}, visits, subjects, kinks=[tail])


def exact_illness() -> Case:
    """A row a subject, with strata, AFT on a reset clock, cure of a transition and a later origin."""
    visits, subjects = known.people()
    subjects = subjects[subjects["stop"] > 0].assign(entry=np.maximum(subjects["entry"], 0.3))
    subjects["onset"] = subjects["onset"].where(subjects["diagnosed"] == 1, subjects["stop"])
    illness = once("onset", lambda person: person["diagnosed"], "entry")
    ways = {"illness": ("healthy", "ill"), "ill_death": ("ill", "dead")}
    events = {
        "illness": (
            jm.Event(
                "Surv(entry, onset, diagnosed) ~ value(y) + strata(sex)",
                "weibull",
                transition=ways["illness"],
                cure="~ x",
            ),
            Process(
                illness,
                oracle.weibull,
                VALUE,
                terminal=False,
                transition=ways["illness"],
                strata="sex",
                cure=INTERCEPT | X,
            ),
        ),
        "death": known.transition(DEATH, DEATH_ROWS, ("healthy", "dead"), "weibull"),
        "ill_death": (
            jm.Event(
                f"{DEATH} ~ value(y)", "loglogistic", transition=ways["ill_death"], clock="reset", scale="aft"
            ),
            Process(
                DEATH_ROWS,
                intensities.loglogistic_law,
                VALUE,
                transition=ways["ill_death"],
                reset=True,
                aft=True,
            ),
        ),
    }
    return Case.of(known.TWO_EFFECTS, events, visits[visits["id"] != 4], subjects, origin=0.3)


def unseen_on_the_age_scale() -> Case:
    """Illness-death with a binary marker, and knots that each subject meets at another time."""
    visits, subjects = known.people()

    def move(left: str, rows: object, states: tuple[str, str], knot: float, **more: object) -> tuple:
        event = jm.Event(
            f"{left} ~ value(flag)", "piecewise", knots=[knot], transition=states, time_offset="age"
        )
        terms = {"value(flag)": lambda at: at.value("flag")}
        own = {"terminal": states[1] == "dead", "transition": states, "time_offset": "age", "knots": (knot,)}
        return event, Process(rows, oracle.piecewise([knot]), terms, **own, **more)

    events = {
        "illness": move("Interval(lower, upper)", watched, ("healthy", "ill"), 2.0, between=BETWEEN),
        "death": known.transition(DEATH, DEATH_ROWS, ("healthy", "dead"), "exponential"),
        "ill_death": move(DEATH, DEATH_ROWS, ("ill", "dead"), 2.9),
    }
    markers = [{**a, **b} for a, b in zip(ONE_EFFECT, known.BINARY, strict=True)]
    kinks = [knot - age for knot in (2.0, 2.9) for age in subjects["age"].unique()]
    visits, subjects = known.early_visits(visits, subjects), known.with_intervals(subjects)
    return Case.of(markers, events, visits, subjects, nodes=15, kinks=kinks)


def counted_interval() -> Case:
    """Death reads whether an illness has happened, whose time is not seen."""
    visits, subjects = known.people()
    subjects = known.with_intervals(subjects.assign(entry=0.0))
    events = {
        "illness": (
            jm.Event("Interval(lower, upper) ~ value(y)", "weibull", terminal=False),
            Process(watched, oracle.weibull, VALUE, between=BETWEEN, terminal=False),
        ),
        "death": (
            jm.Event(f"{DEATH} ~ value(y) + count(illness)", "gompertz"),
            Process(
                DEATH_ROWS, intensities.gompertz, VALUE | {"count(illness)": lambda at: at.count("illness")}
            ),
        ),
    }
    return Case.of(ONE_EFFECT, events, known.early_visits(visits, subjects), subjects)


MORE = (accelerated_cure, spline_tail, exact_illness, unseen_on_the_age_scale, counted_interval)
BUILDERS = known.BUILDERS | {build.__name__: build for build in MORE}


def marginal_error(case: Case) -> float:
    parameters = case.parameters()
    found = case.bound.subject_log_likelihood(parameters)[:CHECKED]
    people = case.truth.subjects(parameters, case.visits, case.subjects.iloc[:CHECKED])
    return float(np.abs(found - np.array([person.log_likelihood(case.nodes) for person in people])).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(BUILDERS)}")
    print("| Model | Likelihood, worst subject | Joint density, a subject | Gradient |\n|---|---|---|---|")
    passed = True
    with jax.enable_x64(True):
        for name in parser.parse_args().names or BUILDERS:
            case = BUILDERS[name]()
            errors = marginal_error(case), abs(case.joint_error()) / len(case.subjects), case.gradient_error()
            passed &= bool(np.all(np.array(errors) < [TOLERANCE, TOLERANCE, GRADIENT_TOLERANCE]))
            print(f"| {name} | " + " | ".join(f"{error:.0e}" for error in errors) + " |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
