"""Run the tests and benchmarks on this machine's accelerator, and write a table of results as they come.

Each step is a process of its own, with no compile cache. One that fails or runs out of time says so.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
# All but the tests are functions of benchmarks/workers/device.py.
STEPS = ("doctor", "pbc", "large", "million", "gradient", "markers", "factor", "float32", "sample")
STEPS += ("predict", "study", "tests")
COLUMNS = ("Step", "Work", "Time", "Target", "Details")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=STEPS, default=STEPS, metavar="STEP", help=f"any of {', '.join(STEPS)}")
    add("--out", type=Path, default=Path("accelerator"), help="the folder for results.md and log.txt")
    add("--budget", type=float, default=900, help="seconds for each step (default 900)")
    add("--total", type=float, default=float("inf"), help="seconds for all of them")
    add("--jobs", type=int, default=1, help="steps side by side, which slows each (default 1)")
    add("--devices", default="all", help="as in fit() (default all)")
    add("--shrink", type=int, default=1, help="divide the numbers of subjects by this, for a trial run")
    add("--pytest", default="-m quick", help="pytest's arguments (default '-m quick')")
    add("--profile", action="store_true", help="log where the host spends its time, which slows it")
    options = parser.parse_args()
    if min(options.budget, options.total, options.jobs, options.shrink) <= 0:
        parser.error("--budget, --total, --jobs and --shrink must be above 0")
    return options


class Results:
    def __init__(self, options: argparse.Namespace) -> None:
        options.out.mkdir(parents=True, exist_ok=True)
        self._table, self._log = options.out / "results.md", options.out / "log.txt"
        self._lock = threading.Lock()
        self._table.write_text("")
        self._log.write_text("")
        shared = f" {options.jobs} steps ran side by side." if options.jobs > 1 else ""
        self._write(f"# Accelerator\n\nWall times. A first call includes compiling.{shared}\n")
        self.add(*COLUMNS)
        self.add(*["---"] * len(COLUMNS))

    def add(self, *cells: str) -> None:
        self._write("| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in cells) + " |")

    def log(self, step: str, line: str) -> None:
        with self._lock, self._log.open("a") as file:
            print(f"{step}: {line}", file=file)

    def _write(self, line: str) -> None:
        with self._lock, self._table.open("a") as file:
            print(line, file=file)
            print(line, flush=True)


def command(step: str, options: argparse.Namespace) -> list[str]:
    if step == "tests":
        workers = str(min(max((os.cpu_count() or 1) - options.jobs + 1, 1), 12))
        fixed = ["-v", "--tb=short", "-n", workers, "--dist", "worksteal", "-p", "no:cacheprovider"]
        return ["pytest", *fixed, *shlex.split(options.pytest)]
    return ["benchmarks.workers.device", step, options.devices, str(options.shrink), "1" * options.profile]


def run(step: str, options: argparse.Namespace, deadline: float, results: Results) -> bool:
    start = time.monotonic()
    if (budget := min(options.budget, deadline - start)) <= 0:
        results.add(step, "**not run**", "", "", "No time was left.")
        return False
    paths = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    if step != "tests":
        environment["JMJAX_CACHE_DIR"] = ""
    if options.jobs > 1:
        # Each process would otherwise claim three quarters of the device's memory.
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    process = subprocess.Popen(
        [sys.executable, "-m", *command(step, options)],
        cwd=REPOSITORY,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        process_group=0,
    )

    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    timer, lines = threading.Timer(budget, end), [""]
    timer.daemon = True
    timer.start()
    try:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            results.log(step, line)
            if line.startswith('["'):
                results.add(step, *json.loads(line))
            else:
                lines.append(line)
        status, seconds = process.wait(), time.monotonic() - start
    finally:
        timer.cancel()
        end()
    if step == "tests":
        counts = {word: sum(f"] {word} " in line for line in lines) for word in ("PASSED", "FAILED", "ERROR")}
        tally = ", ".join(f"{count} {word.lower()}" for word, count in counts.items())
        results.add(step, f"pytest {options.pytest}", f"{seconds:.0f} s", "all pass", tally)
    if status:
        errors = [line for line in lines if "Error" in line] if seconds < budget else []
        outcome = "**failed**" if seconds < budget else "**out of time**"
        results.add(step, outcome, f"{seconds:.0f} s", "", (errors or lines)[-1][:300])
    return not status


def main() -> int:
    options = parse_arguments()
    results, deadline = Results(options), time.monotonic() + options.total
    if options.jobs == 1:
        return int(not all([run(step, options, deadline, results) for step in options.only]))  # noqa: C419
    with ThreadPoolExecutor(options.jobs) as pool:
        return int(not all(list(pool.map(lambda step: run(step, options, deadline, results), options.only))))


if __name__ == "__main__":
    sys.exit(main())
