"""Work that cannot fit is refused with the figure, before its memory is taken."""

import re

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

import jmjax as jm
from jmjax.runtime import memory
from jmjax.runtime.memory import GIB

LINE = jm.JointModel({"y": jm.Marker("y ~ year + (1 | id)")}, time="year")


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files in a stand-in for the system's, of a machine with 6 GiB free."""
    monkeypatch.setattr(memory, "SYSTEM", tmp_path / "system")
    monkeypatch.setattr("resource.getrlimit", lambda _: (-1, -1))
    monkeypatch.delenv(memory.VARIABLE, raising=False)

    def write(files):
        for name, text in files.items():
            (memory.SYSTEM / name).parent.mkdir(parents=True, exist_ok=True)
            (memory.SYSTEM / name).write_text(f"{text}\n")

    write({"proc/meminfo": f"MemTotal: {2**24} kB\nMemAvailable: {6 * 2**20} kB"})
    write({"proc/self/status": f"Name:\tpython\nVmSize:\t{3 * 2**20} kB\nVmRSS:\t{2**20} kB"})
    return write


def needed(call, error):
    with pytest.raises(error, match=r"more memory, and .* leaves") as caught:
        call()
    return float(re.search(r"needs about ([\d.,]+) GiB", str(caught.value))[1].replace(",", ""))


def test_the_tightest_limit_counts(system, monkeypatch):
    assert memory.available() == (6 * GIB, "this machine")
    system({"proc/self/cgroup": "0::/job/step", "sys/fs/cgroup/job/step/memory.max": "max"})
    system({"sys/fs/cgroup/job/memory.max": 8 * GIB, "sys/fs/cgroup/job/memory.current": 5 * GIB})
    system({"sys/fs/cgroup/job/memory.stat": f"anon {3 * GIB}\nfile {2 * GIB}"})
    assert memory.available() == (5 * GIB, "the job's or container's limit")
    system({"proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/outside/the/container"})
    system({f"sys/fs/cgroup/memory/memory.{k}_in_bytes": n * GIB for k, n in (("limit", 5), ("usage", 1))})
    assert memory.available()[0] == 4 * GIB
    monkeypatch.setattr("resource.getrlimit", lambda _: (5 * GIB, -1))
    assert memory.available() == (2 * GIB, "ulimit -v")
    monkeypatch.setenv(memory.VARIABLE, "20.5")
    assert memory.available()[0] == 19.5 * GIB
    monkeypatch.setenv(memory.VARIABLE, "8G")
    with pytest.raises(jm.ModelError, match="must be a number"):
        memory.available()


def test_a_parquet_file_is_refused_unread(system, tmp_path, monkeypatch):
    pd.DataFrame(dict.fromkeys(["id", "year", "y", "unused"], np.zeros(10**6))).to_parquet(
        tmp_path / "0.parquet"
    )
    for k in range(1, 90):
        (tmp_path / f"{k}.parquet").symlink_to(tmp_path / "0.parquet")
    monkeypatch.delattr(pyarrow.parquet.ParquetFile, "read")
    one_copy = 90e6 * 3 * 8 / GIB
    assert 2 * one_copy < needed(lambda: LINE.fit(tmp_path / "*.parquet"), jm.DataError) < 6 * one_copy


def test_a_curvature_and_draws_that_cannot_fit_are_refused(system):
    random, names = np.random.default_rng(0), [f"y{k}" for k in range(100)]
    visits = pd.DataFrame(random.normal(size=(2000, 101)), columns=["year", *names]).assign(
        id=np.arange(2000) // 5
    )
    wide = jm.JointModel({name: jm.Marker(f"{name} ~ year + (year | id)") for name in names}, time="year")
    assert needed(lambda: wide.fit(visits), jm.ModelError) > 3 * 8 * 20_400**2 / GIB
    line = jm.JointModel({name: wide.spec.markers[name] for name in names[:2]}, time="year")
    assert (
        needed(lambda: line.sample(visits, draws=100_000, chains=256), jm.ModelError) > 8 * 25.6e6 * 16 / GIB
    )


def test_predictions_that_cannot_fit_are_refused(system):
    random = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.arange(30_000) // 3, "year": random.random(30_000)})
    visits["y"] = random.normal(size=30_000) + random.normal(size=10_000)[visits["id"]]
    fit, times = LINE.fit(visits[:300]), np.linspace(1, 2, 1000)
    many = {"landmark": np.linspace(0, 1, 9), "times": times}
    assert needed(lambda: fit.predict_markers(visits, **many), jm.ModelError) > 90e6 * 7 * 8 / GIB
    # One subject's 30,000 visits, each a landmark with its own history.
    every = {"landmark": "year", "within": 1}
    assert needed(lambda: fit.predict_markers(visits.assign(id=1), **every), jm.ModelError) > 4.5e8 * 8 / GIB
