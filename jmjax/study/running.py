"""`run_study`: scenarios by replicates by methods."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from jmjax.errors import ModelError
from jmjax.results.base import Result
from jmjax.results.tables import check_level
from jmjax.runtime import collectives
from jmjax.runtime.devices import on_its_devices
from jmjax.runtime.progress import Progress
from jmjax.spec.parts import check_whole, refuse_unknown
from jmjax.study.folder import SCHEMA, Folder, Outline, as_table, open_together
from jmjax.study.outcome import Study
from jmjax.study.plan import SIMULATION_OPTIONS, Plan, Row, Scenario, read_methods, read_scenarios
from jmjax.study.workers import check_workers, for_replicates, run_each

MAX_REPLICATES = 10_000_000
# A kill loses up to this many seconds' results. The gap grows with the run, so that the files stay few.
FIRST_GAP, LONGEST_GAP = 2.0, 60.0


@on_its_devices
def run_study(
    model: Any,
    parameters: Mapping[str, Mapping[str, float]] | Result,
    subjects: Any,
    *,
    visit_times: Any = None,
    follow_up: Any = None,
    replicates: int | None = None,
    methods: Any = ("joint",),
    scenarios: Mapping[str, Mapping[str, Any]] | None = None,
    seed: int = 0,
    level: float = 0.95,
    folder: str | PathLike[str] | None = None,
    shard: str | tuple[int, int] | None = None,
    workers: int | None = None,
    batched: bool | None = None,
    devices: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Simulate cohorts from the model, fit each by each method, and compare the estimates with the truth.

    Args:
        parameters, subjects, visit_times, follow_up, options: as in `simulate`. The options are `n`,
            `dropout`, `jitter`, `missed` and `knots`.
        replicates: how many cohorts in each scenario. Cohort `k` is `simulate(..., seed=(seed, k))`.
        methods: names of `fit`'s methods, or `{label: options of fit}`, or a list of both. Among the options,
            `model` is another model to fit.
        scenarios: `{name: changes}`, to `model`, some `parameters`, or any other argument of `simulate`.
        level: of the intervals. Tests are at one less this.
        folder: keeps results as they finish. The same call goes on from what is there.
        shard: `(i, n)` or `"i/n"` runs every nth replicate, for `i` from 1 to `n`. `load_study` merges them.
            After `connect`, the processes share the replicates without it.
        workers: how many processes, on the CPU. By default, one for each core if there is enough work.
        batched: whether replicates share their calls of the device. By default, if `devices` accelerate.
        devices: as in `fit`, but by default the CPU. They share the replicates, or with `batched=False` each
            one's subjects.
        progress: whether to report on standard error. By default, only once the study is slow.
    """
    extra = {name: None for name in options if name not in SIMULATION_OPTIONS}
    refuse_unknown("run_study", extra, {*SIMULATION_OPTIONS, *list(signature(run_study).parameters)[:-1]})
    count = check_whole("replicates", replicates, 1, MAX_REPLICATES)
    check_level(level)
    check_workers(workers, devices)
    options |= {"subjects": subjects, "visit_times": visit_times, "follow_up": follow_up}
    grid = read_scenarios(Scenario.read(model, parameters, options), scenarios)
    plan = Plan(grid, read_methods(methods), check_whole("seed", seed, 0, 2**63 - 1), float(level))
    outline, own = Outline.of(plan, count), _share(count, shard)
    each = partial(run_each, plan, workers=workers, batched=batched)
    own, tables = own[collectives.rank() :: collectives.processes()], list[pa.Table]()
    with collectives.together():
        collectives.require_same("study", (outline.fingerprint, count, shard, folder is None))
        store = None if folder is None else Folder(Path(folder), outline)
        finished = store.finished() if store else set()
        with collectives.alone(), for_replicates(devices, batched):
            _run(each, [k for k in own if k not in finished], store.add if store else tables.append, progress)
        if collectives.is_shared():
            sent = collectives.gather([table.to_pydict() for table in tables])
            tables = [pa.table(table, schema=SCHEMA) for found in sent for table in found]
    if store:
        store.claim()
    return Study.of(outline, store.read() if store else tables)


def load_study(*folders: str | PathLike[str]) -> Study:
    """The results in a study's folder, or its shards' folders. Its `missing` lists what is yet to run."""
    if not folders:
        raise ModelError("load_study needs the folder that run_study wrote.")
    stores = open_together(list(map(Path, folders)))
    return Study.of(stores[0].outline, [table for store in stores for table in store.read()])


def _share(replicates: int, shard: Any) -> range:
    if shard is None:
        return range(replicates)
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ModelError(f"shard must be i/n with i from 1 to n, such as 2/10; got {shard!r}.")
    return range(int(match[1]) - 1, replicates, int(match[2]))


def _run(
    each: Callable[[Sequence[int]], Iterator[list[Row]]],
    todo: Sequence[int],
    keep: Callable[[pa.Table], None],
    show: bool | None,
) -> None:
    rows: list[Row] = []
    start, first, due, failed = time.monotonic(), 0.0, 0.0, 0
    try:
        with Progress(show) as meter:
            meter.begin("Running the study")
            for done, found in enumerate(each(todo), 1):
                rows += found
                if (elapsed := time.monotonic() - start) >= due:
                    table, rows = as_table(rows), []
                    keep(table)
                    due = elapsed + min(max(FIRST_GAP, elapsed / 20), LONGEST_GAP)
                failed += sum(row.failure is not None for row in found)
                meter.detail = f"{done:,} of {len(todo):,} replicates, {failed:,} failed fits"
                # The first replicate also compiles.
                first = elapsed if done == 1 else first
                meter.expect((elapsed - first) / (done - 1) * (len(todo) - done) if done > 1 else None)
                meter.update()
    finally:
        if rows:
            keep(as_table(rows))
