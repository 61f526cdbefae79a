"""Threads and progress."""

import threading

import jax
import pytest

from jmjax.runtime import threads
from jmjax.runtime.progress import Progress


def test_work_is_shared_between_threads_in_float64_and_returned_in_order(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 2)
    both_here = threading.Barrier(2, timeout=30)

    def work(item):
        both_here.wait()
        return item, jax.numpy.zeros(1).dtype.name

    assert threads.map_on_cores(work, range(6)) == [(k, "float64") for k in range(6)]


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.map_on_cores(lambda item: 1 / (item - 7), range(20))


@pytest.mark.parametrize(("show", "lines"), [(True, ["jmjax: standard errors"]), (None, []), (False, [])])
def test_progress_goes_to_standard_error_when_asked_for(capsys, show, lines):
    with Progress(show) as progress:
        progress.begin("standard errors")
    captured = capsys.readouterr()
    assert captured.out == ""
    assert [line.split(",")[0] for line in captured.err.splitlines()] == lines
