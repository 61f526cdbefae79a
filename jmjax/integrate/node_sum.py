"""The weighted sum of the integrand over a rule's nodes, one block at a time.

The number of blocks is data. JAX cannot reverse such a loop, so the gradient is accumulated
alongside the value, which also keeps memory independent of the number of nodes.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float

from jmjax.integrate.rules import Nodes
from jmjax.kernels.arrays import Array
from jmjax.kernels.terms import Term
from jmjax.runtime.fusing import in_one_piece


def _block_sum(terms: tuple[Term, ...], peak: Array, nodes: Nodes, block: Array) -> Array:
    x = jnp.asarray(nodes.points)[block]
    log_share = jnp.asarray(nodes.log_weights)[block][:, None] - peak
    for term in terms:
        log_share += term.log_density(x[..., None])
    return jnp.exp(log_share).sum(0)


def _accumulate(contribution: Callable[[Array], Any], like: Any, nodes: Nodes) -> Any:
    blocks = len(nodes.points) if nodes.blocks is None else nodes.blocks
    zeros = jax.tree.map(jnp.zeros_like, like)

    def add(block: Array, sums: Any) -> Any:
        return jax.tree.map(jnp.add, sums, contribution(block))

    return in_one_piece(lambda: jax.lax.fori_loop(0, blocks, add, zeros))()


@jax.custom_jvp
def node_sum(
    terms: tuple[Term, ...], peak: Float[Array, " subject"], nodes: Nodes
) -> Float[Array, " subject"]:
    """`sum(weight * exp(terms(x) - peak))`, where `peak` and `nodes` count as constants."""
    return _accumulate(lambda block: _block_sum(terms, peak, nodes, block), peak, nodes)


def _node_sum_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    terms, peak, nodes = primals
    leaves, structure = jax.tree.flatten(terms)
    changes = {k: d for k, d in enumerate(jax.tree.leaves(tangents[0])) if not isinstance(d, SymbolicZero)}
    moving = {k: leaves[k] for k in changes}

    def with_gradient(block: Array) -> tuple[Array, Any]:
        def block_sum(moved: dict[int, Array]) -> Array:
            rebuilt = jax.tree.unflatten(structure, [moved.get(k, leaf) for k, leaf in enumerate(leaves)])
            return _block_sum(rebuilt, peak, nodes, block)

        value, pull_back = jax.vjp(block_sum, moving)
        return value, pull_back(jnp.ones_like(value))[0]

    # Every leaf has subjects last and subjects do not interact, so one reverse pass serves them all.
    total, gradients = _accumulate(with_gradient, (peak, moving), nodes)
    per_leaf = [(gradients[k] * d).reshape(-1, len(peak)).sum(0) for k, d in changes.items()]
    return total, sum(per_leaf, jnp.zeros_like(total))


node_sum.defjvp(_node_sum_jvp, symbolic_zeros=True)
