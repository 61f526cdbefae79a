"""Two processes on this machine, each reading half of the files, beside one that reads them all."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import biobank
from benchmarks.bench import Bench, Result
from benchmarks.report import Section, Target, seconds, verdict

SUBJECTS = 2 * biobank.SUBJECTS_IN_A_FILE
SAME = 1e-8


def measure(bench: Bench) -> Section:
    section, folder = Section(), bench.new_folder()
    biobank.write(folder, SUBJECTS)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def fit(*more: str) -> Result:
        worker = [sys.executable, "-m", "benchmarks.workers.large"]
        return bench.ask(worker, json.dumps(biobank.model()), folder, *more)

    alone = fit()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fit, (f"job={port},{rank}" for rank in (0, 1)))
    section.runs = {"One process": alone, "First of two": first, "Second of two": second}
    for name, run in section.runs.items():
        cells = {"`fit`": seconds(run["seconds"]), "CPU time": seconds(run["cpu_seconds"])}
        cells |= {
            "Memory": f"{run['peak_bytes'] / 2**30:.2f} GiB",
            "Rounds of messages": str(run.get("rounds", 0)),
        }
        section.rows.append({"": name} | cells)
    ours, theirs = (np.array([row[2:] for row in run["summary"]]) for run in (first, alone))
    gap, errors = abs(ours - theirs)[:, 0].max(), abs(ours / theirs - 1)[:, 1].max()
    work, beside = f"{SUBJECTS:,} subjects, two processes", f"one process {seconds(alone['seconds'])}"
    found, wanted = f"estimates differ by {gap:.1e}", f"at most {SAME:g}"
    section.targets = [Target(work, seconds(first["seconds"]), beside, found, wanted, verdict(gap <= SAME))]
    section.notes = [
        f"Standard errors differ by a share of {errors:.1e}. Both processes share this machine's cores and "
        "each compiles, so two show what working together costs, and no gain."
    ]
    return section
