"""One event's time at risk, in smooth pieces, with every atom's curve and multiplier."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.atoms import CLOCK, Atom, Name
from jmjax.data.events import EventDesign, is_rough
from jmjax.data.pieces import Pieces
from jmjax.data.ragged import Groups
from jmjax.data.spells import Timed
from jmjax.data.unseen import Cuts
from jmjax.kernels import curves
from jmjax.kernels.arrays import Array
from jmjax.kernels.counts import Checks


@dataclass(frozen=True)
class PartPeriods:
    """Each stay in a period runs on to its end, and stands only its share of the period's hazard."""

    bounds: Float[Array, "2 piece"]
    share: Float[Array, " piece"]


@dataclass(frozen=True)
class RiskRows:
    design: EventDesign
    atoms: tuple[Atom, ...]
    curves: tuple[curves.Curve, ...]
    curve_of_atom: Int[Array, " atom"]
    # A column for each piece when the atom's `changes` for any; otherwise one for each subject.
    multipliers: Float[Array, "atom piece_or_subject"]
    changes: Bool[Array, " atom"]
    pieces: Pieces
    groups: Groups
    # How many of a subject's pieces come before their delayed entry.
    before_entry: Int[Array, " subject"]
    # Whether each subject had the event.
    status: Bool[Array, " subject"]
    # The times at which the hazard is not smooth, kept where an unseen time is integrated over.
    cuts: Cuts
    # Where a hazard that accumulates starts again.
    restarts: Bool[Array, " piece"] | None
    # When an earlier change of a covariate reaches the hazard, through a lag or a window.
    echoes: Cuts
    # Who had it before their entry.
    had_before: Bool[Array, " subject"]
    # In discrete time, if events are recorded inside the periods.
    part_periods: PartPeriods | None = None
    # The multipliers under other counts of events, for the pieces as they were first read.
    recounted: tuple[Float[Array, "atom piece"], ...] = ()

    @property
    def ends_in_event(self) -> Bool[Array, " piece"]:
        """Counting the last piece of a window."""
        return self.pieces.event | (self.pieces.found > 0)

    @property
    def early(self) -> Bool[Array, " piece"]:
        """Before a delayed entry."""
        subject = self.pieces.subject
        return np.arange(len(subject)) < (self.groups.first + self.before_entry)[subject]

    @cached_property
    def count(self) -> int:
        return int(self.pieces.event.sum() + self.pieces.found.sum())

    @property
    def graded(self) -> bool:
        baseline = self.design.baseline
        return baseline.singular or (any(map(is_rough, self.curves)) and not baseline.stepped)

    @property
    def has_pole(self) -> bool:
        """Whether its hazard may be steep where its clock starts."""
        return self.graded or self.design.spec.scale == "aft"

    def common_to(self, copies: Groups) -> Bool[Array, " piece"]:
        """The pieces that a run of subjects have alike. None, unless the likelihood sums over them."""
        pieces = self.pieces
        if self.design.spec.accumulates or pieces.window.any():
            return np.zeros(len(pieces.subject), bool)
        owner = copies.spread(np.arange(len(copies.count)))[pieces.subject]
        # Each piece is set against the one that starts then in the run's first.
        first = np.flatnonzero(pieces.subject == copies.first[owner])
        like = first[Timed(owner[first], pieces.bounds[0, first]).latest(owner, pieces.bounds[0])]
        keys = [owner, pieces.event, *pieces.bounds, *self.multipliers[self.changes]]
        same = np.all([key == key[like] for key in keys], 0)
        return same & (np.bincount(like, same)[like] == copies.count[owner])

    def only(self, chosen: Bool[Array, " piece"]) -> "RiskRows":
        """A subject with none of them keeps one piece, of no length."""
        pieces, subjects = self.pieces, len(self.status)
        chosen = chosen & (pieces.event | (pieces.bounds[0] < pieces.bounds[1]))
        kept = chosen | (pieces.is_last & (self.groups.sum(chosen) == 0)[pieces.subject])
        bounds = np.where(chosen, pieces.bounds, pieces.bounds[1])
        pieces = replace(pieces, bounds=bounds, event=pieces.event & chosen, window=pieces.window & chosen)
        pieces = replace(pieces, found=pieces.found * chosen)
        before_entry = np.bincount(pieces.subject[self.early & chosen], minlength=subjects)
        return replace(self, pieces=pieces, before_entry=before_entry).of_pieces(np.flatnonzero(kept))

    def of_pieces(self, chosen: Int[Array, " chosen"]) -> "RiskRows":
        """These, in order. Every subject must keep one, and `before_entry` must still hold."""
        return replace(
            self,
            multipliers=self.multipliers.take(chosen, 1) if self.changes.any() else self.multipliers,
            pieces=self.pieces[chosen],
            groups=Groups.of(self.pieces.subject[chosen], len(self.status)),
            restarts=None
            if self.restarts is None
            else self.restarts[chosen] & (np.diff(chosen, prepend=-1) > 0),
        )

    def checks(self, rows: Int[Array, "piece *lane"], real: Bool[Array, "piece *lane"]) -> Checks:
        levels = None
        if self.most_level:
            # A round number, so that like cohorts share a compiled shape.
            every = np.arange(4 * (self.most_level // 4 + 1)).reshape(-1, *[1] * (rows.ndim - 1))
            levels = 1.0 * (self.pieces.level[rows][:, None] == every)
        return Checks(self.pieces.found[rows] * real, self.design.spec.is_counted, levels)

    @cached_property
    def most_level(self) -> int:
        return int(self.pieces.level.max())

    def mean_square(self, frailty: Name) -> float:
        """Of one of the event's own random columns."""
        k = [atom.effect for atom in self.atoms].index(frailty)
        piece = np.flatnonzero(self.pieces.at_risk)
        values = self.multiplier_columns(piece)[k] * self.curves[self.curve_of_atom[k]](
            self.pieces.bounds[1, piece]
        )
        return float(np.mean(values**2)) or 1.0

    def multiplier_columns(self, piece: Int[Array, "*pieces"]) -> Float[Array, "atom *pieces"]:
        return self.multipliers.take(piece if self.changes.any() else self.pieces.subject[piece], 1)

    def clock_shift(self, piece: Int[Array, " chosen"]) -> Float[Array, " chosen"]:
        """What leads from the model's clock to the baseline's."""
        return self.multiplier_columns(piece)[[atom.slot == CLOCK for atom in self.atoms]].sum(0)

    @property
    def final_multipliers(self) -> Float[Array, "atom subject"]:
        return self.multiplier_columns(self.groups.first + self.groups.count - 1)

    def multipliers_ahead(
        self, who: Int[Array, " lane"], bounds: Float[Array, "2 piece lane"]
    ) -> Float[Array, "atom #piece lane"]:
        """Of an event of `moment_after`, in pieces that are cut at its `echoes`."""
        if not self.echoes:
            return self.multiplier_columns(self.groups.first[who] + self.groups.count[who] - 1)[:, None]
        piece = Timed(self.pieces.subject, self.pieces.bounds[0]).latest(who, bounds.mean(0))
        return self.multiplier_columns(np.maximum(piece, self.groups.first[who]))
