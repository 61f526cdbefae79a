"""Recurrent events, transitions and the age scale: real fits, and `sample()` beside JMbayes2."""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from benchmarks import command
from benchmarks.bench import WORKERS, Bench, Skipped
from benchmarks.cohorts import Cohort
from benchmarks.machine import describe
from benchmarks.models import Model
from benchmarks.packages import jmjax_samples, r_version, r_versions
from benchmarks.report import Section, seconds
from benchmarks.sampling import JMBAYES2_DEFAULT_SEED, cells, speed_of
from jmjax import JointModel
from jmjax.data.design import freeze
from jmjax.runtime.threads import cores

TARGET, SUBJECTS = 10, 500
COLORECTAL = {
    "time": "year",
    "covariance": "blocks",
    # One visit is recorded after its subject's death.
    "late_visits": "drop",
    "markers": {"size": {"formula": "tumor_size ~ year + year:treatment + (year | id)"}},
    "events": {
        "lesion": {
            "formula": "Surv(start, stop, new_lesion) ~ treatment + value(size) + (1 | id)",
            "table": "events",
            "recurrent": True,
        },
        "death": {"formula": "Surv(years, status) ~ treatment + C(who_ps) + value(size) + ranef(lesion)"},
    },
}
PAQUID = {
    "time": "year",
    "markers": {"fluency": {"formula": "ist ~ year * I(age_entry - 75) + cep + (year | id)"}},
    "events": {
        "dementia": {
            "formula": "Surv(years, status) ~ cep + male + value(fluency)",
            "time_offset": "age_entry",
            "terminal": False,
        }
    },
}


def real_fit(study: str, model: Model, bench: Bench) -> Section:
    (visits, subjects), joint = bench.read(study), JointModel.from_dict(model)
    if bench.data is None:
        raise Skipped("give the cohorts' folder with --data")
    tables = {name: pd.read_csv(bench.data / f"{study}_{name}.csv") for name in joint.spec.tables}
    subjects = subjects[subjects["years"] > 0]
    visits, times = visits[visits["id"].isin(subjects["id"])], []
    for _ in range(2):
        start = time.perf_counter()
        summary = joint.fit(visits, subjects, tables=tables).summary()
        times.append(seconds(time.perf_counter() - start))
    rows = [
        {"Term": f"{row.part}: {row.term}", "Estimate": f"{row.estimate:.3f}", "SE": f"{row.std_error:.3f}"}
        for row in summary.itertuples()
        if not row.term.startswith("log_hazard")
    ]
    return Section(rows=rows, notes=[f"A first call takes {times[0]}, and a second {times[1]}."])


