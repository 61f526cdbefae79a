"""Real cohorts that played no part in tuning jmjax, beside JM."""

from benchmarks.bench import Bench, MeasurementError, Skipped
from benchmarks.models import UNTUNED
from benchmarks.packages import jm_calls, jmjax_calls
from benchmarks.report import ABSENT, Section, figure, largest_gap, seconds


def measure(bench: Bench) -> Section:
    section = Section()
    for study in UNTUNED:
        try:
            _compare(bench, study, section)
        except Skipped as reason:
            section.notes.append(f"Skipped: {reason}.")
        except MeasurementError as error:
            section.notes.append(f"**Failed** on {study}: {error}")
            section.failed = True
    if section.rows:
        section.notes.append(
            "One run each: a straight-line marker and a Weibull hazard on its value, both packages at their "
            "defaults. The first call compiles, with no cache. Gaps are in jmjax's standard errors, and each "
            "log-likelihood is the package's own."
        )
    return section


def _compare(bench: Bench, study: str, section: Section) -> None:
    case, cohort = UNTUNED[study], bench.read(study)
    folder = bench.write(cohort)
    ours = section.runs[f"{study} jmjax"] = jmjax_calls(bench, case.model, folder, folder)
    first, second = ours["call_seconds"]
    row = {
        "Cohort": study,
        "Subjects": str(len(cohort.subjects)),
        "First call": seconds(first),
        "Second call": seconds(second),
        "Log-likelihood": f"{ours['log_likelihood']:.2f}",
        "JM": "failed",
    }
    section.rows.append(row)
    jm = section.runs[f"{study} JM"] = jm_calls(bench, case, folder)
    if jm is None:
        row["JM"] = ABSENT
        return
    (theirs,) = jm["call_seconds"]
    row |= {
        "JM": seconds(theirs) + ("" if jm["converged"] else ", not converged"),
        "JM's log-likelihood": f"{jm['log_likelihood']:.2f}",
        "JM / first": f"{figure(theirs / first)}x",
        "JM / second": f"{figure(theirs / second)}x",
        "Largest gap": largest_gap(ours, jm),
    }
