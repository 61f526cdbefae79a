"""What both processes of a job do with their own subjects, and `test_cluster` does again with all of them.

As a program: PORT RANK FOLDER [nuts]. Each case is given a function that picks a table's share.
"""

import functools
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import cases
import cohorts
import jax
import numpy as np
import pandas as pd
import process_cases
import pytest
from typer.testing import CliRunner

import jmjax as jm
from jmjax.cli.commands import app
from jmjax.data import pilot
from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.infer.priors.defaults import Scales
from jmjax.infer.start import Start
from jmjax.results.counts import Counts
from jmjax.runtime import checkpoint_file, collectives, pooled

PILOT = 150
TIMEOUT = 4
LINES = cohorts.straight_line_model()
CONFIG = """
time = "t"
[data]
visits = "visits-*.parquet"
subjects = "{subjects}"
[markers.y]
formula = "y ~ t + (t | id)"
[events.death]
formula = "Surv(stop, dead) ~ x + value(y)"
baseline = "weibull"
"""


def share_of(rank):
    """The second process has a third of the subjects."""
    return lambda table: table[(table["id"] % 3 == 0) == rank]


def lopsided():
    """Only one process has the reference site, a dose that changes, or the latest visits."""
    visits, subjects = cohorts.straight_lines(600, 5)
    second = subjects["id"] % 3 == 0
    subjects["site"] = np.where(second, np.where(subjects["id"] < 30, "a", "c"), "b")
    subjects["grade"] = np.where(second, 10, subjects["id"] % 2)
    visits["dose"] = (visits["id"] % 3 == 1) * (visits["t"] > 2) + visits["id"] % 2
    return visits[(visits["id"] % 3 > 0) | (visits["t"] < 4)], subjects


def described(fit):
    table = fit.summary().set_index(["part", "term"])
    return {
        "summary": table[["estimate", "std_error"]],
        "value": fit.log_likelihood,
        "counts": vars(fit.counts),
    }


def fitted(share):
    model = cohorts.straight_line_model(
        "poly(x, 2) + site + value(y)", "pspline", "y ~ ns(t, 3) + scale(x) + dose + (1 | id)"
    )
    tables = [*map(share, lopsided())]
    fit = jm.JointModel.from_dict(model).fit(*tables, std_errors="sandwich")
    own = {
        "effects": fit.random_effects(),
        "risks": fit.predict_risk(*tables, landmark=1, within=2, level=None),
    }
    return described(fit) | {"ratios": fit.hazard_ratios(per="sd").select_dtypes("number"), "own": own}


def learnt(share, model, visits, subjects, tables=None):
    """All that comes before the first evaluation, which needs no compiling."""
    with collectives.together():
        tables = tables and {name: share(table) for name, table in tables.items()}
        dataset = freeze(model.spec, share(visits), share(subjects), tables or None)
        design, start = dataset.design, Start.of(dataset)
        lanes = [(c.subject[c.sign > 0], c.batch.serial[c.sign > 0]) for c in make_chunks(dataset)]
        subject, serial = map(np.concatenate, zip(*lanes, strict=True))
        return {
            "names": design.layout.names,
            "frozen": [design.origin, design.span, design.slack, sorted(design.changing)],
            "bases": {e.text: jax.tree.leaves(basis) for e, basis in design.evaluator.bases.items()},
            "indicators": [sorted(f.text for f in event.indicators) for event in design.layout.events],
            "hazards": jax.tree.leaves(
                [(h.baseline, h.projected, h.own_loading) for h in build_kernel(dataset).hazards]
            ),
            "start": [start.point, start.scale(design.layout, start.point), Scales.of(start).products],
            "pilot": sorted(map(int, start.pilot.cohort.ids)),
            "counts": vars(Counts.of(dataset)),
            "own": {"serial": pd.DataFrame({"id": dataset.cohort.ids[subject], "serial": serial})},
        }


def learnt_of_case(module, name, share):
    case = module.case_named(name)
    return learnt(share, case.model, case.visits, case.subjects, getattr(case.truth, "tables", None))


