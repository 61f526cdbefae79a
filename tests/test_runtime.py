"""Threads, compiled calls and progress."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmjax.runtime import blas, calls, fusing, threads
from jmjax.runtime.calls import Common
from jmjax.runtime.chunks import hold
from jmjax.runtime.compilation import executable
from jmjax.runtime.fusing import in_one_piece
from jmjax.runtime.lockstep import in_lockstep
from jmjax.runtime.precision import float64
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


def test_the_last_to_leave_gives_blas_its_threads_back():
    def counts():
        return {each["num_threads"] for each in blas._libraries().select(user_api="blas").info()}

    with blas._libraries().limit(limits=2, user_api="blas"):
        before, first, second = counts(), blas.one_blas_thread(), blas.one_blas_thread()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert counts() <= {1}
        assert counts() == before


def optimised_away(x, y):
    return jnp.cumsum(x) + jnp.stack([x, y])[0]


def needs_lapack(x, y):
    return jnp.linalg.eigvalsh(jnp.diag(x)) + y


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "expected", "marked"), [(optimised_away, [2, 5], True), (needs_lapack, [4, 6], False)]
)
def test_a_function_is_one_piece_only_if_it_can_be(function, expected, marked):
    x, y = np.array([1.0, 2.0]), np.array([3.0, 4.0])
    with float64():
        assert executable(in_one_piece(function), x, y)(x, y).tolist() == expected
        module = jax.jit(lambda x, y: in_one_piece(function)(x, y)).lower(x, y).compiler_ir()
    fusing.mark_pieces(module)
    assert ("xla_cpu_small_call" in str(module)) == marked


def test_a_piece_that_xla_refuses_is_compiled_as_usual(monkeypatch):
    monkeypatch.setattr(fusing, "NEED_RUNTIME", ())
    x = np.array([1.0, 2.0])
    with float64():
        assert executable(in_one_piece(needs_lapack), x, x)(x, x).tolist() == [2, 4]


def power(base, times, _, start):
    """A loop whose length differs between the calls of a batch."""
    return None, jax.lax.fori_loop(0, times, lambda _, value: value * base, start)


def ask(base, start, times):
    chunks = hold(np.array([[-1.0], [start], [-1.0]]))
    (found,) = chunks.run(power, base, [np.array(times, np.int32)], chunks.share(()), keep=1)
    return found[0][1]


@pytest.mark.quick
def test_tasks_in_lockstep_may_differ_in_length_and_end_without_a_call():
    bases = [Common(np.array(2.0)), Common(np.array(3.0))]

    def task(k):
        return sum(ask(bases[k % 2], k, times) for times in range(k % 5))

    indices = range(3 * calls.BATCH)
    expected = [k * sum((2 + k % 2) ** times for times in range(k % 5)) for k in indices]
    assert list(in_lockstep(task, indices)) == expected == list(map(task, indices))


def test_an_error_in_lockstep_comes_in_its_turn_and_ends_the_other_tasks():
    base, ended = Common(np.array(2.0)), threading.Semaphore(0)

    def task(k):
        try:
            while k > 2:
                ask(base, 1, 1)
            return sum(ask(base, 1, 1) for _ in range(4 - 2 * k)) / (2 - k)
        finally:
            ended.release()

    results = in_lockstep(task, range(6))
    assert [next(results), next(results)] == [4, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert all(ended.acquire(timeout=30) for _ in range(6))


@pytest.mark.parametrize(("show", "lines"), [(True, ["jmjax: standard errors"]), (None, []), (False, [])])
def test_progress_goes_to_standard_error_when_asked_for(capsys, show, lines):
    with Progress(show) as progress:
        progress.begin("standard errors")
    captured = capsys.readouterr()
    assert captured.out == ""
    assert [line.split(",")[0] for line in captured.err.splitlines()] == lines


def test_work_within_work_does_not_wait_for_threads_that_are_all_busy(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 2)
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threads, "_pool", lambda _: pool)
        both_here = threading.Barrier(2, timeout=30)

        def work(item):
            both_here.wait()
            return threads.map_on_cores(abs, [item, -2])

        assert threads.map_on_cores(work, [0, -1]) == [[0, 2], [1, 2]]
