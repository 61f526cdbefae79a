"""Many calls of one compiled function: spread over the cores, or in batches with other replicates."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.devices import Placement, accelerated, placement
from jmjax.runtime.fusing import in_one_piece
from jmjax.runtime.precision import float64, real, rounded
from jmjax.runtime.threads import map_on_cores

STACKED, BATCH = 4, 32
# A batch is narrower if its arguments would hold more numbers than this.
BATCH_NUMBERS = 2**22
# A replicate in lockstep sets `ask`, which takes its calls and returns their results.
this_thread = threading.local()


@dataclass(frozen=True, eq=False)
class Form:
    """A tree of arrays without their values. Equal forms are one object, which is quick to look up."""

    structure: Any
    shapes: tuple[tuple[tuple[int, ...], Any], ...]
    # The type that they are packed in.
    real: Any

    @property
    def ends(self) -> list[int]:
        return [0, *itertools.accumulate(math.prod(shape) for shape, _ in self.shapes)]

    def unpack(self, numbers: Any) -> Any:
        parts = zip(itertools.pairwise(self.ends), self.shapes, strict=True)
        return self.structure.unflatten(
            numbers[a:b].reshape(s).astype(jax.dtypes.canonicalize_dtype(kind)) for (a, b), (s, kind) in parts
        )


_form = functools.lru_cache(maxsize=1024)(Form)


class Packed(NamedTuple):
    """A tree as one array, because each argument of a call costs as much as a subject's gradient does."""

    form: Form
    numbers: Any

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        form = _form(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), real())
        return cls(form, np.concatenate([np.zeros(0), *leaves], axis=None, dtype=form.real))

    def held(self) -> "Packed":
        """On the device, unless that is the host."""
        return self if placement().on_cpu else Packed(self.form, *on_device(self.numbers))


def stacks(trees: Iterable[Any]) -> Iterator[tuple[Packed, int]]:
    """Runs of trees as the rows of one array, for a call to go through, and how many are filled."""
    height = 1 if accelerated() else STACKED
    for form, same in itertools.groupby(map(Packed.of, trees), lambda packed: packed.form):
        while rows := [packed.numbers for packed in itertools.islice(same, height)]:
            numbers = _aligned(height, len(rows[0]))
            numbers[: len(rows)] = rows
            yield Packed(form, numbers).held(), len(rows)


def _aligned(*shape: int) -> Any:
    """Zeros that start on a multiple of 64 bytes, which XLA reads in place."""
    room = np.zeros(math.prod(shape) + 16, real())
    return room[-room.ctypes.data % 64 // room.itemsize :][: math.prod(shape)].reshape(shape)


class Common:
    """An argument that is large, and the same for many cohorts. A batch has one copy."""

    def __init__(self, tree: Any) -> None:
        self.tree, self._copies = rounded(tree), dict[Any, list[Any]]()

    @property
    def leaves(self) -> list[Any]:
        if (device := placement().devices[0]) not in self._copies:
            self._copies[device] = on_device(self.tree)
        return self._copies[device]


class Call(NamedTuple):
    """Of `function(common, *own, tree)` for some trees of a stack. Each gives one row of the result."""

    function: Callable[..., Any]
    common: Common
    own: tuple[Packed, ...]
    stack: Packed
    rows: range

    @classmethod
    def once(cls, function: Callable[..., Any], common: Common, *own: Packed) -> "Call":
        return cls(function, common, own[:-1], Packed(own[-1].form, own[-1].numbers[None]), range(1))

    @property
    def kind(self) -> tuple[Any, ...]:
        forms = (*(packed.form for packed in self.own), self.stack.form)
        return self.function, self.common, forms, len(self.stack.numbers)

    @property
    def arguments(self) -> list[Any]:
        return [
            _limits(self.rows, placement().devices[0]),
            self.stack.numbers,
            *(packed.numbers for packed in self.own),
        ]


@functools.cache
def _limits(rows: range, device: Any) -> Any:
    return on_device(np.array([rows.start, rows.stop], np.int32))[0]


def make_calls(calls: Sequence[Call], before: Callable[[int], None]) -> list[Any]:
    """Their results, in order. `before` is told how many have been started."""

    def make(index: int) -> Any:
        before(index)
        call = calls[index]
        return np.asarray(_compiled(*call.kind, 0, placement())(*call.common.leaves, *call.arguments))

    if hasattr(this_thread, "ask"):
        before(0)
        results = this_thread.ask(calls)
    else:
        results = map_on_cores(make, range(len(calls)))
    pairs = zip(calls, results, strict=True)
    return [np.asarray(result[call.rows.start : call.rows.stop], float) for call, result in pairs]


def make_in_batches(calls: Sequence[Call]) -> list[Any]:
    """A batch's width follows from the shapes alone, so no result depends on which calls go beside it."""
    by_kind: dict[Any, list[int]] = {}
    for index, call in enumerate(calls):
        by_kind.setdefault(call.kind, []).append(index)
    results: dict[int, Any] = {}
    for kind, indices in by_kind.items():
        first = calls[indices[0]]
        width = min(max(BATCH_NUMBERS // sum(array.size for array in first.arguments), 1), BATCH)
        for chosen in (indices[k : k + width] for k in range(0, len(indices), width)):
            padded = chosen + chosen[-1:] * (width - len(chosen))
            arguments = [array for index in padded for array in calls[index].arguments]
            with float64():
                batch = np.asarray(_compiled(*kind, width, placement())(*first.common.leaves, *arguments))
            results.update(zip(chosen, batch, strict=False))
    return [results[index] for index in range(len(calls))]


@dataclass(frozen=True)
class _OnPacked:
    function: Callable[..., Any]
    forms: tuple[Form, ...]
    batched: bool

    def __call__(self, common: Any, calls: list[list[Any]]) -> Any:
        @in_one_piece
        def of_row(common: Any, *numbers: Any) -> Any:
            return self.function(common, *map(Form.unpack, self.forms, numbers))

        def one(limits: Any, stack: Any, *own: Any) -> Any:
            def fill(row: Any, results: Any) -> Any:
                return jax.lax.dynamic_update_index_in_dim(results, of_row(common, *own, stack[row]), row, 0)

            if len(stack) == 1:
                return of_row(common, *own, stack[0])[None]
            like = of_row.eval_shape(common, *own, stack[0])
            return jax.lax.fori_loop(
                limits[0], limits[1], fill, jnp.zeros((len(stack), *like.shape), like.dtype)
            )

        if self.batched:
            return jax.vmap(one)(*map(jnp.stack, zip(*calls, strict=True)))
        return one(*calls[0])


@functools.lru_cache(maxsize=16)
def _compiled(
    function: Callable[..., Any],
    common: Common,
    forms: tuple[Form, ...],
    height: int,
    width: int,
    where: Placement,
) -> Any:
    """For a batch of `width` calls, or with 0 for a lone one."""
    *own, row = (form.ends[-1:] for form in forms)
    arguments = [
        np.zeros(2, np.int32),
        *(jax.ShapeDtypeStruct(s, forms[-1].real) for s in [[height, *row], *own]),
    ]
    return executable(_OnPacked(function, forms, width > 0), common.tree, [arguments] * max(width, 1))