def learnt_of_scales(share):
    visits, subjects = lopsided()
    visits["stage"] = np.digitize(visits["y"], [0, 1, 2]) + (visits["id"] % 3 == 0) * (visits["y"] > 3)
    visits["rare"] = (visits["y"] + visits["t"] ** 2).where(visits["id"] % 3 > 0)
    subjects["stroke"] = (subjects["id"] % 30 == 1) & (subjects["dead"] == 0)
    visits["again"] = visits["y"]
    markers = {
        "y": jm.Marker("y ~ ps(t) + C(grade) + (1 | id)", serial="ar1"),
        "stage": jm.Marker("stage ~ bs(t, df=5) + (1 | id)", family="ordinal"),
        "rare": jm.Marker("rare ~ center(x) + (1 | id)", link="ispline"),
        "again": jm.Marker("again ~ t + (0 + fpca(t, 2) | id)"),
    }
    events = {
        "death": jm.Event("Surv(stop, dead) ~ dose + value(y)", "discrete", knots=[1, 2, 3], terminal=False),
        "stroke": jm.Event("Surv(stop, stroke) ~ x", "piecewise", terminal=False),
    }
    return learnt(share, jm.JointModel(markers, events, time="t"), visits, subjects)


def quantiles(share):
    values = np.random.default_rng(0).standard_cauchy(5000).round(1)
    own = share(pd.DataFrame({"id": np.arange(5000), "x": values}))["x"].to_numpy()
    with collectives.together():
        return pooled.quantile(own, np.linspace(0, 1, 38)), collectives.total(np.full(9000, own.sum()))


def lines(share):
    return [*map(share, cohorts.straight_lines(300, 7))]


def with_cox(share):
    """Times are tied across the processes."""
    _, subjects = lines(share)
    model = jm.JointModel({}, {"death": jm.Event("Surv(stop, dead) ~ x", "cox")})
    fit = model.fit(subjects.assign(stop=subjects["stop"].round(1) + 0.1))
    return described(fit) | {
        "baseline": fit.baseline_hazard([1, 2, 4], cumulative=True).select_dtypes("number")
    }


def bootstrapped(share):
    """Subjects are drawn by their place, so the one process must list them as the two do."""
    visits, subjects = lines(share)
    subjects = subjects.sort_values("id", key=lambda ids: ids % 3 == 0, kind="stable")
    return described(jm.JointModel.from_dict(LINES).fit(visits, subjects, bootstrap=3, seed=0))


def by_importance(share):
    posterior = jm.JointModel.from_dict(LINES).sample(*lines(share), method="laplace", seed=1, draws=200)
    return posterior.draws


def study(share):
    truth = {"y": {"Intercept": 1, "t": 0.2, "sigma": 0.4}, "ranef": {"sd(y:Intercept)": 0.8}}
    model = jm.JointModel({"y": jm.Marker("y ~ t + (1 | id)")}, time="t")
    options = {"visit_times": [0, 1, 2], "replicates": 5, "methods": ["marker_only"], "workers": 1}
    found = jm.run_study(model, truth, pd.DataFrame({"id": range(40)}), **options)
    return found.summary()[["bias", "coverage"]]


SAME = {
    "fitted": fitted,
    "cox": with_cox,
    "bootstrapped": bootstrapped,
    "quantiles": quantiles,
    "by_importance": by_importance,
    "study": study,
    "scales": learnt_of_scales,
    **{
        name: functools.partial(learnt_of_case, module, name)
        for module in (cases, process_cases)
        for name in module.BUILDERS
    },
}


def refusals(share, rank):
    model, (visits, subjects) = jm.JointModel.from_dict(LINES), lines(share)
    fit = model.fit(visits, subjects)
    calls = {
        "own rows": lambda: model.fit(visits, subjects.assign(x=subjects["x"].where(subjects["id"] != 3))),
        "twice": lambda: model.fit(
            *lines(lambda table: table[table["id"].between(150 * rank, 150 + 150 * rank)])
        ),
        "never": lambda: model.fit(visits, subjects.assign(dead=0)),
        "collinear": lambda: model.fit(visits, subjects.assign(x=2.0)),
        "types": lambda: model.fit(visits, subjects.assign(x="high") if rank else subjects),
        "options": lambda: model.fit(visits, subjects, integration=5 + rank),
        "calls": lambda: (model.sample if rank else model.fit)(visits, subjects),
        "budget": lambda: model.fit(visits, subjects, max_time=1e-6 if rank else 1000),
        "bootstrap": lambda: model.fit(visits, subjects, std_errors="parametric_bootstrap"),
        "comparator": lambda: model.fit(visits, subjects, method="two_stage"),
        "score": lambda: fit.score(visits, subjects, landmark=1, within=1),
    }
    return {name: error_of(call) for name, call in calls.items()}


