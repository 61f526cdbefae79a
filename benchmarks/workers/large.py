"""Fit a cohort from Parquet.

Arguments: ANSWER MODEL_JSON FOLDER [float32] [twice] [predict] [memory=GIB] [job=PORT,RANK].
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.workers.fit import peak_bytes
from jmjax import DataError, JointModel, ModelError, connect
from jmjax.runtime import collectives
from jmjax.runtime.memory import VARIABLE


def timed(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    start, cpu = time.perf_counter(), time.process_time()
    value = call()
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu}
    return value, times | {"peak_bytes": peak_bytes()}


def run(model: JointModel, folder: str, more: tuple[str, ...]) -> dict[str, Any]:
    tables = [Path(folder, f"{name}-*.parquet") for name in ("visits", "subjects")]
    options = {"precision": "float32" if "float32" in more else None, "progress": False}
    fit, result = timed(lambda: model.fit(*tables, **options))
    result["summary"] = fit.summary()[["part", "term", "estimate", "std_error"]].to_numpy().tolist()
    if channel := collectives.state.channel:
        result["rounds"] = channel.rounds
    if "twice" in more:
        result["second"] = timed(lambda: model.fit(*tables, **options))[1]
    if "predict" in more:
        result["random_effects"] = timed(lambda: fit.random_effects(*tables))[1]
        risks, result["predict_risk"] = timed(lambda: fit.predict_risk(*tables, landmark=3, times=5))
        result["predict_risk"]["rows"] = len(risks)
    return result


def main(answer: str, model: str, folder: str, *more: str) -> None:
    limits = [each.removeprefix("memory=") for each in more if each.startswith("memory=")]
    if limits:
        os.environ[VARIABLE] = limits[0]
    for port, rank in (each.removeprefix("job=").split(",") for each in more if each.startswith("job=")):
        connect(f"127.0.0.1:{port}", 2, int(rank))
    try:
        result = run(JointModel.from_dict(json.loads(model)), folder, more)
    except (DataError, ModelError) as error:
        if not limits:
            raise
        result = {"refusal": str(error).replace(folder, "FOLDER"), "seconds": 0, "peak_bytes": peak_bytes()}
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
