"""Trees of arrays as flat vectors, and the loop that runs a function over a stack of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmjax.runtime.fusing import in_one_piece
from jmjax.runtime.precision import real
from jmjax.runtime.threads import map_on_cores

# The numbers in a row that is worth copying on a core of its own.
WORTH_A_THREAD = 2**18


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Form:
    """A tree of arrays without their values. Equal forms are one object, which is quick to look up."""

    structure: Any
    shapes: tuple[tuple[tuple[int, ...], Any], ...]
    # The type that they are packed in.
    real: Any

    @staticmethod
    def of(tree: Any) -> "Form":
        leaves, structure = jax.tree.flatten(tree)
        return _form(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), real())

    def __reduce__(self) -> tuple[Any, ...]:
        return _form, (self.structure, self.shapes, self.real)

    @functools.cached_property
    def ends(self) -> list[int]:
        return [0, *itertools.accumulate(math.prod(shape) for shape, _ in self.shapes)]

    def leaf(self, numbers: Any, index: int) -> Any:
        """Leading axes are kept."""
        own = numbers[..., self.ends[index] : self.ends[index + 1]]
        return own.reshape((*numbers.shape[:-1], *self.shapes[index][0]))

    def unpack(self, numbers: Any) -> Any:
        parts = zip(itertools.pairwise(self.ends), self.shapes, strict=True)
        return self.structure.unflatten(
            numbers[a:b].reshape(s).astype(jax.dtypes.canonicalize_dtype(kind)) for (a, b), (s, kind) in parts
        )

    def views(self, numbers: Any) -> Any:
        """As `unpack`, all in the type of the numbers."""
        parts = zip(itertools.pairwise(self.ends), self.shapes, strict=True)
        return self.structure.unflatten([numbers[a:b].reshape(shape) for (a, b), (shape, _) in parts])


@functools.lru_cache(maxsize=1024)
def _form(*parts: Any) -> Form:
    return Form(*parts)


class Packed(NamedTuple):
    """A tree as one array, because each argument of a call costs as much as a subject's gradient does."""

    form: Form
    numbers: Any

    @classmethod
    @np.errstate(over="ignore")
    def of(cls, tree: Any) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        form = _form(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), real())
        return cls(form, np.concatenate([np.zeros(0), *leaves], axis=None, dtype=form.real))

    @classmethod
    def traced(cls, tree: Any) -> "Packed":
        return cls(Form.of(tree), jnp.concatenate([jnp.zeros(0), *jax.tree.leaves(tree)], axis=None))


def stack_into(rows: Sequence[Any], trees: Sequence[Any]) -> None:
    def fill(k: int) -> None:
        leaves = jax.tree.leaves(trees[k])
        for end, leaf in zip(itertools.accumulate(leaf.size for leaf in leaves), leaves, strict=True):
            rows[k][end - leaf.size : end].reshape(leaf.shape)[...] = leaf

    if len(rows[0]) > WORTH_A_THREAD:
        map_on_cores(fill, range(len(trees)))
    else:
        for k in range(len(trees)):
            fill(k)


def aligned(*shape: int) -> Any:
    """Zeros that start on a multiple of 64 bytes, which XLA reads in place."""
    room = np.zeros(math.prod(shape) + 16, real())
    return room[-room.ctypes.data % 64 // room.itemsize :][: math.prod(shape)].reshape(shape)


def over_rows(
    function: Callable[..., Any], common: Any, own: Sequence[Packed], stacks: Sequence[Packed], limits: Any
) -> tuple[Packed, Packed]:
    """`function(common, *own, *rows)` gives a pair: the sum of the firsts, and a row for each second."""

    @in_one_piece
    def of_row(common: Any, *packed: Packed) -> tuple[Packed, ...]:
        return tuple(map(Packed.traced, function(common, *(form.unpack(row) for form, row in packed))))

    def arguments(row: Any) -> tuple[Any, ...]:
        return common, *own, *(Packed(form, numbers[row]) for form, numbers in stacks)

    def add(row: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        # A share is added a turn late: fused with its last product, it would round unlike the host's sum.
        (total, last, rows), (share, kept) = state, of_row(*arguments(row))
        return total + last, share.numbers, jax.lax.dynamic_update_index_in_dim(rows, kept.numbers, row, 0)

    if (height := len(stacks[0].numbers)) == 1:
        share, kept = of_row(*arguments(0))
        filled = limits[0] < limits[1]
        return Packed(share.form, jnp.where(filled, share.numbers, 0)), Packed(kept.form, kept.numbers[None])
    share, kept = of_row.eval_shape(*arguments(0))
    zeros = jnp.zeros(share.numbers.shape)
    total, last, rows = jax.lax.fori_loop(
        limits[0], limits[1], add, (zeros, zeros, jnp.zeros((height, *kept.numbers.shape)))
    )
    return Packed(share.form, total + last), Packed(kept.form, rows)
