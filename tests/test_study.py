import math
import os
import signal
import statistics
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import jmjax as jm
from benchmarks.recovery import judge
from jmjax.cli.commands import app
from jmjax.cli.studying import read_study
from jmjax.runtime import compilation, lockstep
from jmjax.runtime.calls import make_in_batches, this_thread
from jmjax.runtime.devices import placed, placement
from jmjax.study.plan import Plan
from jmjax.study.workers import run_each

pytestmark = pytest.mark.optimised

ROOT = Path(__file__).parents[1]
MARKER, EVENT = "y ~ year + (1 | id)", "Surv(years, status) ~ value(y)"
MODEL = jm.JointModel({"y": jm.Marker(MARKER)}, {"death": jm.Event(EVENT, "exponential")}, time="year")
TRUTH = {
    "y": {"Intercept": 0.0, "year": 0.2, "sigma": 0.5},
    "death": {"Intercept": -1.8, "value(y)": 0.4},
    "ranef": {"sd(y:Intercept)": 1.0},
}
DESIGN = {"visit_times": [0, 1, 2], "follow_up": 3}
CONFIG = f"""
time = "year"
markers.y.formula = "{MARKER}"
events.death = {{ formula = "{EVENT}", baseline = "exponential" }}
[study]
replicates = 8
seed = 5
subjects = 60
visit_times = [0, 1, 2]
follow_up = 3
[study.parameters]
y = {{ Intercept = 0, year = 0.2, sigma = 0.5 }}
death = {{ Intercept = -1.8, "value(y)" = 0.4 }}
ranef = {{ "sd(y:Intercept)" = 1 }}
"""


def run(parameters=TRUTH, **options):
    return jm.run_study(
        MODEL,
        parameters,
        60,
        **{**DESIGN, "replicates": 8, "seed": 5, "workers": 1, "batched": False, **options},
    )


def jmjax(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def whole():
    return run()


@pytest.fixture
def calls(monkeypatch):
    """The replicates that were run."""
    made, original = [], Plan.__call__
    monkeypatch.setattr(Plan, "__call__", lambda plan, k: made.append(k) or original(plan, k))
    return made


def test_a_replicate_is_the_fit_of_the_cohort_with_its_seed(whole):
    visits, subjects, _ = MODEL.simulate(TRUTH, 60, **DESIGN, seed=(5, 6))
    expected = MODEL.fit(visits, subjects).summary()
    found = whole.estimates().query("replicate == 6").reset_index(drop=True)
    assert_frame_equal(found[expected.columns], expected, check_exact=True)


def test_the_summary_matches_the_formulas_of_morris_white_and_crowther():
    study = run(replicates=20, level=0.6)
    rows = study.estimates().query("term == 'value(y)'")
    x, variances, n = list(rows["estimate"]), [se**2 for se in rows["std_error"]], 20
    mean, sd, model_se = sum(x) / n, statistics.stdev(x), math.sqrt(sum(variances) / n)
    mse, z = sum((v - 0.4) ** 2 for v in x) / n, statistics.NormalDist().inv_cdf(0.8)
    coverage = sum(abs(v - 0.4) <= z * math.sqrt(w) for v, w in zip(x, variances, strict=True)) / n
    power = sum(abs(v) > z * math.sqrt(w) for v, w in zip(x, variances, strict=True)) / n
    expected = {
        **{"truth": 0.4, "mean": mean, "bias": mean - 0.4, "empirical_se": sd, "model_se": model_se},
        **{"mse": mse, "coverage": coverage, "power": power, "fits": n, "intervals": n, "failed": 0},
        "mean_mcse": sd / math.sqrt(n),
        "bias_mcse": math.sqrt(sum((v - mean) ** 2 for v in x) / (n * (n - 1))),
        "empirical_se_mcse": sd / math.sqrt(2 * (n - 1)),
        "model_se_mcse": math.sqrt(statistics.variance(variances) / (4 * n * model_se**2)),
        "mse_mcse": math.sqrt(sum(((v - 0.4) ** 2 - mse) ** 2 for v in x) / (n * (n - 1))),
        "coverage_mcse": math.sqrt(coverage * (1 - coverage) / n),
        "power_mcse": math.sqrt(power * (1 - power) / n),
    }
    assert 0 < coverage < 1
    found = study.summary().set_index(["scenario", "method", "part", "term"])
    assert found.loc["base", "joint", "death", "value(y)"].to_dict() == pytest.approx(expected)


def test_scenarios_and_methods_are_crossed(whole):
    flat = jm.JointModel({"y": jm.Marker("y ~ I(year**2) + (1 | id)")}, time="year")
    scenarios = {"same": {}, "null": {"parameters": {"death": {"value(y)": 0}}, "subjects": 100}}
    study = run(replicates=3, scenarios=scenarios, methods=["joint", "two_stage", {"wrong": {"model": flat}}])
    table = study.summary().set_index(["scenario", "method", "part", "term"])
    assert table["truth"]["null", "two_stage", "death", "value(y)"] == 0
    assert table["truth"]["null", "joint", "death", "Intercept"] == -1.8
    unknown = table.loc["same", "wrong", "y", "I(year ** 2)"]
    assert unknown[["truth", "bias", "mse", "coverage"]].isna().all() and unknown["mean"] > 0
    own = study.estimates().query("scenario == 'same' and method == 'joint'")
    assert list(own["estimate"]) == list(whole.estimates().query("replicate < 3")["estimate"])
    assert len(study.plot().axes) == 6 and len(study.plot("value(y)").axes[0].get_yticks()) == 1


def test_a_bootstrap_is_seeded_by_the_replicate():
    methods = {"two_stage": {"std_errors": "bootstrap", "bootstrap": 20}}
    first, second = (run(replicates=2, methods=methods, shard=shard).estimates() for shard in (None, "2/2"))
    assert_frame_equal(first.query("replicate == 1").reset_index(drop=True), second, check_exact=True)


def test_failed_fits_are_counted_with_their_reasons():
    rare = {**TRUTH, "death": {"Intercept": -5.5, "value(y)": 0.0}}
    study = run(rare, methods=["joint", {"hurried": {"max_time": 1e-9}}])
    eventless = [
        k for k in range(8) if not MODEL.simulate(rare, 60, **DESIGN, seed=(5, k))[1]["status"].any()
    ]
    failures, table = study.failures().query("method == 'joint'"), study.summary()
    assert 0 < len(eventless) < 8 and set(eventless) <= set(failures["replicate"])
    assert (table["fits"] + table["failed"] == 8).all()
    assert list(table.groupby("method", sort=False)["failed"].max()) == [len(failures), 8]
    assert f"joint: {len(failures)} of 8 fits failed" in str(study) and "passed its budget" in str(study)
    assert not study.missing and study.plot().axes


def test_shards_merge_into_one_run(whole, tmp_path):
    run(shard="3/3", folder=tmp_path / "a")
    part = run(shard=(1, 3), folder=tmp_path / "a")
    assert part.missing == [1, 4, 7] and "INCOMPLETE: 3 of 8" in str(jm.load_study(tmp_path / "a"))
    run(shard="2/3", folder=tmp_path / "b")
    run(shard="1/2", folder=tmp_path / "b")
    merged = jm.load_study(tmp_path / "a", tmp_path / "b")
    assert_frame_equal(merged.estimates(), whole.estimates(), check_exact=True)
    assert str(merged) == str(whole) and "INCOMPLETE" not in str(merged)


def test_a_stopped_study_goes_on_and_can_be_extended(whole, tmp_path, calls, monkeypatch):
    counted = Plan.__call__

    def interrupted(plan, replicate):
        if replicate == 3:
            raise KeyboardInterrupt
        return counted(plan, replicate)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "__call__", interrupted)
        run(replicates=5, folder=tmp_path)
    assert jm.load_study(tmp_path).missing == [3, 4]
    assert_frame_equal(run(folder=tmp_path).summary(), whole.summary(), check_exact=True)
    assert run(replicates=2, folder=tmp_path).summary()["fits"].max() == 2
    assert calls == list(range(8)) and jm.load_study(tmp_path).replicates == 8


