"""Ordinary fits side by side, so that their calls of a compiled function reach the device in batches.

Each runs on a thread, which only keeps its place: one runs at a time, until it needs the device.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from jmjax.runtime.calls import BATCH, Call, make_in_batches, this_thread
from jmjax.runtime.devices import Placement, carried, placement

Outcome = TypeVar("Outcome")

# Results wait for those before them. This many keep the batches full behind a slow one.
MAX_HELD = 16 * BATCH


class _Member:
    def __init__(self, task: Callable[[int], Any], index: int, where: Placement) -> None:
        self.where = where
        self.outcome: Future[Any] = Future()
        # What it is waiting for.
        self.calls: Sequence[Call] = []
        self._asked, self._answers = SimpleQueue[Sequence[Call]](), SimpleQueue[list[Any] | None]()
        threading.Thread(
            target=carried(self._run, where), args=(task, index), name="jmjax", daemon=True
        ).start()

    def _run(self, task: Callable[[int], Any], index: int) -> None:
        this_thread.ask = self._ask
        try:
            self._wait()
            self.outcome.set_result(task(index))
        except BaseException as error:
            self.outcome.set_exception(error)
        self._asked.put([])

    def _wait(self) -> list[Any]:
        if (results := self._answers.get()) is None:
            raise GeneratorExit
        return results

    def _ask(self, calls: Sequence[Call]) -> list[Any]:
        self._asked.put(calls)
        return self._wait()

    def resume(self, results: list[Any]) -> None:
        self._answers.put(results)
        self.calls = self._asked.get()

    def cancel(self) -> None:
        self._answers.put(None)


def in_lockstep(task: Callable[[int], Outcome], indices: Iterable[int]) -> Iterator[Outcome]:
    """`task(index)` for each index, in order. When one ends, however it does, the next takes its place."""
    places = placement().each()
    waiting, held, running = iter(indices), deque[_Member](), list[_Member]()
    try:
        while True:
            room = min(BATCH * len(places) - len(running), MAX_HELD * len(places) - len(held))
            for index in itertools.islice(waiting, room):
                load = Counter(member.where for member in running)
                running.append(_Member(task, index, min(places, key=load.__getitem__)))
                held.append(running[-1])
            if not running:
                return
            results = iter(make_in_batches([call for member in running for call in member.calls]))
            for member in running:
                member.resume(list(itertools.islice(results, len(member.calls))))
            running = [member for member in running if not member.outcome.done()]
            while held and held[0].outcome.done():
                yield held.popleft().outcome.result()
    finally:
        for member in running:
            member.cancel()
