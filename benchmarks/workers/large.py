"""Fit a cohort from Parquet. Arguments: ANSWER MODEL_JSON FOLDER [float32]."""

import json
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.workers.fit import peak_bytes
from jmjax import JointModel


def main(answer: str, model: str, folder: str, *more: str) -> None:
    start, cpu = time.perf_counter(), time.process_time()
    tables = [
        pq.read_table(sorted(Path(folder).glob(f"{name}-*.parquet"))) for name in ("visits", "subjects")
    ]
    precision = "float32" if "float32" in more else None
    fit = JointModel.from_dict(json.loads(model)).fit(*tables, precision=precision, progress=False)
    result = {
        "summary": fit.summary()[["part", "term", "estimate", "std_error"]].to_numpy().tolist(),
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu,
        "peak_bytes": peak_bytes(),
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
