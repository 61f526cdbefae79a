"""Forward equations with latent states, which take each fate and state of a case for another subject."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jmjax.errors import ModelError
from jmjax.kernels.arrays import Array
from jmjax.kernels.chain import transitions
from jmjax.kernels.hazards import Hazard
from jmjax.kernels.joint import JointKernel, Parameters
from jmjax.kernels.switching import SwitchingKernel
from jmjax.kernels.systems import Mass, uncounted
from jmjax.predict.conditional import Alternatives
from jmjax.predict.paths import PathForecaster, Resolution, Start
from jmjax.predict.switching import at_risk_by_fate, membership


class _SwitchingStart(Start):
    at_risk: Float[Array, "fate event"]
    rows: Float[Array, "row subject"]
    lengths: Float[Array, "cell subject"]

    def reader(self, kernel: JointKernel, parameters: Parameters, alternatives: Alternatives) -> Callable:
        kernel = cast(SwitchingKernel, kernel)
        shape = (len(self.at_risk), kernel.chain.states, self.opening.state.shape[-1])
        halves = transitions(kernel.chain.switching(parameters.coefficients, self.rows), self.lengths / 2)
        states = (kernel.in_state(parameters, k) for k in range(kernel.chain.states))
        accruing = [self._accruing(own, [*map(_uncured, hazards)]) for own, hazards in states]

        def switch(mass: Mass, cell: Array) -> Mass:
            apart = mass.reshape(*mass.shape[:-1], *shape)[..., None, :]
            return (apart * halves[:, :, cell]).sum(-3).reshape(mass.shape)

        def joined(event: int, by_state: tuple[Mass, ...]) -> Mass:
            by_fate = jnp.stack(by_state, -2)[..., None, :, :] * self.at_risk[:, event, None, None]
            return by_fate.reshape(*by_fate.shape[:-3], -1)

        def read(u: Float[Array, "u subject"], _: Array) -> Float[Array, "cell event+state subject"]:
            each, accumulated = zip(*(given(u) for given in accruing), strict=True)

            def accrue(before: tuple, cell: Array) -> tuple[tuple, list[Mass]]:
                after, hazards = zip(
                    *(f(own, cell) for f, own in zip(each, before, strict=True)), strict=True
                )
                events = zip(self.forward.system.events, zip(*hazards, strict=True), strict=True)
                return after, [joined(move.index, own) for move, own in events]

            now = alternatives(u)[:, :, -1].reshape(1, 1, -1) * jnp.tile(
                self.opening.state, shape[0] * shape[1]
            )
            found = self.forward.solve(uncounted(now, len(self.forward.levels)), accrue, accumulated, switch)
            return found.reshape(*found.shape[:2], *shape).sum((2, 3))

        return read


def _uncured(hazard: Hazard) -> Hazard:
    if hazard.cure is None:
        return hazard
    return replace(hazard, cure=replace(hazard.cure, threshold=jnp.full(1, jnp.inf)))


class SwitchingPaths(PathForecaster):
    knows_states: ClassVar[bool] = True

    @cached_property
    def _at_risk(self) -> Float[Array, "fate event"]:
        return at_risk_by_fate(self.belief.design.spec.events.values())

    @cached_property
    def _rows(self) -> Float[Array, "row case"]:
        return membership(self.history)

    def _size(self, resolution: Resolution) -> int:
        return (
            super()._size(resolution) * len(self._at_risk) * cast(SwitchingKernel, self.kernel).chain.states
        )

    def _start(self, index: int, who: Int[Array, " lane"], edges: Float[Array, "edge lane"]) -> Start:
        if not isinstance(start := super()._start(index, who, edges), Start):
            raise ModelError(
                "With latent_states=, a prediction can follow one clock that is reset, in continuous time, "
                "and two counts or clocks in all. Use clock='forward', or simulate() the future."
            )
        lengths = np.diff(edges, axis=0)
        return _SwitchingStart(
            start.forward, start.opening, start.events, start.ages, self._at_risk, self._rows[:, who], lengths
        )
