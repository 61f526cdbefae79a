"""Time jmjax's `fit()` on each cohort in turn. Arguments: ANSWER MODEL_JSON COHORT..."""

import json
import resource
import sys
import time
from pathlib import Path

import pandas as pd

from jmjax import JointModel


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(answer: str, model: str, *cohorts: str) -> None:
    call_seconds = []
    for cohort in cohorts:
        visits, subjects = (pd.read_csv(Path(cohort, name)) for name in ("visits.csv", "subjects.csv"))
        tables = {path.stem: pd.read_csv(path) for path in Path(cohort).glob("tables/*.csv")}
        start = time.perf_counter()
        fit = JointModel.from_dict(json.loads(model)).fit(
            visits, subjects, tables=tables or None, progress=False
        )
        summary = fit.summary()
        call_seconds.append(time.perf_counter() - start)
    result = {
        "call_seconds": call_seconds,
        "peak_bytes": peak_bytes(),
        "log_likelihood": fit.log_likelihood,
        "summary": summary[["part", "term", "estimate", "std_error"]].to_numpy().tolist(),
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
