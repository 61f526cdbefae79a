"""The weighted sum of the integrand over a rule's nodes, one block at a time.

The number of blocks is data. JAX cannot reverse such a loop, so the gradient is accumulated
alongside the value, which also keeps memory independent of the number of nodes.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jmjax.kernels.arrays import Array
from jmjax.runtime.fusing import in_one_piece


class Summand(eqx.Module):
    """All of it that moves with the parameters has subjects last."""

    @property
    @abc.abstractmethod
    def blocks(self) -> Array: ...

    @abc.abstractmethod
    def __call__(self, block: Array) -> Float[Array, " subject"]: ...


def _accumulate(contribution: Callable[[Array], Any], like: Any, summand: Summand) -> Any:
    zeros = jax.tree.map(jnp.zeros_like, like)

    def add(block: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, contribution(block))

    return in_one_piece(lambda: jax.lax.fori_loop(0, summand.blocks, add, zeros))()


@jax.custom_jvp
def node_sum(summand: Summand, like: Float[Array, " subject"]) -> Float[Array, " subject"]:
    return _accumulate(summand, like, summand)


def _node_sum_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    summand, like = primals
    leaves, structure = jax.tree.flatten(summand)
    changes = {k: d for k, d in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(d, SymbolicZero)}
    moving = {k: leaves[k] for k in changes}

    def with_gradient(block: Array) -> tuple[Array, Any]:
        def block_sum(moved: dict[int, Array]) -> Array:
            return jax.tree.unflatten(structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)])(block)

        value, pull_back = jax.vjp(block_sum, moving)
        return value, pull_back(jnp.ones_like(value))[0]

    # Subjects do not interact, so one reverse pass serves them all.
    total, gradients = _accumulate(with_gradient, (like, moving), summand)
    per_leaf = [(gradients[k] * d).reshape(-1, len(like)).sum(0) for k, d in changes.items()]
    return total, sum(per_leaf, jnp.zeros_like(total))


node_sum.defjvp(_node_sum_jvp, symbolic_zeros=True)
