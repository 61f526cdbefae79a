"""The steps of scripts/accelerator.py, which print rows as JSON. Arguments: STEP DEVICES SHRINK PROFILE"""

import cProfile
import json
import os
import pstats
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

import jmjax as jm
from benchmarks import biobank, cohorts, models
from benchmarks.report import figure, seconds, verdict
from benchmarks.workers.stages import on_each_stage
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.start import Start
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime import chunks, compilation
from jmjax.runtime.devices import placement, using
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

MILLION_SECONDS, GRADIENT_RATIO, FLOAT32_GAP = 30, 50, 0.05
SHRINK = int(sys.argv[3])


class Clock:
    """Shares a call's time between compiling and the stages that it reports."""

    def __init__(self) -> None:
        self.reset()
        on_each_stage(lambda stage: self.turn_to(stage.split(",")[0].replace("compiling and ", "")))
        compile_, at = compilation._compile, chunks._Resident._at

        def compiling(function: Any, *arguments: Any) -> Any:
            start, before = time.perf_counter(), self.stage
            # What is compiled ahead costs only the wait for it, which goes to the stage that needs it.
            waits = threading.current_thread() is threading.main_thread()
            self.turn_to("compiling" if waits else before)
            found = compile_(function, *arguments)
            self.turn_to(before if waits else self.stage)
            self.compiled += 1
            print(f"compiled {function!r:.120} in {time.perf_counter() - start:.2f} s")
            return found

        def on_device(held: Any, task: Any, points: list[Any], *arguments: Any) -> Any:
            start, before = time.perf_counter(), self.spent["compiling"]
            found = at(held, task, points, *arguments)
            self.passes += len(points)
            self.in_passes += time.perf_counter() - start - (self.spent["compiling"] - before)
            return found

        compilation._compile, chunks._Resident._at = compiling, on_device

    def reset(self) -> None:
        self.spent, self.compiled, self.passes, self.in_passes = Counter[str](), 0, 0, 0.0
        self.stage, self._since = "preparation", time.perf_counter()

    def turn_to(self, stage: str) -> None:
        now = time.perf_counter()
        self.spent[self.stage] += now - self._since
        self.stage, self._since = stage, now

    def __call__(self, work: str, call: Callable[[], Any], most: float = 0, note: Any = None) -> Any:
        self.reset()
        result = call()
        self.turn_to("")
        total = sum(self.spent.values())
        stages = ", ".join(
            f"{name} {seconds(took)}" for name, took in self.spent.items() if took > total / 100
        )
        details = [stages, f"{self.compiled} compiled"]
        details += [f"{self.passes} passes in {seconds(self.in_passes)}"] * bool(self.passes)
        if peak := (placement().devices[0].memory_stats() or {}).get("peak_bytes_in_use"):
            details.append(f"{peak / 2**30:.1f} GiB on the device")
        details += [note(result)] if note else []
        row(work, seconds(total), f"{most} s: {judge(total <= most)}" if most else "", "; ".join(details))
        return result


timed = Clock()


def row(work: str, took: str = "", target: str = "", details: str = "") -> None:
    print(json.dumps([work, took, target, details]), flush=True)


def judge(met: bool) -> str:
    return verdict(met) if SHRINK == 1 else "not judged on a smaller cohort"


