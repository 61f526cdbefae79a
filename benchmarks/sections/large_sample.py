"""`sample()` on 100,000 subjects."""

from benchmarks.bench import Bench
from benchmarks.cohorts import simulate, true_parameters
from benchmarks.inference import judge
from benchmarks.models import simulated_lines
from benchmarks.report import Section, Target, verdict

SUBJECTS = 100_000
MEMORY_TARGET_GIB = 4


def measure(bench: Bench) -> Section:
    section, model = Section(), simulated_lines(1)
    del model["events"]["death"]["baseline"]
    truth = {(part, term): value for part, own in true_parameters(1).items() for term, value in own.items()}
    del truth["death", "Intercept"], truth["death", "shape"]
    judge(bench, section, "sample", model, bench.write(simulate(SUBJECTS)), truth)
    peak, most = section.runs["sample"]["peak_bytes"] / 2**30, MEMORY_TARGET_GIB
    size = f"{peak:.2f} GiB"
    section.targets.append(Target("Peak memory", size, "", size, f"under {most} GiB", verdict(peak < most)))
    section.notes = [f"{SUBJECTS:,} subjects, one marker and a P-spline hazard. The time includes compiling."]
    return section
