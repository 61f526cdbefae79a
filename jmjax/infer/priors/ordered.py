"""NumPyro's distributions as trees whose leaves come in a fixed order.

Its own order is that of a set, which differs between processes. Each would compile anew, and would take
another's checkpoint for that of another model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax


class _Fields(eqx.Module):
    data: dict[str, Any]
    kind: Any = eqx.field(static=True)
    settings: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, own: Any) -> "_Fields":
        data, settings = own.tree_flatten()
        data = dict(zip(own.gather_pytree_data_fields(), in_fixed_order(data), strict=True))
        return cls(data, type(own), tuple(sorted(zip(own.gather_pytree_aux_fields(), settings, strict=True))))

    def whole(self) -> Any:
        settings, data = dict(self.settings), restored(self.data)
        return self.kind.tree_unflatten(
            [settings[name] for name in self.kind.gather_pytree_aux_fields()],
            [data[name] for name in self.kind.gather_pytree_data_fields()],
        )


def in_fixed_order(tree: Any) -> Any:
    def is_from_a_set(node: Any) -> bool:
        flatten = getattr(type(node), "tree_flatten", None)
        return getattr(flatten, "__qualname__", "") == "Distribution.tree_flatten"

    return _convert(tree, is_from_a_set, _Fields.of)


def restored(tree: Any) -> Any:
    return _convert(tree, lambda node: isinstance(node, _Fields), _Fields.whole)


def _convert(tree: Any, is_chosen: Callable[[Any], bool], how: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda node: how(node) if is_chosen(node) else node, tree, is_leaf=is_chosen)
