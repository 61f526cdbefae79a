"""The cost of one gradient, and of compiling it, as markers are added."""

from statistics import median

from benchmarks.bench import Bench, Result, can_pin
from benchmarks.cohorts import Parameters, simulate, true_parameters
from benchmarks.models import pbc_lines, simulated_lines
from benchmarks.packages import jmjax_calls, jmjax_gradient
from benchmarks.report import Section, Target, figure, seconds, verdict

# Published with the design, not measured here: microseconds per subject per gradient on one core, by
# simulated subjects (`None` for the PBC trial) and markers.
PROTOTYPE_MICROSECONDS = {(None, 1): 13, (100_000, 1): 8, (None, 7): 29, (10_000, 20): 70}
GRADIENT_TARGET = 2
# Compilation is compared on cohorts of one size, so that only the markers differ.
FEW_MARKERS, MANY_MARKERS = (10_000, 1), (10_000, 20)
COMPILE_RATIO_TARGET = 1.5


def measure(bench: Bench) -> Section:
    section, compiling = Section(), {}
    for case in (*PROTOTYPE_MICROSECONDS, FEW_MARKERS):
        size, markers = case
        name = f"{markers} marker{'s' * (markers > 1)}, " + (f"{size:,} simulated" if size else "PBC")
        runs = section.runs[name] = _gradients(bench, size, markers)
        cost = median(run["gradient_seconds"] / run["subjects"] for run in runs) * 1e6
        compiling[case] = median(run["compile_seconds"] for run in runs)
        section.rows.append(
            {
                "Model": name,
                "Parameters": str(runs[0]["parameters"]),
                "Gradient per subject": f"{figure(cost)} µs",
                "Trace and compile": seconds(compiling[case]),
            }
        )
        if prototype := PROTOTYPE_MICROSECONDS.get(case):
            section.targets.append(
                Target(
                    f"Gradient per subject, {name}",
                    f"{figure(cost)} µs",
                    f"prototype {prototype} µs",
                    f"{figure(prototype / cost)}x",
                    f"at least {GRADIENT_TARGET}x",
                    verdict(prototype / cost >= GRADIENT_TARGET),
                )
            )
    ratio = compiling[MANY_MARKERS] / compiling[FEW_MARKERS]
    section.targets.append(
        Target(
            f"Trace and compile, {MANY_MARKERS[1]} markers",
            seconds(compiling[MANY_MARKERS]),
            f"{FEW_MARKERS[1]} marker {seconds(compiling[FEW_MARKERS])}",
            f"{figure(ratio)}x",
            f"at most {COMPILE_RATIO_TARGET}x",
            verdict(ratio <= COMPILE_RATIO_TARGET),
        )
    )
    section.notes = [
        ("Pinned to one core" if can_pin() else "**Not pinned to one core**, which this system cannot do")
        + ", with 25 nodes over the random effects and 15 in time, at the fitted parameters for PBC and the "
        "true ones for simulated cohorts. Compilation is the first gradient's time less a later one's, with "
        "no cache. The prototype's figures are published ones, not measured in this run."
    ]
    return section


def _gradients(bench: Bench, size: int | None, markers: int) -> list[Result]:
    parameters: Parameters = {}
    if size:
        model, cohort = simulated_lines(markers), bench.write(simulate(size, markers))
        parameters = true_parameters(markers)
    else:
        model, cohort = pbc_lines(markers, "weibull"), bench.write(bench.read("pbc"))
        for part, term, estimate, _ in jmjax_calls(bench, model, cohort)["summary"]:
            parameters.setdefault(part, {})[term] = estimate
    return [jmjax_gradient(bench, model, cohort, parameters) for _ in range(bench.repeats)]