def error_of(call):
    try:
        call()
    except jm.JmjaxError as error:
        return f"{type(error).__name__}: {error}"


def write_files(folder):
    """Visits are in four files. Subjects are in four that match, and in one with their ids as text."""
    visits, subjects = lines(lambda table: table)
    for k in range(4):
        for name, table in {"visits": visits, "subjects": subjects}.items():
            table[table["id"] // 75 == k].to_parquet(folder / f"{name}-{k}.parquet")
    subjects.astype({"id": str}).to_parquet(folder / "everyone.parquet")
    for name, pattern in {"files": "subjects-*.parquet", "ids": "everyone.parquet"}.items():
        (folder / f"{name}.toml").write_text(CONFIG.format(subjects=pattern))


def commands(folder):
    def run(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    shown = [run("fit", folder / f"{name}.toml", "--out", folder / name) for name in ("files", "ids")]
    with collectives.together():
        # Until the first has saved the fit.
        pass
    options = ["--landmark", 1, "--within", 2, "--level", "none", "--out", folder / "risks.csv"]
    run("predict", folder / "ids", "--config", folder / "ids.toml", *options)
    paths = folder / "visits-*.parquet", folder / "everyone.parquet"
    return shown, described(jm.JointModel.from_dict(LINES).fit(*paths))


def by_nuts(share, rank, folder):
    """It fails once in the second process alone, when the first has saved a block that it has not."""
    model, write, saved = jm.JointModel.from_dict(LINES), checkpoint_file.CheckpointFile.write, []

    def failing_once(file, arrays):
        saved.append(arrays["iteration"])
        if rank == 1 and len(saved) == 3:
            raise MemoryError("as if")
        write(file, arrays)

    def run():
        return model.sample(*lines(share), chains=1, draws=60, seed=2, checkpoint=folder / "nuts.checkpoint")

    with mock.patch.object(checkpoint_file.CheckpointFile, "write", failing_once):
        with pytest.raises(MemoryError if rank else jm.FitError, match="as if"):
            run()
        posterior = run()
    return posterior.draws, saved, error_of(posterior.loo)


def lose_the_first(share, rank, folder):
    """The first process has started the coordinator, and so is the worst to lose."""
    model, add_up, sums = jm.JointModel.from_dict(LINES), jm.model.Progress.add_up, []

    def counting(progress, shares):
        sums.append(time.monotonic())
        if rank == 0 and len(sums) == 15:
            os.kill(os.getpid(), signal.SIGKILL)
        return add_up(progress, shares)

    jm.model.Progress.add_up = counting
    return error_of(
        lambda: model.fit(*lines(share), checkpoint=folder / "lost.checkpoint")
    ), time.monotonic() - sums[-1]


def main(port, rank, folder, nuts):
    def keep(name, value):
        (folder / f"{name}-{rank}.pickle").write_bytes(pickle.dumps(value))

    cluster = jm.connect(f"127.0.0.1:{port}", 2, rank, timeout=TIMEOUT)
    share, pilot.PILOT_SUBJECTS = share_of(cluster.rank), PILOT
    checkpoint_file.SECONDS_BETWEEN_SAVES, checkpoint_file.WRITING_SHARE = 0, np.inf
    if nuts:
        return keep("nuts", by_nuts(share, rank, folder))
    for name, case in SAME.items():
        keep(name, case(share))
    keep("refusals", refusals(share, rank))
    keep("commands", commands(folder))
    with cluster.alone():
        keep("alone", jm.JointModel.from_dict(LINES).fit(*lines(share)).counts.subjects if rank else None)
    keep("lost", lose_the_first(share, rank, folder))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), "nuts" in sys.argv[4:])
