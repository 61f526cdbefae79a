"""Running `fit()` or `sample()` on a simulated cohort, and judging it against the truth."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pandas as pd

from benchmarks.bench import Bench
from benchmarks.models import Model
from benchmarks.report import Section, Target, seconds, verdict

# The chance that a right answer has a term past the limit.
FALSE_ALARM = 0.01


def judge(
    bench: Bench,
    section: Section,
    call: str,
    model: Model,
    cohort: Path,
    truth: Mapping[tuple[str, str], float],
) -> None:
    """Add a row and a target. A call that does not converge raises, which fails the section."""
    worker = [sys.executable, "-m", "benchmarks.workers.infer"]
    runs = [bench.ask(worker, json.dumps(model), cohort, call) for _ in range(bench.repeats)]
    run = section.runs[call] = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    summary = pd.DataFrame(run["summary"]).set_index(["part", "term"])
    known = summary.loc[list(truth)]
    z = ((known["estimate"] - list(truth.values())) / known["std_error"]).to_numpy()
    row = {
        "Call": f"`{call}()`",
        "Time": seconds(run["seconds"]),
        "CPU time": seconds(run["cpu_seconds"]),
        "Peak memory": f"{run['peak_bytes'] / 2**30:.2f} GiB",
        "Root mean square z": f"{np.sqrt(np.mean(z**2)):.2f}",
        "Draws": "",
    }
    if call == "sample":
        row["Draws"] = (
            f"{run['draws']:,} of {run['steps']:.1f} steps; R-hat {summary['r_hat'].max():.3f}, "
            f"ESS {summary[['ess_bulk', 'ess_tail']].min(axis=None):,.0f}"
        )
    section.rows.append(row)
    worst, limit = abs(z).max(), NormalDist().inv_cdf(1 - FALSE_ALARM / 2 / len(z))
    work, wanted = f"`{call}()` converges and recovers {len(z)} terms", f"at most {limit:.1f}"
    section.targets.append(
        Target(work, seconds(run["seconds"]), "", f"largest z {worst:.1f}", wanted, verdict(worst <= limit))
    )
