"""How each package is started. A peer that is not installed gives `None`."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.bench import WORKERS, Bench, MeasurementError, Result
from benchmarks.cohorts import Parameters
from benchmarks.models import Model, OneMarker
from jmjax.runtime.threads import cores


def jmjax_calls(bench: Bench, model: Model, *cohorts: Path) -> Result:
    """One `fit()` on each cohort in turn, in one process. The estimates are the last call's."""
    return bench.ask([sys.executable, "-m", "benchmarks.workers.fit"], json.dumps(model), *cohorts)


def _toml_pairs(mapping: dict[str, Any]) -> list[str]:
    def written(value: Any) -> str:
        return f"{{{', '.join(_toml_pairs(value))}}}" if isinstance(value, dict) else json.dumps(value)

    return [f"{json.dumps(key)} = {written(value)}" for key, value in mapping.items()]


def jmjax_process(bench: Bench, model: Model, cohort: Path, cache: Path, *command: str) -> float:
    """Seconds for `jmjax fit` or another `command`, from start to exit."""
    further = {path.stem: f"tables/{path.name}" for path in cohort.glob("tables/*.csv")}
    given = {"visits": model.get("markers") and "visits.csv", "subjects": "subjects.csv", "tables": further}
    data = {key: value for key, value in given.items() if value}
    config = cohort / "config.toml"
    config.write_text("\n".join(_toml_pairs({**model, "data": data})))
    return bench.run([sys.executable, "-m", "jmjax", *(command or ["fit"]), config], cache=cache)


def jmjax_samples(bench: Bench, model: Model, cohort: Path, *seeds: int) -> Result:
    """One `sample()` with each seed in turn, in one process with an empty cache. The last gives the ESS."""
    worker = [sys.executable, "-m", "benchmarks.workers.sample"]
    return bench.ask(worker, json.dumps(model), cohort, *seeds, cache=bench.new_folder())


def jmjax_gradient(bench: Bench, model: Model, cohort: Path, parameters: Parameters) -> Result:
    job = bench.new_folder() / "job.json"
    job.write_text(json.dumps({"model": model, "parameters": parameters}))
    return bench.ask([sys.executable, "-m", "benchmarks.workers.gradient"], job, cohort, one_core=True)


def jm_calls(bench: Bench, case: OneMarker, *cohorts: Path) -> Result | None:
    if not r_version("JM"):
        return None
    formulas = (case.marker, case.fixed, case.survival, case.time, case.lme_optimiser)
    return bench.ask(["Rscript", WORKERS / "jm.R"], *formulas, *cohorts)


def jmbayes2_sample(
    bench: Bench, model: Model, cohort: Path, seed: int, lme_optimiser: str, iterations: int = 0
) -> Result | None:
    """With no `iterations`, its chains have their default length."""
    if not r_version("JMbayes2"):
        return None
    if not r_version("posterior"):
        raise MeasurementError("R needs the package posterior, to measure JMbayes2's draws")
    arguments = [cohort, cores(), seed, model["time"], lme_optimiser, iterations]
    for name, marker in model["markers"].items():
        arguments += [name, marker.get("family", "gaussian"), marker["formula"]]
    for name, event in model["events"].items():
        arguments += [name, "event", event["formula"]]
    return bench.ask(["Rscript", WORKERS / "jmbayes2.R"], *arguments)


def rstanarm_on_pbc(
    bench: Bench, cohort: Path, baseline: str = "weibull", chains: int = 1, seed: int = 1
) -> Result | None:
    if not r_version("rstanarm"):
        return None
    return bench.ask(
        ["Rscript", WORKERS / "stan_jm.R"], cohort, bench.stan_iterations, baseline, chains, seed
    )


def jmstate_on_pbc(bench: Bench, cohort: Path, setting: str) -> Result | None:
    if not jmstate_version(bench):
        return None
    return bench.ask([bench.jmstate_python, WORKERS / "fit_jmstate.py"], cohort, setting)


def r_version(package: str) -> str | None:
    """The version of an R package; `base` has R's own."""
    return _output("Rscript", "-e", f"cat(format(packageVersion('{package}')))")


def r_versions(*packages: str) -> dict[str, str | None]:
    return {"R": r_version("base")} | {name: r_version(name) for name in packages}


def jmstate_version(bench: Bench) -> str | None:
    script = "from importlib.metadata import version as v; print(v('jmstate'), 'on torch', v('torch'))"
    return _output(bench.jmstate_python, "-c", script)


@functools.cache
def _output(*command: str) -> str | None:
    if not shutil.which(command[0]):
        return None
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return None if process.returncode else process.stdout.strip()
