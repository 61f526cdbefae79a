"""Four markers and nine recurrent events with frailties, by `fit()` and by `sample()`."""

from benchmarks import infections
from benchmarks.bench import Bench
from benchmarks.cohorts import Cohort
from benchmarks.inference import judge
from benchmarks.report import Section

SUBJECTS = 500


def measure(bench: Bench) -> Section:
    visits, subjects, tables = infections.simulate(SUBJECTS)
    section, folder = Section(), bench.write(Cohort(visits, subjects))
    (folder / "tables").mkdir()
    for name, rows in tables.items():
        rows.to_csv(folder / "tables" / f"{name}.csv", index=False)
    for call in ("fit", "sample"):
        judge(bench, section, call, infections.model(), folder, infections.truth())
    events = sum(rows["event"].sum() for rows in tables.values())
    section.notes = [
        f"{SUBJECTS} subjects with {len(visits):,} visits and {events:,} events. Three Gaussian markers and "
        "a binary one are each read by nine P-spline hazards. The markers' seven effects are correlated, "
        "and so are the nine frailties. Times include compiling. A z is an estimate's distance from the "
        "truth in standard errors."
    ]
    return section
