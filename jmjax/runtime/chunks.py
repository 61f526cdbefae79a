"""A cohort's chunks, held where functions of them are worked out: on the cores, or on accelerators."""

from __future__ import annotations

import abc
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from jmjax.runtime.calls import Call, Common, Returned, is_in_lockstep, make_calls
from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.devices import AXIS, placement
from jmjax.runtime.packing import Form, Packed, aligned, over_rows, stack_into
from jmjax.runtime.precision import float64, real
from jmjax.runtime.threads import cores

# Chunks in one call on a CPU, and points in one call on an accelerator.
STACKED, POINTS_IN_CALL = 4, 32
# Subjects in a chunk that goes alone.
WIDE = 512
# The points that are worked on together have at most this many calls, and this many numbers.
CALLS_AT_ONCE, NUMBERS_AT_ONCE = 512, 2**20
# Seconds of work that take no longer than waking another thread to share them.
TOO_BRIEF = 2e-3


@dataclass
class Gathered:
    """What a function gave at one point. Indexing gives an array that was kept, with every chunk's lanes."""

    summed: Packed
    keep: int
    # For each run of chunks, what fetches one of those arrays, with a row for each chunk.
    runs: list[Callable[[int], Any]]

    @property
    def total(self) -> Any:
        return self.summed.form.views(self.summed.numbers)

    def by_chunk(self, index: int) -> list[Any]:
        return [own for fetch in self.runs for own in fetch(index)]

    def __getitem__(self, index: int) -> Any:
        return np.concatenate(self.by_chunk(index), -1)


class _Task(NamedTuple):
    function: Callable[..., Any]
    common: Common
    shared: Packed
    # For each run of chunks, its own stack and any beside it.
    stacks: list[tuple[Packed, ...]]
    keep: int
    often: bool


def hold(trees: Sequence[Any]) -> "Chunks":
    return _Resident(trees) if placement().accelerated and not is_in_lockstep() else InCalls(trees)


class Chunks(abc.ABC):
    """Trees of arrays, stacked in runs of one form and at most `longest`."""

    def __init__(self, trees: Sequence[Any], longest: int) -> None:
        lengths = [len(list(same)) for _, same in itertools.groupby(map(Form.of, trees))]
        self._counts = [min(longest, length - k) for length in lengths for k in range(0, length, longest)]
        self._stacks = self._stack_all(trees)

    def run(
        self,
        function: Callable[..., tuple[Any, Any]],
        common: Common,
        points: Iterable[Any],
        shared: Packed,
        *,
        keep: int = 0,
        beside: Sequence[Any] = (),
        often: bool = False,
        report: Callable[[int], None] = lambda done: None,
    ) -> Iterator[Gathered]:
        """`function(common, point, shared, chunk)` of every chunk, at each point.

        It returns a tree to sum over the chunks, and arrays with lanes last, of which the first `keep` are
        kept. `beside` has one more argument for each chunk. `often` compiles for many points in one call.
        """
        stacks = list(zip(self._stacks, *([self._stack_all(beside)] if beside else []), strict=True))
        task = _Task(function, common, shared, stacks, keep, often)
        packed, done = map(Packed.of, points), 0
        while first := next(packed, None):
            group = [first, *itertools.islice(packed, self._at_once(task, first) - 1)]
            yield from self._at(task, group, done, report)
            done += len(group)

    def upcoming(
        self, function: Callable[..., Any], common: Common, point: Any, shared: Packed, often: bool = False
    ) -> list[tuple[Any, ...]]:
        """What a plain `run` would compile, for `compiling_ahead`, if the cores are free for that."""
        return []

    def _stack_all(self, trees: Sequence[Any]) -> list[Packed]:
        firsts = itertools.accumulate(self._counts, initial=0)
        return [self._stack(Form.of(trees[a]), trees[a:b]) for a, b in itertools.pairwise(firsts)]

    @abc.abstractmethod
    def share(self, tree: Any) -> Packed:
        """An argument that stays the same for many runs."""

    @abc.abstractmethod
    def _stack(self, form: Form, trees: Sequence[Any]) -> Packed: ...

    @abc.abstractmethod
    def _at_once(self, task: _Task, point: Packed) -> int: ...

    @abc.abstractmethod
    def _at(
        self, task: _Task, points: list[Packed], done: int, report: Callable[[int], None]
    ) -> list[Gathered]: ...


