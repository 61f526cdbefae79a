"""Giving every draw's latent classes the labels that they have at the mode."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.data.mixture_layout import MixtureLayout
from jmjax.infer.many_starts import is_exchangeable
from jmjax.infer.sampling.transport import Draw, Transport
from jmjax.infer.search import Search
from jmjax.kernels.arrays import Array
from jmjax.kernels.mixture import with_reference
from jmjax.spec.latent import CLASS_PART

# Draws from the normal at the mode, which say how far each class's terms usually move.
PROBES = 200


@dataclass(frozen=True)
class Labels:
    layout: MixtureLayout
    centre: Float[Array, "class trait"]
    scale: Float[Array, "class trait"]

    @classmethod
    def of(cls, search: Search, transport: Transport) -> "Labels | None":
        """None if there is nothing to switch, or if the priors tell the classes apart."""
        layout = search.start.layout
        if not (isinstance(layout, MixtureLayout) and layout.latent.classes > 1 and is_exchangeable(layout)):
            return None
        steps = np.random.default_rng(0).standard_normal((PROBES, transport.on_rest.shape[1]))
        point = search.objective.point(search.ascent.x)
        near = np.array([search.chart.free(point + transport.on_rest @ step) for step in steps])
        traits = _traits(layout, np.array([layout.adopt(search.layout, free) for free in near]))
        scale = traits.std(0)
        # What the probes leave alone, such as a P-spline's bends, tells nothing.
        return cls(layout, traits.mean(0), np.where(scale > 1e-9 * abs(traits).max(0), scale, np.inf))

    def __call__(self, draws: Draw) -> Draw:
        orders, free, values = self._orders(draws.free), draws.free.copy(), draws.values.copy()
        for at in map(tuple, np.argwhere((orders != np.arange(len(self.centre))).any(-1))):
            free[at] = self.layout.relabelled(free[at], orders[at])
            values[at] = self.layout.to_reported(free[at])
        return replace(draws, free=free, values=values)

    def _orders(self, free: Float[Array, "*draw free"]) -> Int[Array, "*draw class"]:
        from scipy.optimize import linear_sum_assignment

        if self.layout.latent.is_process:
            # Its components come and go, so they have only their sizes to go by.
            return np.argsort(-with_reference(free[..., self.layout.mixture.membership])[..., 0])
        # The mode's classes by the draw's. Heavy tails keep one stray term from deciding.
        gaps = (_traits(self.layout, free)[..., None, :, :] - self.centre[:, None]) / self.scale[:, None]
        costs = np.nan_to_num(np.log1p(gaps**2 / 4).sum(-1), posinf=0.0)
        orders = costs.argmin(-1)
        for at in map(tuple, np.argwhere((np.sort(orders) != np.arange(len(self.centre))).any(-1))):
            orders[at] = linear_sum_assignment(costs[at])[1]
        return orders


def _traits(layout: MixtureLayout, free: Float[Array, "*draw free"]) -> Float[Array, "*draw class trait"]:
    """What each class has to itself, in a form that does not depend on which is the reference."""
    mixture = layout.mixture
    found = [free[..., mixture.coefficients[:, layout.differs]]]
    for own in (with_reference(free[..., own]) for own in (mixture.membership, mixture.shifts)):
        found.append(own - own.mean(-2, keepdims=True))
    if layout.latent.covariance_by == CLASS_PART:
        sd = np.sqrt(((free[..., layout.entry] * layout.mask) ** 2).sum(-1))
        found.append(sd[..., mixture.effects])
    return np.concatenate(found, -1)
