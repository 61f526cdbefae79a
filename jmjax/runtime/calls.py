"""Many calls of one compiled function: spread over the cores, or in batches with other replicates."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmjax.runtime.compilation import executable, on_device
from jmjax.runtime.fusing import in_one_piece
from jmjax.runtime.precision import float64
from jmjax.runtime.threads import map_on_cores

BATCH = 32
# A batch is narrower if its arguments would hold more numbers than this.
BATCH_NUMBERS = 2**22
# A replicate in lockstep sets `ask`, which takes its calls and returns their results.
this_thread = threading.local()


@dataclass(frozen=True, eq=False)
class Form:
    """A tree of arrays without their values. Equal forms are one object, which is quick to look up."""

    structure: Any
    shapes: tuple[tuple[tuple[int, ...], Any], ...]

    @property
    def ends(self) -> list[int]:
        return [0, *itertools.accumulate(math.prod(shape) for shape, _ in self.shapes)]

    def unpack(self, numbers: Any) -> Any:
        parts = zip(itertools.pairwise(self.ends), self.shapes, strict=True)
        return self.structure.unflatten(numbers[a:b].reshape(s).astype(kind) for (a, b), (s, kind) in parts)


_form = functools.lru_cache(maxsize=1024)(Form)


class Packed(NamedTuple):
    """A tree as one array, because each argument of a call costs as much as a subject's gradient does."""

    form: Form
    numbers: Any

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        form = _form(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))
        return cls(form, np.concatenate([np.zeros(0), *leaves], axis=None))

    @classmethod
    def on_device(cls, trees: Sequence[Any]) -> list["Packed"]:
        forms, numbers = zip(*map(cls.of, trees), strict=True)
        return list(map(cls, forms, on_device(numbers)))


class Common:
    """An argument that is large, and the same for many cohorts. A batch has one copy."""

    def __init__(self, tree: Any) -> None:
        self.tree, self.leaves = tree, on_device(tree)


class Call(NamedTuple):
    """Of `function(common, *own)`, which returns one array."""

    function: Callable[..., Any]
    common: Common
    own: tuple[Packed, ...]

    @property
    def kind(self) -> tuple[Callable[..., Any], Common, tuple[Form, ...]]:
        return self.function, self.common, tuple(packed.form for packed in self.own)


def make_calls(calls: Sequence[Call], before: Callable[[int], None]) -> list[Any]:
    """Their results, in order. `before` is told how many have been started."""
    if hasattr(this_thread, "ask"):
        before(0)
        return this_thread.ask(calls)

    def make(index: int) -> Any:
        before(index)
        call = calls[index]
        return np.asarray(_compiled(*call.kind, 0)(*call.common.leaves, *(p.numbers for p in call.own)))

    return map_on_cores(make, range(len(calls)))


def make_in_batches(calls: Sequence[Call]) -> list[Any]:
    """A batch's width follows from the shapes alone, so no result depends on which calls go beside it."""
    by_kind: dict[Any, list[int]] = {}
    for index, call in enumerate(calls):
        by_kind.setdefault(call.kind, []).append(index)
    results: dict[int, Any] = {}
    for (function, common, forms), indices in by_kind.items():
        width = min(max(BATCH_NUMBERS // sum(form.ends[-1] for form in forms), 1), BATCH)
        for chosen in (indices[k : k + width] for k in range(0, len(indices), width)):
            padded = chosen + chosen[-1:] * (width - len(chosen))
            own = [packed.numbers for index in padded for packed in calls[index].own]
            with float64():
                rows = np.asarray(_compiled(function, common, forms, width)(*common.leaves, *own))
            results.update(zip(chosen, rows, strict=False))
    return [results[index] for index in range(len(calls))]


@dataclass(frozen=True)
class _OnPacked:
    function: Callable[..., Any]
    forms: tuple[Form, ...]
    batched: bool

    def __call__(self, common: Any, calls: list[list[Any]]) -> Any:
        def one(*own: Any) -> Any:
            return self.function(common, *map(Form.unpack, self.forms, own))

        if self.batched:
            return jax.vmap(one)(*map(jnp.stack, zip(*calls, strict=True)))
        return in_one_piece(one)(*calls[0])


@functools.lru_cache(maxsize=16)
def _compiled(function: Callable[..., Any], common: Common, forms: tuple[Form, ...], width: int) -> Any:
    """For a batch of `width` calls, or with 0 for a lone one."""
    own = [jax.ShapeDtypeStruct((form.ends[-1],), np.float64) for form in forms]
    return executable(_OnPacked(function, forms, width > 0), common.tree, [own] * max(width, 1))
