"""100,000 subjects in float32, beside the same fit in float64."""

import numpy as np

from benchmarks import biobank
from benchmarks.bench import Bench
from benchmarks.report import Section, Target, seconds, verdict
from benchmarks.sections.million import fit

SUBJECTS = 100_000
GAP_TARGET, STD_ERROR_TARGET = 0.05, 0.01


def measure(bench: Bench) -> Section:
    section = Section()
    for markers in (1, 10):
        folder, work = bench.new_folder(), f"{SUBJECTS:,} subjects, {markers} marker{'s' * (markers > 1)}"
        biobank.write(folder, SUBJECTS, markers)
        runs = [fit(bench, biobank.model(markers), folder, *more) for more in ([], ["float32"])]
        section.runs[work] = runs
        double, single = (np.array([row[2:] for row in run["summary"]], float).T for run in runs)
        gap = np.nanmax(abs(single[0] - double[0]) / double[1])
        change = np.nanmax(abs(single[1] / double[1] - 1))
        times = f"float32 {seconds(runs[1]['seconds'])}", f"float64 {seconds(runs[0]['seconds'])}"
        section.targets += [
            Target(
                f"{work}, largest gap",
                *times,
                f"{gap:.4f} standard errors",
                f"at most {GAP_TARGET}",
                verdict(gap <= GAP_TARGET),
            ),
            Target(
                f"{work}, largest change in a standard error",
                *times,
                f"{change:.2%}",
                f"at most {STD_ERROR_TARGET:.0%}",
                verdict(change <= STD_ERROR_TARGET),
            ),
        ]
    section.notes = [
        "Two competing Weibull hazards. Each time includes reading, compiling and standard errors. A float32 "
        "fit also compiles the float64 kernel, which checks it."
    ]
    return section
