"""Time predictions and scores from landmark 3. Arguments: ANSWER MODEL_JSON VERB FITTED_COHORT COHORT."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import pandas as pd

from benchmarks.workers.fit import peak_bytes
from jmjax import JointModel

# Past this many subjects, a call is timed once after a small one that compiles.
SMALL = 1000
COLUMNS = ["risk", "lower", "upper"]


def timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(answer: str, model: str, verb: str, *cohorts: str) -> None:
    fitted, (visits, subjects) = (
        [pd.read_csv(Path(cohort, name)) for name in ("visits.csv", "subjects.csv")] for cohort in cohorts
    )
    result = getattr(JointModel.from_dict(json.loads(model)), verb)(*fitted)

    def among(ids: Any) -> list[pd.DataFrame]:
        return [table[table["id"].isin(ids)] for table in (visits, subjects)]

    at_risk = among(subjects.loc[subjects["years"] > 3, "id"])
    calls = {
        "predict": lambda tables: result.predict_risk(*tables, landmark=3, times=5),
        "score": lambda tables: result.score(*tables, landmark=3, horizon=5),
    }
    found: dict[str, Any] = {"first": {}, "seconds": {}}
    for (name, call), tables in zip(calls.items(), (at_risk, (visits, subjects)), strict=True):
        found["first"][name] = timed(lambda call=call: call(among(at_risk[1]["id"][:SMALL])))
        repeats = 9 if len(subjects) <= SMALL else 1
        found["seconds"][name] = median(timed(lambda c=call, t=tables: c(t)) for _ in range(repeats))
    found["peak_bytes"] = peak_bytes()

    # Each patient is new, and they differ in their numbers of visits.
    patients = [among([id]) for id in at_risk[1]["id"][:21]]
    each = [timed(lambda tables=tables: result.predict_risk(*tables, within=[2, 5])) for tables in patients]
    found["first"]["one"], found["seconds"]["one"], found["slowest"] = (
        each[0],
        median(each[1:]),
        max(each[1:]),
    )
    if len(subjects) <= SMALL:
        usual, close = (
            result.predict_risk(*at_risk, landmark=3, times=[5, 8], draws=n) for n in (None, 32768)
        )
        gaps = (usual[COLUMNS] - close[COLUMNS])[usual["time"] == 5]
        found["errors"] = ((gaps**2).mean() ** 0.5).to_dict()
        found["risks"] = {f"{row.id} {row.time:g}": row.risk for row in usual.itertuples()}
    Path(answer).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
