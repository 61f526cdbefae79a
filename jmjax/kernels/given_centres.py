"""The model given each centre's effects, which come in the prior mean and have no variance."""

from __future__ import annotations

from dataclasses import replace

import equinox as eqx
import numpy as np

from jmjax.kernels.arrays import matvec
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import Batch, Contributions, JointKernel, Parameters


class GivenCentres(JointKernel):
    """The coordinates of `u` that are a centre's effects are put into the terms, and take no nodes."""

    given: tuple[int, ...] = eqx.field(static=True, default=(), kw_only=True)

    @classmethod
    def of(cls, kernel: JointKernel, effects: slice) -> "GivenCentres":
        given = np.flatnonzero(kernel.selection[:, effects].any(1))
        return cls(**vars(kernel), given=tuple(given.tolist()))

    @property
    def dimension(self) -> int:
        return super().dimension - len(self.given)

    @property
    def marker_dimension(self) -> int:
        read = sum(own.selection.sum((0, 1)) for markers in self.numerical for own in markers.sums)
        return int(np.count_nonzero(np.delete(read, self.given))) if self.numerical else 0

    def common(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...]
    ) -> Contributions | None:
        """The given effects come with each component's mean."""
        return None if self.given else super().common(parameters, batch, rules)

    def contributions(
        self, parameters: Parameters, batch: Batch, rules: tuple[TimeRule, ...], with_events: bool = True
    ) -> Contributions:
        whole = super().contributions(parameters, batch, rules, with_events)
        if not self.given:
            return whole
        is_given = np.isin(np.arange(len(whole.projection)), self.given)
        centre = is_given[:, None] * matvec(whole.projection, batch.prior_mean)
        # Made from data, since some terms need a lane for each subject.
        root = np.eye(len(is_given))[:, ~is_given, None] + 0 * batch.prior_mean[0]
        terms = tuple(term.substitute(centre, root) for term in whole.terms)
        return replace(whole, terms=terms, projection=whole.projection[np.flatnonzero(~is_given)])
