"""Two real processes on 127.0.0.1, each with its own subjects, against one process with them all."""

import os
import pickle
import socket
import subprocess
import sys

import job
import numpy as np
import pandas as pd
import pytest

import jmjax as jm
from jmjax.data import pilot
from jmjax.runtime.channel import decode

SAME = 1e-8


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Pair:
    def __init__(self, folder, *arguments):
        self.folder, port = folder, free_port()
        job.write_files(folder)
        logs = [folder / f"{rank}.log" for rank in (0, 1)]
        children = []
        try:
            for rank, log in enumerate(logs):
                with log.open("w") as file:
                    command = [sys.executable, job.__file__, str(port), str(rank), folder, *arguments]
                    children.append(subprocess.Popen(command, stdout=file, stderr=file))
            self.codes = [child.wait(500) for child in children]
        finally:
            for child in children:
                child.kill()
        self.logs = [log.read_text() for log in logs]

    def result(self, name, rank):
        path = self.folder / f"{name}-{rank}.pickle"
        assert path.exists(), "\n".join(self.logs)
        return pickle.loads(path.read_bytes())

    def __getitem__(self, name):
        return [self.result(name, rank) for rank in (0, 1)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("job"))


@pytest.fixture(autouse=True)
def small_pilot(monkeypatch):
    monkeypatch.setattr(pilot, "PILOT_SUBJECTS", job.PILOT)


def check_same(found, expected, where=""):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, rtol=SAME, atol=SAME, check_dtype=False, obj=where)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key in expected:
            check_same(found[key], expected[key], f"{where} {key}")
    elif isinstance(expected, list | tuple):
        for k, pair in enumerate(zip(found, expected, strict=True)):
            check_same(*pair, f"{where} {k}")
    elif isinstance(expected, float | np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=SAME, atol=SAME, err_msg=where)
    else:
        assert found == expected, where


def by_id(*tables):
    return pd.concat(tables).sort_values("id", kind="stable", ignore_index=True)


@pytest.mark.parametrize("name", job.SAME)
def test_both_get_the_answer_of_one_process(pair, name):
    both, expected = pair[name], job.SAME[name](lambda table: table)
    if isinstance(expected, dict) and "own" in expected:
        shares = [found.pop("own") for found in both]
        for key, table in expected.pop("own").items():
            check_same(by_id(*(own[key] for own in shares)), by_id(table), key)
    for found in both:
        check_same(found, expected)


def test_the_pilot_is_not_the_whole_cohort(pair):
    found = pair.result("scales", 0)
    assert len(found["pilot"]) < found["counts"]["subjects"] / 2


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("own rows", ["DataError", "'x' is empty in 1 subject (id 3)"]),
        ("twice", ["DataError", "more than one process (id 150)"]),
        ("never", ["DataError", "never happens", "all 300 subjects"]),
        ("collinear", ["DataError", "x is collinear with the baseline"]),
        ("types", ["DataError", "'x' does not have the same type"]),
        ("options", ["ModelError", "the same options"]),
        ("calls", ["ModelError", "the same options"]),
        ("budget", ["FitError", "passed its budget"]),
        ("bootstrap", ["ModelError", "The parametric bootstrap cannot combine"]),
        ("comparator", ["ModelError", "method='two_stage' cannot combine"]),
        ("score", ["ModelError", "score() cannot combine"]),
    ],
)
def test_an_error_is_raised_in_both(pair, name, words):
    for errors in pair["refusals"]:
        assert all(word in errors[name] for word in words), errors[name]


def test_commands_divide_the_files_and_write_each_subject_once(pair):
    visits, subjects = job.lines(lambda table: table)
    fit = jm.JointModel.from_dict(job.LINES).fit(visits, subjects)
    (shown, from_paths), (silent, _) = pair["commands"]
    assert all("300 subjects" in text for text in shown) and silent == ["", ""]
    check_same(from_paths["summary"], job.described(fit)["summary"])

    def parts(pattern):
        return [pd.read_csv(pair.folder / pattern.format(f"{rank}-of-2")) for rank in (0, 1)]

    for name in ("files", "ids"):
        check_same(jm.load(pair.folder / name / "fit.jmjax").summary(), fit.summary())
        check_same(by_id(*parts(name + "/random_effects-{}.csv")), fit.random_effects())
    assert set(parts("files/random_effects-{}.csv")[1]["id"] // 75) == {1, 3}
    risks = fit.predict_risk(visits, subjects, landmark=1, within=2, level=None)
    check_same(by_id(*parts("risks-{}.csv"))[["id", "risk"]], by_id(risks)[["id", "risk"]])


def test_a_process_can_work_alone(pair):
    assert pair["alone"] == [None, 100]


def test_a_lost_process_ends_the_job_with_a_message(pair):
    message, seconds = pair.result("lost", 1)
    assert message.startswith("FitError: Process 0 of 2 has ended or stopped answering")
    assert seconds < 5 * job.TIMEOUT
    assert pair.codes == [-9, 0]


def test_one_process_goes_on_from_the_checkpoint_of_the_lost_job(pair):
    model, tables = jm.JointModel.from_dict(job.LINES), job.lines(lambda table: table)
    with np.load(pair.folder / "lost.checkpoint") as saved:
        assert saved["stage"] > 0
    resumed, fresh = model.fit(*tables, checkpoint=pair.folder / "lost.checkpoint"), model.fit(*tables)
    np.testing.assert_allclose(resumed.estimate.values, fresh.estimate.values, atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs processes="),
        ({"processes": 2, "rank": 2}, "rank must be from 0 to 1"),
        ({"processes": 2.5, "rank": 0}, "processes must be a whole number"),
        ({"processes": 1, "rank": 0, "coordinator": "127.0.0.1"}, "'host:port'"),
        ({"processes": 1, "rank": 0, "coordinator": "node1:1"}, "listens on loopback"),
    ],
)
def test_connecting_is_refused_before_any_socket_opens(monkeypatch, arguments, cause):
    for name in (name for name in list(os.environ) if name.startswith(("SLURM_", "JMJAX_P", "JMJAX_L"))):
        monkeypatch.delenv(name)
    with pytest.raises(jm.ModelError, match=cause):
        jm.connect(**arguments)


def test_one_task_under_slurm_needs_no_coordinator(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    cluster = jm.connect()
    assert (cluster.rank, cluster.processes) == (0, 1)


def test_a_message_holds_only_data():
    with pytest.raises(jm.FitError, match=r"builtins\.len"):
        decode(pickle.dumps(len))
