"""Fit simulated markers with common factors. Arguments: ANSWER MODEL_JSON SUBJECTS CALLS [sparse]."""

import json
import sys
import time
from pathlib import Path

from benchmarks import factors
from benchmarks.workers.large import timed
from benchmarks.workers.stages import on_each_stage
from jmjax import JointModel


def main(answer: str, model: str, subjects: str, calls: str, *more: str) -> None:
    described, timings, began = json.loads(model), [], {}
    on_each_stage(lambda stage: began.update({stage: time.perf_counter()}))
    cohort = factors.simulate(int(subjects), len(described["markers"]), factors.RANK, sparse="sparse" in more)
    for _ in range(int(calls)):
        fit, start = None, time.perf_counter()
        fit, times = timed(lambda: JointModel.from_dict(described).fit(*cohort, progress=False))
        timings.append(times | {"to_optimum": began["standard errors"] - start})
    assert fit is not None
    summary = fit.summary().set_index("term")
    truth = factors.true_correlation(len(described["markers"]), factors.RANK)[fit.design.layout.pairs]
    correlations = summary[summary.index.str.startswith("cor(")]
    result = {
        "calls": timings,
        "parameters": fit.design.layout.size,
        "associations": summary.filter(like="value(", axis=0)[["estimate", "std_error"]].to_dict("index"),
        "correlations_covered": float(
            ((correlations["lower"] < truth) & (truth < correlations["upper"])).mean()
        ),
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