def _fitting(point: Packed, most: int) -> int:
    return max(min(NUMBERS_AT_ONCE // max(len(point.numbers), 1), most), 1)


class InCalls(Chunks):
    """A few chunks to a call. The cores share the calls, or other replicates' go beside them.

    What is compiled does not depend on how many there are.
    """

    def __init__(self, trees: Sequence[Any]) -> None:
        self._where = placement()
        # Wide chunks have no overhead to spare, and a loop over them would hold their results thrice.
        widest = max(jax.tree.leaves(tree)[-1].shape[-1] for tree in trees)
        wide = self._where.accelerated or widest >= WIDE
        self._height = 1 if wide else STACKED
        # The least that one point has taken.
        self._seconds: dict[tuple[Callable[..., Any], Common], float] = defaultdict(lambda: np.inf)
        super().__init__(trees, self._height)

    def _held(self, form: Form, numbers: Any) -> Packed:
        return Packed(form, numbers if self._where.on_cpu else on_device(numbers)[0])

    def share(self, tree: Any) -> Packed:
        return self._held(*Packed.of(tree))

    def _stack(self, form: Form, trees: Sequence[Any]) -> Packed:
        stack_into(numbers := aligned(self._height, form.ends[-1]), trees)
        return self._held(form, numbers)

    def _at_once(self, task: _Task, point: Packed) -> int:
        return _fitting(point, CALLS_AT_ONCE // len(self._counts))

    def _at(
        self, task: _Task, points: list[Packed], done: int, report: Callable[[int], None]
    ) -> list[Gathered]:
        work = task.function, task.common
        alone = cores() == 1 or self._seconds[work] * len(points) < TOO_BRIEF
        # A whole stack in a call spares its overhead, if that leaves enough calls to share out evenly.
        step = STACKED if alone or len(points) * len(self._counts) >= 4 * cores() else 1
        parts = [
            (stacks, range(count)[k : k + step])
            for stacks, count in zip(task.stacks, self._counts, strict=True)
            for k in range(0, count, step)
        ]
        calls = [
            Call(task.function, task.common, (point, task.shared), *part, self._where)
            for point in points
            for part in parts
        ]
        sums = [_Sum(task.keep, self._height) for _ in points]
        seconds = make_calls(
            calls,
            lambda started: report(done + started // len(parts)),
            lambda index, result: sums[index // len(parts)].add(calls[index].rows, result),
            alone,
        )
        self._seconds[work] = min(self._seconds[work], seconds / len(points))
        return [each.gathered() for each in sums]


def _plus(total: Any, more: Any) -> Any:
    if total is None:
        return more
    with np.errstate(all="ignore"):
        return total + more


class _Sum:
    """Within each stack and then across them, so that it is the same however stacks are cut into calls."""

    def __init__(self, keep: int, height: int) -> None:
        self._keep, self._height, self._runs = keep, height, list[Callable[[int], Any]]()
        self._before: Any = None
        self._last: Any = None

    def add(self, rows: range, result: Returned) -> None:
        self._form, kept, numbers = result
        size = self._form.ends[-1]
        if rows.start:
            self._last = _plus(self._last, numbers[:size])
        else:
            self._before, self._last = _plus(self._before, self._last), numbers[:size]
        if self._keep:
            # A copy lets the rest go.
            own = numbers[size:].reshape(self._height, -1)[rows.start : rows.stop, : kept.ends[self._keep]]
            self._runs.append(functools.partial(kept.leaf, own.copy()))

    def gathered(self) -> Gathered:
        return Gathered(Packed(self._form, _plus(self._before, self._last)), self._keep, self._runs)


class _Resident(Chunks):
    """Chunks are dealt to the devices, and stay there. One call goes through all those of one form."""

    def __init__(self, trees: Sequence[Any]) -> None:
        placement().require_room(sum(Form.of(tree).ends[-1] for tree in trees) * real().itemsize)
        self._mesh = placement().mesh
        self._everywhere, self._dealt = (
            NamedSharding(self._mesh, Spec()),
            NamedSharding(self._mesh, Spec(AXIS)),
        )
        super().__init__(trees, len(trees))
        devices = self._mesh.size
        dealt = [(count - np.arange(devices, dtype=np.int32) - 1) // devices + 1 for count in self._counts]
        self._filled = on_device(dealt, self._dealt)

    def share(self, tree: Any) -> Packed:
        form, numbers = Packed.of(tree)
        return Packed(form, *on_device(numbers, self._everywhere))

    def _stack(self, form: Form, trees: Sequence[Any]) -> Packed:
        devices = self._mesh.size
        numbers = aligned(devices, -(-len(trees) // devices), form.ends[-1])
        stack_into([numbers[k % devices, k // devices] for k in range(len(trees))], trees)
        return Packed(form, *on_device(numbers, self._dealt))

    def _at_once(self, task: _Task, point: Packed) -> int:
        return _fitting(point, POINTS_IN_CALL) if task.often and not task.keep else 1

    def _at(
        self, task: _Task, points: list[Packed], done: int, report: Callable[[int], None]
    ) -> list[Gathered]:
        report(done)
        sums, runs = [], list[Callable[[int], Any]]()
        for (function, *arguments), count in zip(self._calls(task, points), self._counts, strict=True):
            with float64():
                summed, kept = executable(function, *arguments)(*jax.tree.leaves(arguments))
            sums.append(summed.numbers)
            runs.append(functools.partial(_fetch, kept[: task.keep], count))
        totals = functools.reduce(_plus, (np.asarray(each, float) for each in sums))
        return [Gathered(Packed(summed.form, total), task.keep, runs) for total in totals[: len(points)]]

    def upcoming(
        self, function: Callable[..., Any], common: Common, point: Any, shared: Packed, often: bool = False
    ) -> list[tuple[Any, ...]]:
        task = _Task(function, common, shared, [(stack,) for stack in self._stacks], 0, often)
        return self._calls(task, [Packed.of(point)])

    def _calls(self, task: _Task, points: list[Packed]) -> list[tuple[Any, ...]]:
        """For each form of chunk, a function and then its arguments."""
        form, first = points[0]
        numbers = np.zeros((_fitting(points[0], POINTS_IN_CALL) if task.often else 1, len(first)), form.real)
        numbers[: len(points)] = [point.numbers for point in points]
        count, numbers = on_device((np.array(len(points), np.int32), numbers), self._everywhere)
        common = jax.tree.unflatten(
            jax.tree.structure(task.common.tree), task.common.leaves(self._everywhere)
        )
        same = _OnMesh(task.function, self._mesh), common, count, Packed(form, numbers), task.shared
        return [(*same, *own) for own in zip(self._filled, task.stacks, strict=True)]


def _fetch(kept: list[Any], count: int, index: int) -> Any:
    by_device = np.asarray(kept[index], float)
    return [by_device[k % len(by_device), k // len(by_device)] for k in range(count)]


@dataclass(frozen=True)
class _OnMesh:
    """The sums at the first `count` points, and what is kept at the last of them."""

    function: Callable[..., Any]
    mesh: Mesh

    def __call__(self, *arguments: Any) -> tuple[Packed, list[Any]]:
        specs = (*[Spec()] * 4, Spec(AXIS), Spec(AXIS))
        return jax.shard_map(
            self._on_one, mesh=self.mesh, in_specs=specs, out_specs=(Spec(), Spec(AXIS)), check_vma=False
        )(*arguments)

    def _on_one(
        self, common: Any, count: Any, points: Packed, shared: Packed, filled: Any, stacks: tuple[Packed, ...]
    ) -> tuple[Packed, list[Any]]:
        own = [Packed(form, numbers[0]) for form, numbers in stacks]

        @jax.jit
        def at(point: Any) -> tuple[Packed, Packed]:
            return over_rows(self.function, common, (Packed(points.form, point), shared), own, (0, filled[0]))

        def fill(row: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
            total, kept = at(points.numbers[row])
            return state[0].at[row].set(total.numbers), kept.numbers

        total, kept = at.eval_shape(points.numbers[0])
        blank = jnp.zeros((len(points.numbers), *total.numbers.shape)), jnp.zeros(kept.numbers.shape)
        if len(points.numbers) > 1:
            totals, rows = jax.lax.fori_loop(0, count, fill, blank)
        else:
            totals, rows = fill(0, blank)
        leaves = [kept.form.leaf(rows[None], k) for k in range(len(kept.form.shapes))]
        return Packed(total.form, jax.lax.psum(totals, AXIS)), leaves
