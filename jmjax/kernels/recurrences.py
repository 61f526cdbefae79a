"""Several recurrent events as one term, so that nine of one form compile like one.

Each reads `u` only through its curves' coefficients: a level and a slope, for straight lines. So the work at
each time does not grow with `u`, and the events themselves add a part that is linear in it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jmjax.kernels.arrays import Array, sum_rows
from jmjax.kernels.hazards import EventData, Hazard, TimeRule
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.special import finite_exp
from jmjax.kernels.terms import Expansion, Term

# A piece's middle says which knots its end belongs between.
AT_END = TimeRule(np.array([0.5, 1.0]), np.zeros(2))


class Recurrences(eqx.Module):
    """One event's time at risk, which its events do not cut, and the pieces that they end."""

    at_risk: EventData
    ended: EventData

    @property
    def multipliers(self) -> Float[Array, "atom #piece subject"]:
        return self.at_risk.multipliers


class RecurrentTerm(Term):
    """With `v = centre + u @ root`, each event's log hazard is `offset + v @ curves`."""

    # The events' log hazards at `v = 0`, and their curves, summed.
    constant: Float[Array, " subject"]
    counted: Float[Array, "curve event subject"]
    # What accrues at each time, at `v = 0`.
    accrued: Float[Array, "event row subject"]
    offset: Float[Array, "event row subject"] | None
    curves: Float[Array, "curve event row subject"]
    centre: Float[Array, "curve event subject"]
    root: Float[Array, "u curve event subject"]

    @property
    def concave(self) -> bool:
        return True

    @property
    def zero(self) -> Float[Array, "u subject"]:
        return jnp.zeros_like(self.root[:, 0, 0])

    def _read(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node curve event subject"]:
        return self.centre + (self.root * u[..., None, None, :]).sum(-4)

    def _accruing(
        self, v: Float[Array, "*node curve event subject"]
    ) -> Float[Array, "*node event row subject"]:
        return self.accrued * finite_exp(
            sum(v[..., k, :, None, :] * own for k, own in enumerate(self.curves))
        )

    def _total(self, v: Array, accruing: Array) -> Float[Array, "*node subject"]:
        return self.constant + sum_rows((v * self.counted).sum(-3) - sum_rows(accruing))

    def log_density(self, u: Float[Array, "*node u subject"]) -> Float[Array, "*node subject"]:
        return self._total(v := self._read(u), self._accruing(v))

    def substitute(self, centre: Float[Array, "u subject"], root: Float[Array, "u z subject"]) -> Term:
        moved = (self.root[:, None] * root[:, :, None, None]).sum(0)
        return replace(self, offset=None, centre=self._read(centre), root=moved)

    def expand(self, u: Float[Array, "u subject"]) -> Expansion:
        weights = self._accruing(v := self._read(u))
        gradient, precision = self._in_u(*self._in_v(weights))
        return self._total(v, weights), gradient, -precision

    def _in_v(self, weights: Float[Array, "event row subject"]) -> tuple[Array, Array]:
        """The gradient, and minus the Hessian."""
        weighted = weights * self.curves
        return self.counted - sum_rows(weighted), sum_rows(weighted[:, None] * self.curves)

    def _in_u(
        self, shift: Float[Array, "curve event subject"], precision: Float[Array, "curve curve event subject"]
    ) -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
        half = (self.root[:, None] * precision).sum(2)
        square = sum((half[:, None, k] * self.root[:, k]).sum(2) for k in range(len(shift)))
        return (self.root * shift).sum(1).sum(1), square

    def regression(self, u: Float[Array, "u subject"]) -> "Regression":
        """The weighted least squares that matches it at `u`."""
        assert self.offset is not None
        weights = self._accruing(v := self._read(u))
        gradient, precision = self._in_v(weights)
        shift = gradient + (precision * v).sum(1) + sum_rows(weights * self.offset * self.curves)
        return Regression(weights, shift, precision)

    def factor(self, fitted: "Regression") -> tuple[Float[Array, "u subject"], Float[Array, "u u subject"]]:
        """The shift and precision that those least squares give `u` at this term's parameters."""
        return self._in_u(
            fitted.shift - sum_rows(fitted.weights * self.offset * self.curves), fitted.precision
        )


class Regression(eqx.Module):
    weights: Float[Array, "event row subject"]
    shift: Float[Array, "curve event subject"]
    precision: Float[Array, "curve curve event subject"]


def recurrent_terms(
    parameters: Parameters, events: Iterable[tuple[Hazard, Recurrences, TimeRule]]
) -> tuple[RecurrentTerm, ...]:
    """One for each form."""
    forms: dict[object, list[object]] = {}
    for event in events:
        leaves, structure = jax.tree.flatten(event)
        forms.setdefault((structure, *map(np.shape, leaves)), []).append(event)
    return tuple(_term(parameters, same) for same in forms.values())


def _term(parameters: Parameters, same: list[object]) -> RecurrentTerm:
    def of_event(hazard: Hazard, data: Recurrences, rule: TimeRule) -> tuple[Array, ...]:
        root, events = hazard.on_curves(parameters, data.at_risk), data.ended.events_by_piece

        fixed = replace(hazard, placement=hazard.placement[:1], own_loading=hazard.own_loading[:1])

        def at(data: EventData, rule: TimeRule) -> tuple[Array, Array, Array]:
            found = fixed.intensity(parameters, data, rule, np.zeros((0, 1), root.dtype))
            t = found.times if hazard.clock is None else found.times - hazard.shift(data.multipliers)[:, None]
            return found.exposure, found.linear.offset, jnp.stack([curve(t) for curve in hazard.curves])

        exposure, offset, curves = at(data.at_risk, jax.tree.map(lambda leaf: leaf[:-1], rule))
        rows, curves = (-1, exposure.shape[-1]), jnp.where(exposure != 0, curves, 0.0)
        _, log_hazard, ends = at(data.ended, jax.tree.map(lambda leaf: leaf.astype(root.dtype), AT_END))
        return (
            sum_rows(events * log_hazard[:, -1]),
            sum_rows(jnp.where(events > 0, ends[:, :, -1], 0.0)),
            (exposure * finite_exp(offset)).reshape(rows),
            offset.reshape(rows),
            curves.reshape(len(curves), *rows),
            root,
        )

    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *same)
    constant, counted, *rest, root = jax.vmap(of_event, out_axes=(0, 1, 0, 0, 1, 2))(*stacked)
    accrued, offset, curves = rest
    return RecurrentTerm(constant.sum(0), counted, accrued, offset, curves, jnp.zeros_like(counted), root)
