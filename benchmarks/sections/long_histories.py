"""A few subjects with 10,000 visits, among many with ten."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import biobank
from benchmarks.bench import Bench
from benchmarks.cohorts import MEAN_LINE, SIGMA
from benchmarks.report import Section, seconds
from benchmarks.sections.million import at_most, fit

SUBJECTS, LONG, VISITS = 100_000, 3, 10_000
TIME_RATIO_TARGET = 1.25
GAUSSIAN = {"formula": "y1 ~ year + (year | id)"}
BINARY = {"formula": "y1 > 1 ~ year + (1 | id)", "family": "bernoulli"}
CASES = {
    "Gaussian marker": (GAUSSIAN, "age"),
    "binary marker": (BINARY, "age"),
    "covariate that changes at each visit": (GAUSSIAN, "age + dose"),
}


def write(folder: Path, long: int) -> int:
    """The first subjects get the long histories, on the mean line. Returns the number of visits."""
    random = np.random.default_rng(0)
    visits, subjects = (table.to_pandas() for table in biobank.simulate(np.arange(SUBJECTS), 1, random))
    ids = subjects["id"][:long]
    year = np.outer(subjects["years"][:long], np.arange(VISITS) / VISITS).ravel()
    values = random.normal(MEAN_LINE["Intercept"] + MEAN_LINE["year"] * year, SIGMA)
    dense = pd.DataFrame({"id": ids.repeat(VISITS), "year": year, "y1": values})
    visits = pd.concat([visits[~visits["id"].isin(ids)], dense], ignore_index=True)
    visits.assign(dose=random.normal(size=len(visits))).to_parquet(folder / "visits-0.parquet")
    subjects.to_parquet(folder / "subjects-0.parquet")
    return len(visits)


def measure(bench: Bench) -> Section:
    section, folders = Section(), [bench.new_folder(), bench.new_folder()]
    counts = list(map(write, folders, (0, LONG)))
    for name, (marker, terms) in CASES.items():
        death = {"formula": f"Surv(years, status == 'dead') ~ {terms} + value(y1)", "baseline": "weibull"}
        model = {"time": "year", "markers": {"y1": marker}, "events": {"death": death}}
        plain, long = section.runs[name] = [fit(bench, model, folder, "twice") for folder in folders]
        times = long["second"]["seconds"], "without them", plain["second"]["seconds"]
        section.targets.append(
            at_most(f"{LONG} subjects with {VISITS:,} visits, {name}", *times, TIME_RATIO_TARGET)
        )
        section.rows.append(
            {"Model": name}
            | {
                f"{call} call, {which}": seconds(own["seconds"])
                for which, run in (("without", plain), ("with", long))
                for call, own in (("First", run), ("Second", run["second"]))
            }
        )
    section.notes = [
        f"{SUBJECTS:,} subjects, with {counts[0]:,} visits without the long histories and {counts[1]:,} with "
        "them. The targets are for second calls; a first also compiles a shape for the long ones."
    ]
    return section
