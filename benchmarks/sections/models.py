"""Larger models of the PBC trial, in jmjax alone."""

from benchmarks.bench import Bench, MeasurementError
from benchmarks.models import pbc_competing, pbc_lines, pbc_mixed_types
from benchmarks.packages import jmjax_calls
from benchmarks.report import Section, seconds

MODELS = {
    "1 marker": pbc_lines(1, "pspline"),
    "1 marker, competing events": pbc_competing(),
    "3 markers, one of them binary": pbc_mixed_types(),
    "7 markers": pbc_lines(7, "pspline"),
}


def measure(bench: Bench) -> Section:
    cohort = bench.write(bench.read("pbc"))
    section = Section(
        notes=["One run each, with the default P-spline baseline. The first call compiles, with no cache."]
    )
    for name, model in MODELS.items():
        try:
            run = section.runs[name] = jmjax_calls(bench, model, cohort, cohort)
        except MeasurementError as error:
            section.notes.append(f"**Failed** on {name}: {error}")
            section.failed = True
            continue
        first, second = run["call_seconds"]
        section.rows.append(
            {
                "PBC model": name,
                "First call": seconds(first),
                "Second call": seconds(second),
                "Log-likelihood": f"{run['log_likelihood']:.2f}",
            }
        )
    return section