def test_a_folder_of_another_study_is_refused(tmp_path, calls):
    schedule = pd.DataFrame({"id": np.repeat(np.arange(1, 61), 2), "year": [0.0, 1.0] * 60})
    same = {"replicates": 1, "folder": tmp_path / "a", "visit_times": schedule}
    run(**same)
    changes = [
        *({"seed": 6}, {"dropout": 0.1}, {"methods": "two_stage"}, {"level": 0.9}),
        {"visit_times": schedule.assign(year=schedule["year"] * 2)},
        {"parameters": {**TRUTH, "ranef": {"sd(y:Intercept)": 1.1}}},
    ]
    for change in changes:
        with pytest.raises(jm.DataError, match="holds a different study"):
            run(**same | change)
    run(**same, follow_up=3.0)
    assert calls == [0]
    run(replicates=1, folder=tmp_path / "b")
    with pytest.raises(jm.DataError, match="holds a different study"):
        jm.load_study(tmp_path / "a", tmp_path / "b")
    next((tmp_path / "b").glob("*/*.parquet")).write_text("cut short")
    with pytest.raises(jm.DataError, match="Delete it"):
        jm.load_study(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 0}, "replicates must be a whole number"),
        ({"dropuot": 0.1}, "Did you mean 'dropout'"),
        ({"methods": ["two-stage"]}, "Did you mean 'two_stage'"),
        ({"methods": ["joint", "joint"]}, "twice"),
        ({"methods": []}, "methods must be"),
        ({"methods": {"a": {"std_error": "sandwich"}}}, "Did you mean 'std_errors'"),
        ({"methods": {"a": {"std_errors": "robust"}}}, "Method 'a'"),
        ({"scenarios": {"a": {"N": 5}}}, "Did you mean 'n'"),
        ({"scenarios": {"a": {}, "b": {"parameters": {"y": {"yaer": 1}}}}}, "scenario 'b'.*'year'"),
        ({"shard": "0/4"}, "from 1 to n"),
        ({"workers": 0}, "workers must be"),
        ({"batched": "yes"}, "batched must be"),
        ({"batched": True, "workers": 2}, "one process"),
    ],
)
def test_a_wrong_study_is_refused_and_leaves_nothing(options, message, tmp_path):
    with pytest.raises(jm.ModelError, match=message):
        run(**options, folder=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_replicates_compile_nothing_new(whole):
    before = compilation._entry.cache_info().misses
    run(seed=6)
    assert compilation._entry.cache_info().misses == before


def test_workers_give_the_same_results(whole):
    assert_frame_equal(run(workers=2).estimates(), whole.estimates(), check_exact=True)


def test_batched_replicates_share_calls_and_give_the_same_results(whole, monkeypatch):
    sizes = []

    def counted(calls):
        sizes.append(len(calls))
        return make_in_batches(calls)

    monkeypatch.setattr(lockstep, "make_in_batches", counted)
    batched = run(batched=True).estimates()
    assert_frame_equal(batched, whole.estimates(), rtol=1e-6)
    # Each cohort is one chunk, to simulate and then at each step of its fit.
    assert sizes[1:5] == [8] * 4

    before = compilation._entry.cache_info().misses
    shard = run(batched=True, shard="2/3").estimates()
    assert_frame_equal(shard, batched[batched["replicate"] % 3 == 1].reset_index(drop=True), check_exact=True)
    assert compilation._entry.cache_info().misses == before


def test_an_accelerator_batches_but_a_study_uses_one_only_if_asked(whole, monkeypatch):
    with placed(replace(placement(), wide=True)):
        with monkeypatch.context() as patch:
            patch.delattr("jmjax.study.workers.in_lockstep")
            assert_frame_equal(run(batched=None).estimates(), whole.estimates(), check_exact=True)
        assert list(run_each(lambda k: hasattr(this_thread, "ask"), range(2))) == [True, True]
        assert list(run_each(lambda k: hasattr(this_thread, "ask"), range(2), batched=False)) == [False] * 2


def test_an_error_in_a_worker_reaches_the_caller():
    results = run_each(lambda k: 6 // (3 - k), range(1000), workers=2)
    assert [next(results) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="reads the process table")
def test_an_unguarded_script_runs_once_and_its_workers_die_with_it(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, time\n"
        "from jmjax.study.workers import run_each\n"
        "print('started', flush=True)\n"
        "for process in run_each(lambda k: time.sleep(0.05) or os.getpid(), range(10_000), 2):\n"
        "    print(process, flush=True)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as parent:
        try:
            assert parent.stdout.readline() == b"started\n"
            processes = {parent.pid}
            while len(processes) < 3:
                processes.add(int(parent.stdout.readline()))
        finally:
            parent.send_signal(signal.SIGKILL)

    def alive(process):
        try:
            return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, processes))


def test_the_commands_shard_and_merge(whole, tmp_path):
    config, out = tmp_path / "study.toml", tmp_path / "out"
    config.write_text(CONFIG)
    assert "needs --out" in jmjax("study", config, "--shard", "1/2").stderr
    assert jmjax("study", config, "--shard", "1/2", "--out", out).exit_code == 0
    part = jmjax("merge", out, "--out", out)
    assert part.exit_code == 1 and "4 of 8 replicates are missing" in part.stderr
    assert not (out / "summary.csv").exists()
    last = jmjax("study", config, "--shard", "2/2", "--out", out, "--no-plots")
    merged = jmjax("merge", out, "--out", tmp_path / "merged")
    assert last.stdout == merged.stdout == f"{whole}\n" == (out / "report.txt").read_text()
    assert_frame_equal(pd.read_csv(tmp_path / "merged" / "summary.csv"), whole.summary())
    assert (tmp_path / "merged" / "study.png").read_bytes().startswith(b"\x89PNG")
    config.write_text(CONFIG.replace("replicates = 8", ""))
    assert "[study] with replicates" in jmjax("study", config).stderr
    assert "holds no study" in jmjax("merge", tmp_path).stderr


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*/*.toml")), ids=lambda path: path.name)
def test_the_shipped_studies_are_read_with_their_tables(path):
    settings, files = read_study(path)
    assert settings["replicates"] >= 300 and all(file.is_file() for file in files)
    named = [tomllib.loads(path.read_text())["study"].get(key) for key in ("subjects", "visit_times")]
    tables = [value for value in settings.values() if isinstance(value, pd.DataFrame)]
    assert len(tables) == sum(str(name).endswith(".csv") for name in named)


def test_the_recovery_bar_counts_a_failed_fit_as_a_miss():
    row = {"part": "y", "term": "year", "truth": 1, "mean": 1, "bias": 0, "empirical_se": 1, "model_se": 1}

    def missed(failed, **changes):
        table = pd.DataFrame(
            [row | {"coverage": 0.95, "intervals": 400 - failed, "failed": failed} | changes]
        )
        return judge("case", table, [("y", "year")], [200] * 400).failed

    assert not missed(0) and missed(8) and missed(0, bias=-0.31) and missed(0, coverage=0.97)
