"""Time jmjax's default `sample()` with each seed in turn. Arguments: ANSWER MODEL_JSON COHORT SEED..."""

import json
import sys
import time
from pathlib import Path

import pandas as pd

from benchmarks.workers.fit import peak_bytes
from jmjax import JointModel


def main(answer: str, model: str, cohort: str, *seeds: str) -> None:
    visits, subjects = (pd.read_csv(Path(cohort, name)) for name in ("visits.csv", "subjects.csv"))
    tables = {path.stem: pd.read_csv(path) for path in Path(cohort, "tables").glob("*.csv")}
    call_seconds = []
    for seed in seeds:
        start = time.perf_counter()
        summary = (
            JointModel.from_dict(json.loads(model))
            .sample(visits, subjects, tables=tables, seed=int(seed))
            .summary()
        )
        call_seconds.append(time.perf_counter() - start)
    print(summary.to_string())
    # Packages parameterise the baseline and the covariance differently, so these are not compared.
    compared = summary[(summary["part"] != "ranef") & ~summary["term"].str.startswith("log_hazard[")]
    compared = compared.set_index(compared["part"] + "/" + compared["term"])
    result = {
        "call_seconds": call_seconds,
        "peak_bytes": peak_bytes(),
        "estimates": compared["estimate"].to_dict(),
        "ess_bulk": compared["ess_bulk"].to_dict(),
        "r_hat": compared["r_hat"].to_dict(),
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
