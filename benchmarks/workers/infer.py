"""One call with its defaults, and its summary. Arguments: ANSWER MODEL_JSON COHORT fit|sample."""

import json
import sys
import time
from pathlib import Path

import pandas as pd

from benchmarks.workers.fit import peak_bytes
from jmjax import JointModel


def main(answer: str, model: str, cohort: str, call: str) -> None:
    visits, subjects = (pd.read_csv(Path(cohort, name)) for name in ("visits.csv", "subjects.csv"))
    tables = {path.stem: pd.read_csv(path) for path in Path(cohort, "tables").glob("*.csv")}
    infer = getattr(JointModel.from_dict(json.loads(model)), call)
    start, cpu = time.perf_counter(), time.process_time()
    found = infer(
        visits, subjects, tables=tables, progress=False, **({"seed": 1} if call == "sample" else {})
    )
    result = {
        "summary": found.summary().to_dict("list"),
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu,
        "peak_bytes": peak_bytes(),
    }
    if call == "sample":
        steps = found.samples.statistics["n_steps"]
        result |= {"draws": steps.size, "steps": steps.mean()}
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