def cohort(subjects: int, markers: int) -> tuple[str, jm.JointModel, list[pa.Table]]:
    """Ten visits a subject and two competing events. Returns its name, its model and its tables."""
    numbers = np.arange(subjects // SHRINK)
    parts = np.array_split(numbers, max(len(numbers) // 50_000, 1))
    with ThreadPoolExecutor() as pool:
        made = pool.map(lambda part: biobank.simulate(part, markers, np.random.default_rng(part[0])), parts)
    name = f"{len(numbers):,} subjects, {markers} marker{'s' * (markers > 1)}"
    tables = [pa.concat_tables(same) for same in zip(*made, strict=True)]
    return name, jm.JointModel.from_dict(biobank.model(markers)), tables


def from_truth(markers: int, result: Any) -> str:
    truth, summary = biobank.truth(markers), result.summary().set_index(["part", "term"])
    found = summary.loc[list(truth)]
    gap = ((found["estimate"] - list(truth.values())) / found["std_error"]).abs().max()
    return f"at most {gap:.1f} standard errors from the truth"


def fit_twice(name: str, model: jm.JointModel, tables: Any, most: float = 0, note: Any = None) -> Any:
    timed(f"{name}, first fit", lambda: model.fit(*tables), most, note)
    return timed(f"{name}, second fit", lambda: model.fit(*tables))


def doctor() -> None:
    from jmjax.cli.doctor import findings

    for name, found in findings():
        row(name, details=found)


def pbc() -> None:
    tables = jm.datasets.pbc()
    for baseline in ("weibull", "cox"):
        model = jm.JointModel.from_dict(models.pbc_lines(1, baseline))
        here = fit_twice(f"PBC, {baseline}", model, tables).summary()
        there = model.fit(*tables, devices="cpu").summary()
        gap = (here[["estimate", "std_error"]] - there[["estimate", "std_error"]]).abs().max()
        row(f"PBC, {baseline}, against the CPU", details=", ".join(f"{k} {v:.0e}" for k, v in gap.items()))


def large() -> None:
    fit_twice(*cohort(100_000, 1), note=partial(from_truth, 1))


def million() -> None:
    fit_twice(*cohort(1_000_000, 10), MILLION_SECONDS, partial(from_truth, 10))


def gradient_seconds() -> float:
    name, model, tables = cohort(250_000, 10)
    dataset = freeze(model.spec, *tables)
    likelihood, times = Likelihood(dataset, Progress(False)), []
    point, accuracy = Start.of(dataset).point, Accuracy.first(likelihood.kernel, Integration())
    while len(times) < 3 or sum(times[1:]) < 1:
        start = time.perf_counter()
        likelihood.gradients([point], accuracy)
        times.append(time.perf_counter() - start)
    where = placement().devices[0].device_kind
    row(f"One gradient, {name}, {where}", seconds(median(times[1:])), details=f"first {seconds(times[0])}")
    return median(times[1:])


def gradient_on_two_cores() -> None:
    print(gradient_seconds())


def gradient() -> None:
    everywhere = os.sched_getaffinity(0)
    # A child inherits this thread's cores.
    os.sched_setaffinity(0, sorted(everywhere)[-2:])
    command = [
        sys.executable,
        "-m",
        "benchmarks.workers.device",
        "gradient_on_two_cores",
        "cpu",
        str(SHRINK),
        "",
    ]
    child = subprocess.Popen(
        command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE, text=True
    )
    os.sched_setaffinity(0, everywhere)
    here = gradient_seconds()
    *lines, there = child.communicate()[0].splitlines()
    print(*lines, sep="\n")
    ratio = float(there) / here
    row("Against two CPU cores", f"{figure(ratio)}x", f"{GRADIENT_RATIO}x: {judge(ratio >= GRADIENT_RATIO)}")


def many_markers(count: int, **covariance: Any) -> None:
    from benchmarks import factors

    subjects = 10_000 // SHRINK
    tables = factors.simulate(subjects, count, 10)
    model = jm.JointModel.from_dict(models.simulated_lines(count) | covariance)
    kind = f"rank {covariance['rank']}" if covariance else "full covariance"
    timed(f"{subjects:,} subjects, {count} markers, {kind}", lambda: model.fit(*tables))


def markers() -> None:
    many_markers(50)


def factor() -> None:
    many_markers(200, covariance="factor", rank=10)


def float32() -> None:
    name, model, tables = cohort(100_000, 1)
    with using(precision="float32"):
        single = fit_twice(f"{name}, float32", model, tables).summary()
    double = timed(f"{name}, float64, after those", lambda: model.fit(*tables)).summary()
    gap = ((single["estimate"] - double["estimate"]) / double["std_error"]).abs().max()
    target = f"{FLOAT32_GAP}: {judge(gap <= FLOAT32_GAP)}"
    row("float32 against float64", "", target, f"at most {gap:.2g} standard errors apart")


def sample() -> None:
    def diagnostics(posterior: Any) -> str:
        summary = posterior.summary()
        return f"R-hat {summary['r_hat'].max():.3f}, effective size {summary['ess_bulk'].min():.0f}"

    model = jm.JointModel.from_dict(models.PBC.model)
    timed("PBC, sample()", lambda: model.sample(*jm.datasets.pbc(), seed=1), note=diagnostics)
    name, model, tables = cohort(100_000, 1)
    timed(f"{name}, sample()", lambda: model.sample(*tables, seed=1), note=diagnostics)


def predict() -> None:
    fit = jm.JointModel.from_dict(models.simulated_lines(1)).fit(*cohorts.simulate(1000), devices="cpu")
    visits, subjects = cohorts.simulate(100_000 // SHRINK, seed=1)
    at_risk = [table[table["id"].isin(subjects["id"][subjects["years"] > 3])] for table in (visits, subjects)]
    for call in ("first", "second"):
        timed(
            f"{len(at_risk[1]):,} risks, {call} call", lambda: fit.predict_risk(*at_risk, landmark=3, times=5)
        )
    timed(f"Scores of {len(subjects):,} subjects", lambda: fit.score(visits, subjects, landmark=3, horizon=5))


def study() -> None:
    from benchmarks.study import CONFIG
    from jmjax.cli.studying import read_study

    settings = read_study(CONFIG)[0] | {"replicates": max(320 // SHRINK, 2)}
    for call in ("first", "second"):
        timed(
            f"A study of {settings['replicates']} replicates, {call} call",
            lambda: jm.run_study(**settings, devices=list(placement().devices)),
            note=lambda found: f"{len(found.failures())} failed",
        )


def main(step: str, devices: str, _: str, profile: str) -> None:
    with using(int(devices) if devices.isdigit() else devices):
        if not profile:
            return globals()[step]()
        with cProfile.Profile() as profiler:
            globals()[step]()
    pstats.Stats(profiler).sort_stats("cumulative").print_stats("jmjax", 70)


if __name__ == "__main__":
    main(*sys.argv[1:])
