"""What every section shares: the options, a scratch folder, and the running of fresh processes."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.cohorts import Cohort

REPOSITORY = Path(__file__).resolve().parents[1]
WORKERS = REPOSITORY / "benchmarks" / "workers"
Result = dict[str, Any]


class MeasurementError(Exception):
    """A process failed or ran out of time."""


class Skipped(Exception):
    """A section cannot run here."""


@dataclass(frozen=True)
class Bench:
    scratch: Path
    data: Path | None
    repeats: int
    timeout: float
    stan_iterations: int
    jmstate_python: str

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def read(self, study: str) -> Cohort:
        folder = REPOSITORY / "jmjax" / "datasets" if study == "pbc" else self.data
        if folder is None:
            raise Skipped(f"{study} is not bundled; give its folder with --data")
        paths = [folder / f"{study}_{table}.csv" for table in Cohort._fields]
        for path in paths:
            if not path.is_file():
                raise Skipped(f"the data folder has no {path.name}")
        return Cohort(*map(pd.read_csv, paths))

    def write(self, cohort: Cohort) -> Path:
        """A folder with visits.csv and subjects.csv, so that every package reads the same files."""
        folder = self.new_folder()
        for name, table in cohort._asdict().items():
            table.to_csv(folder / f"{name}.csv", index=False)
        return folder

    def run(self, command: Sequence[Any], *, cache: Path | None = None, one_core: bool = False) -> float:
        """Wall seconds from start to exit. Without `cache`, jmjax has no compile cache at all."""
        environment = os.environ | {"JMJAX_CACHE_DIR": str(cache or ""), "JAX_PLATFORMS": "cpu"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        start = time.perf_counter()
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=REPOSITORY,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                start_new_session=True,
                preexec_fn=_pin_to_one_core if one_core and can_pin() else None,
            )
        except OSError as error:
            raise MeasurementError(str(error)) from None
        with process:
            try:
                _, errors = process.communicate(timeout=self.timeout)
            except subprocess.TimeoutExpired:
                raise MeasurementError(f"no result in {self.timeout:g} s") from None
            finally:
                # R's chains are processes of their own, which would run on into the next measurement.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise MeasurementError(f"exit status {process.returncode}: {_last_error(errors)}")
        return seconds

    def ask(
        self, program: Sequence[Any], *arguments: Any, cache: Path | None = None, one_core: bool = False
    ) -> Result:
        """Run a worker, whose first argument is the file for its answer, and add its `process_seconds`."""
        answer = self.new_folder() / "answer.json"
        seconds = self.run([*program, answer, *arguments], cache=cache, one_core=one_core)
        return json.loads(answer.read_text()) | {"process_seconds": seconds}


def _last_error(output: str) -> str:
    """R prints its warnings after the error, so the end of the output is not enough."""
    lines = output.splitlines()
    start = max((k for k, line in enumerate(lines) if "Error" in line), default=max(len(lines) - 2, 0))
    return " ".join(" ".join(lines[start : start + 2]).split())[:300]


def can_pin() -> bool:
    return hasattr(os, "sched_setaffinity")


def _pin_to_one_core() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
