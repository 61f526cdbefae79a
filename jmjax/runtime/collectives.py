"""Sums and gathers over a job's processes. Outside `together`, or with one process, they change nothing.

Every process must make the same calls in the same order, so none may hang on its own share of the data.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jmjax.errors import DataError, FitError, JmjaxError, MissingColumnError, ModelError
from jmjax.runtime.channel import Channel

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

# Past this many entries, each process adds up one slice of an array, so that none receives every copy.
LARGE = 2**12
_ERRORS = {kind.__name__: kind for kind in (DataError, FitError, MissingColumnError, ModelError)}


@dataclass
class _State:
    # While connected to others, unless working alone.
    channel: Channel | None = None
    together: bool = False
    # What ended the work together, which every process then knows of.
    ending: BaseException | None = None


state = _State()


def rank() -> int:
    return state.channel.rank if state.channel else 0


def processes() -> int:
    return state.channel.processes if state.channel else 1


def is_shared() -> bool:
    """Whether the data at hand are only this process's share."""
    return state.together


def refuse_shared(what: str, remedy: str = "") -> None:
    if state.channel:
        raise ModelError(
            f"{what} cannot combine the subjects of {processes()} processes. {remedy}"
            "On tables that one process holds whole, run it there or inside `with cluster.alone():`."
        )


def of_whole_tables(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For what sums over the subjects of its tables, and would take one process's share for all."""

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        if any(t is not None for t in (*arguments[1:], *map(options.get, ("visits", "subjects", "tables")))):
            refuse_shared(f"{function.__name__}()")
        return function(*arguments, **options)

    return checked


@contextlib.contextmanager
def alone() -> Iterator[None]:
    before = state.channel, state.together
    state.channel, state.together = None, False
    try:
        yield
    finally:
        state.channel, state.together = before


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Work on data that are shared out. An error in any process is raised in all."""
    if state.together or not state.channel:
        yield
        return
    state.together, state.ending = True, None
    try:
        yield
        gather(None)
    except BaseException as error:
        if state.ending:
            raise state.ending from None
        kind = type(error).__name__
        with contextlib.suppress(JmjaxError):
            _exchange(None, error=(kind, str(error) if kind in _ERRORS else f"{kind}: {error}"))
        raise
    finally:
        state.together = False


def _exchange(
    value: Any, to_each: Sequence[Any] = (), error: tuple[str, str] | None = None
) -> tuple[list[Any], list[Any]]:
    assert state.channel is not None
    if state.ending:
        raise state.ending
    try:
        messages, own = state.channel.exchange((_place(), error, value), to_each)
        places, errors, values = zip(*messages, strict=True)
        for sender, (kind, text) in ((k, each) for k, each in enumerate(errors) if each):
            raise _ERRORS.get(kind, FitError)(f"In process {sender} of {len(errors)}: {text}")
        if len(set(places)) > 1:
            raise ModelError(
                f"The processes have gone different ways, to {' and '.join(dict.fromkeys(places))}. All must "
                "make the same calls, with the same model, options and columns."
            )
    except JmjaxError as ending:
        state.ending = ending
        raise
    return list(values), own


def _place() -> str:
    """The line that asked."""
    frame = sys._getframe()
    while frame.f_code.co_filename in (__file__, contextlib.__file__) and frame.f_back:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def gather(value: Value) -> list[Value]:
    """Each process's, in rank order."""
    return _exchange(value)[0] if state.together else [value]


def first(value: Value) -> Value:
    """The first process's, for what depends on a clock, a file or chance."""
    return gather(None if rank() and state.together else value)[0]  # type: ignore[return-value]


def require_same(what: str, value: Any) -> None:
    found = gather(value)
    for sender in (k for k, other in enumerate(found) if other != found[0]):
        raise ModelError(
            f"Every process needs the same {what}, but process 0 has {found[0]} and process {sender} has "
            f"{found[sender]}."
        )


def anywhere(flag: Any) -> bool:
    return any(gather(bool(flag)))


def everywhere(flag: Any) -> bool:
    return all(gather(bool(flag)))


def total(value: Value) -> Value:
    """Added in rank order, so that all get the same bits. A tuple is added item by item."""
    if not state.together:
        return value
    if isinstance(value, np.ndarray) and value.size > LARGE:
        slices = _exchange(None, np.array_split(value.ravel(), processes()))[1]
        return joined(_add(slices)).reshape(value.shape)
    found: list[Any] = gather(value)
    return tuple(map(_add, zip(*found, strict=True))) if isinstance(value, tuple) else _add(found)  # type: ignore[return-value]


def _add(values: Sequence[Any]) -> Any:
    with np.errstate(all="ignore"):
        return functools.reduce(operator.add, values)


def least(values: Any) -> float:
    """Infinite if no process has any."""
    return min(gather(float(np.min(np.asarray(values, float), initial=np.inf))))


def greatest(values: Any) -> float:
    return max(gather(float(np.max(np.asarray(values, float), initial=-np.inf))))


def joined(values: Any) -> Any:
    """All the processes' arrays, end to end along the last axis."""
    return np.concatenate(gather(values), -1) if state.together else values


def ask_owners(owner: Any, columns: Any, answer: Callable[[Any], Any]) -> Any:
    """Send each column to its owner, where `answer` sees all that arrive, in rank order, and answers each."""
    if not state.together:
        return answer(columns)
    order = np.argsort(owner, kind="stable")
    ends = np.bincount(owner, minlength=processes()).cumsum()[:-1]
    received = _exchange(None, np.split(columns[..., order], ends, -1))[1]
    answers = answer(np.concatenate(received, -1))
    ends = np.cumsum([each.shape[-1] for each in received])[:-1]
    found = np.empty(len(order), answers.dtype)
    found[order] = np.concatenate(_exchange(None, np.split(answers, ends))[1])
    return found