@dataclass(frozen=True)
class Simulated:
    """Drawn with Weibull baselines, and fitted with each package's default ones."""

    events: dict[str, dict[str, Any]]
    truth: dict[str, dict[str, float]]
    # JMbayes2's name for the recurrent event's clock.
    recurrent: str

    def model(self, baseline: str) -> Model:
        events = {name: event | {"baseline": baseline} for name, event in self.events.items()}
        markers = {"y": {"formula": "y ~ year + (year | id)"}}
        return {"time": "year", "covariance": "blocks", "markers": markers, "events": events}

    def draw(self) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, pd.DataFrame]]:
        line = {"sd(y:Intercept)": 1.0, "sd(y:year)": 0.18, "cor(y:Intercept,y:year)": 0.4}
        truth = self.truth | {"y": {"Intercept": 0.5, "year": 0.15, "sigma": 0.35}}
        truth["ranef"] = line | truth.get("ranef", {})
        arms = pd.DataFrame({"treated": [0, 1] * (SUBJECTS // 2)})
        plan = {"visit_times": range(8), "jitter": 0.25, "follow_up": 8, "dropout": 0.03, "seed": 1}
        return JointModel.from_dict(self.model("weibull")).simulate(truth, arms, **plan)


def _move(origin: str, target: str) -> dict[str, Any]:
    formula = f"Surv(start, stop, to == {target!r}) ~ treated + value(y)"
    return {"formula": formula, "table": "states", "transition": [origin, target]}


def _hazard(intercept: float, association: float) -> dict[str, float]:
    return {"Intercept": intercept, "shape": 1.2, "treated": -0.3, "value(y)": association}


SIMULATED = {
    "recurrent": Simulated(
        {
            "flare": {
                "formula": "Surv(start, stop, flare) ~ treated + value(y) + (1 | id)",
                "table": "flares",
                "recurrent": True,
                "clock": "reset",
            },
            "death": {"formula": "Surv(years, status) ~ treated + value(y) + ranef(flare)"},
        },
        {
            "flare": _hazard(-1.6, 0.4),
            "death": _hazard(-3.8, 0.8) | {"ranef(flare)[Intercept]": 0.7},
            "ranef": {"sd(flare:Intercept)": 0.6},
        },
        "gap",
    ),
    "multistate": Simulated(
        {"illness": _move("well", "ill"), "death": _move("well", "dead"), "late_death": _move("ill", "dead")},
        {"illness": _hazard(-2.8, 0.6), "death": _hazard(-3.6, 0.6), "late_death": _hazard(-2.8, 0.8)},
        "no",
    ),
}


def beside_jmbayes2(case: Simulated, bench: Bench) -> Section:
    (visits, subjects, tables), model = case.draw(), case.model("pspline")
    folder = bench.write(Cohort(visits, subjects))
    (folder / "tables").mkdir()
    for name, table in tables.items():
        table.to_csv(folder / "tables" / f"{name}.csv", index=False)
    _stacked(model, visits, subjects, tables).to_csv(folder / "rows.csv", index=False)
    runs = {"second call": jmjax_samples(bench, model, folder, 1, 2)}
    runs["whole process"] = jmjax_samples(bench, model, folder, 1)
    peer, rows, notes = None, [], []
    if r_version("JMbayes2"):
        driver = ["Rscript", WORKERS / "jmbayes2_rows.R"]
        peer = bench.ask(driver, folder, cores(), JMBAYES2_DEFAULT_SEED, case.recurrent)
        for name, run in (("jmjax", runs["second call"]), ("JMbayes2", peer)):
            means = (f"{term} {value:.2f}" for term, value in run["estimates"].items())
            notes.append(f"Posterior means from {name}: {', '.join(means)}.")
    for whole, (name, run) in enumerate(runs.items()):
        theirs = speed_of(peer, bool(whole)) if peer else None
        rows += (
            [{"Timed": f"JMbayes2, {'whole process' if whole else 'call'}"} | cells(theirs, None, None)]
            if theirs
            else []
        )
        rows.append({"Timed": f"jmjax, {name}"} | cells(speed_of(run, bool(whole)), theirs, TARGET))
    return Section(rows=rows, notes=notes, runs=runs | {"JMbayes2": peer})


def _stacked(model: Model, visits: pd.DataFrame, subjects: pd.DataFrame, tables: Any) -> pd.DataFrame:
    """Every event's rows at risk in one table."""
    outcomes = freeze(JointModel.from_dict(model).spec, visits, subjects, tables).follow_up.outcomes
    return pd.concat(
        subjects[["id", "treated"]]
        .take((rows := outcome.spells).subject)
        .assign(start=rows.start, stop=rows.stop, status=rows.status * 1, process=name)
        for name, outcome in outcomes.items()
    )


def main() -> int:
    measures = {
        "colorectal": partial(real_fit, "colorectal", COLORECTAL),
        "paquid": partial(real_fit, "paquid", PAQUID),
        **{name: partial(beside_jmbayes2, case) for name, case in SIMULATED.items()},
    }
    parser = argparse.ArgumentParser(prog="python -m benchmarks.events", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=measures, metavar="CASE", help=", ".join(measures))
    options = command.parse(parser, repeats=1, timeout=3600)
    with command.open_bench(options) as bench:
        machine = describe(bench, r_versions("JMbayes2", "posterior"))
        sections = {name: command.measure(name, measures[name], bench) for name in options.only or measures}
    return command.finish("Event processes", machine, sections, options.json)


if __name__ == "__main__":
    sys.exit(main())
