"""A time budget, and one line on standard error that says what long work is doing."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from types import TracebackType

import numpy as np

from jmjax.runtime import collectives

QUIET_SECONDS = 4.0


class OutOfTime(Exception):
    """The budget is spent. Whoever holds the partial result turns this into a `FitError`."""


class Progress:
    """With `show=None`, work is reported once it has taken a few seconds.

    A terminal gets one line, rewritten; a log or notebook gets a new line now and then.
    """

    def __init__(self, show: bool | None = False, max_time: float | None = None) -> None:
        show = show if collectives.rank() == 0 else False
        self._start = time.monotonic()
        self._due = QUIET_SECONDS if show is None else 0.0 if show else float("inf")
        self._terminal = sys.stderr is not None and sys.stderr.isatty()
        self._width = 0
        self.max_time = max_time
        self.stage = "Preparing"
        self.detail = ""
        self._finish: float | None = None

    def begin(self, stage: str) -> None:
        self.stage, self.detail = stage, ""
        self.update()

    def expect(self, seconds: float | None) -> None:
        """How long the rest of the work should take."""
        self._finish = None if seconds is None else time.monotonic() + seconds

    @property
    def _is_late(self) -> bool:
        return self.max_time is not None and time.monotonic() - self._start > self.max_time

    def add_up(self, shares: np.ndarray) -> np.ndarray:
        """Over a job's processes, which all run out of time if any has."""
        if not collectives.is_shared():
            return shares
        sums = collectives.total(np.append(shares, self._is_late))
        if sums[-1]:
            raise OutOfTime
        return sums[:-1].reshape(shares.shape)

    def check_together(self) -> None:
        self.add_up(np.zeros(0))

    def update(self, done: int = 0, total: int = 0) -> None:
        elapsed = time.monotonic() - self._start
        # Processes that share the work stop together, at their next sum.
        if self._is_late and not collectives.is_shared():
            raise OutOfTime
        if elapsed < self._due:
            return
        self._due = elapsed + (0.2 if self._terminal else 10.0)
        notes = [self.stage, self.detail, f"{done / total:.0%}" if total else "", f"{elapsed:.0f} s"]
        if self._finish is not None:
            notes.append(f"about {_duration(self._finish - time.monotonic())} left")
        line = "jmjax: " + ", ".join(filter(None, notes))
        if self._terminal:
            # A line that wraps cannot be rewritten.
            room = _columns() - 1
            line = line if len(line) <= room else "..." + line[3 - room :]
        _write(f"\r{line:{self._width}}" if self._terminal else f"{line}\n")
        self._width = len(line) if self._terminal else 0

    def __enter__(self) -> "Progress":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._width:
            _write("\r" + " " * self._width + "\r")


def _write(text: str) -> None:
    """A terminal that has gone, or a full log, must not end a long run."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            print(text, end="", file=sys.stderr, flush=True)


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except (OSError, ValueError):
        return 80


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 1):.0f} s"
