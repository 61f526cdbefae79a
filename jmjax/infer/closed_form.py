"""The observed information of many Gaussian markers in one pass, in place of a pass for each parameter."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from jmjax.data.assemble import atom_positions
from jmjax.data.atoms import RATE
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.places import UNIT
from jmjax.data.stacks import stack
from jmjax.infer.blocks import BlockDiagonal
from jmjax.integrate.hessian import BatchHessian, Hessian, Roles, pair_positions
from jmjax.integrate.local import count_moments
from jmjax.integrate.pairs import Indices
from jmjax.kernels.arrays import Array
from jmjax.kernels.joint import JointKernel
from jmjax.kernels.sparse import dense, wiring
from jmjax.runtime.chunks import WIDE
from jmjax.runtime.devices import accelerated

# Differences move a log hazard, or a standardised effect, by about this much.
STEP = 3e-5
# Differencing the whole gradient is quicker than compiling this below so many operations, on a CPU.
WORTH_COMPILING, DEVICE_SPEED, FEW_PARAMETERS = 1e9, 30, 40
# On a CPU, a Hessian of more parameters than this is added up only once for each wide chunk.
LARGE = 500
# The numbers in the square matrices of subjects that are worked on together.
CACHED, ON_DEVICE = 2**21, 2**25
FEWEST_LANES = 32
THIN_FROM, THINNING = 2000, 16
# Standard errors whose fourth powers float32 can hold, and how far collinearity may then inflate a variance.
SIZES, MOST_INFLATION = (1e-7, 1e5), 1e4
ROWS_AT_ONCE = 256


class ClosedForm:
    def __init__(self, dataset: Dataset, kernel: JointKernel) -> None:
        self._dataset, self._kernel, layout = dataset, kernel, dataset.design.layout
        exact = dataset.stacks.exact
        self._means = [
            (layout.position[summand.name], k, column)
            for k, marker in enumerate(exact)
            for column, summand in enumerate(marker.design.sum.fixed)
        ]
        self._sigmas = [layout.position[marker.design.name, "sigma"] for marker in exact]
        self._lifted = self._find_lifted()
        # A censored value reads its marker's `sigma` too.
        censored = {marker.design.name for markers in dataset.stacks.numerical for marker in markers}
        closed = [k for k, m in zip(self._sigmas, exact, strict=True) if m.design.name not in censored]
        self._direct = np.setdiff1d(np.flatnonzero(~self._lifted), closed)

    @classmethod
    def of(cls, dataset: Dataset, kernel: JointKernel) -> "ClosedForm | None":
        """If coefficients move the Gaussian markers only by their means and noises."""
        layout, size = dataset.design.layout, len(dataset.design.layout.effects)
        if not has_plain_markers(dataset, kernel):
            return None
        if not kernel.factored and size * (size + 1) // 2 > 2 * layout.size:
            return None
        means = [summand.name for marker in dataset.stacks.exact for summand in marker.design.sum.fixed]
        loaded = any(atom.effect and atom.fixed for risk in dataset.events for atom in risk.atoms)
        return None if loaded or len(set(means)) < len(means) else cls(dataset, kernel)

    def pays(self, subjects: int) -> bool:
        layout, kernel = self._dataset.design.layout, self._kernel
        local = (
            count_moments(kernel.dimension) + sum(len(h.curves) for h in kernel.hazards) + len(self._direct)
        )
        work = layout.size * subjects * (100 + len(layout.effects) ** 2)
        return layout.size > 3 * local and work > WORTH_COMPILING * (DEVICE_SPEED if accelerated() else 1)

    def widest(self, steps: BlockDiagonal) -> int | None:
        """If it wants wider chunks than the gradient has."""
        if self._dataset.design.layout.size <= LARGE or accelerated():
            return None
        # Rows a power of two apart would compete for the same places in the cache.
        return WIDE * (1 + self._rounds(steps)) + FEWEST_LANES

    def _rounds(self, steps: BlockDiagonal) -> bool:
        """Whether float32 would take the products between markers much sooner, and has digits to spare."""
        if not self._kernel.factored or self._dataset.design.layout.size <= THIN_FROM or accelerated():
            return False
        sizes = steps.sizes_given_rest
        in_range = SIZES[0] < sizes.min() and sizes.max() < SIZES[1]
        return bool(in_range and (steps.sizes / sizes).max() ** 2 < MOST_INFLATION)

    def function(self, steps: BlockDiagonal) -> BatchHessian:
        """The `steps` are of about a standard error."""
        layout = self._dataset.design.layout
        lanes = max((ON_DEVICE if accelerated() else CACHED) // len(layout.effects) ** 2, FEWEST_LANES)
        # Where Gaussian markers measure every effect, the hazards say little about the covariance.
        measured = sum(len(marker.design.sum.random) for marker in self._dataset.stacks.exact)
        thin = layout.size > THIN_FROM and measured == len(layout.effects) and not accelerated()
        return BatchHessian(lanes, THINNING if thin else 1, np.float32 if self._rounds(steps) else np.float64)

    def _find_lifted(self) -> Bool[Array, " coefficient"]:
        layout, kernel = self._dataset.design.layout, self._kernel
        allowed, barred = np.zeros((2, len(layout.coefficients) + 1), bool)
        allowed[[position for position, *_ in self._means]] = True
        for risk, hazard in zip(self._dataset.events, kernel.hazards, strict=True):
            plain = np.array([atom.slot == RATE for atom in risk.atoms], bool)
            plain &= ~risk.changes & ~hazard.placement[1:].any((0, 1)) & (not self._dataset.fineness)
            for positions in np.array(atom_positions(risk, layout), int):
                allowed[positions], barred[positions[~plain]] = True, True
            barred[layout.baseline_of(risk.design)] = True
        for own in (own for markers in kernel.numerical for own in markers.sums):
            for picks in (each for each in (own.weights, own.loadings) if each is not None):
                barred |= picks.reshape(-1, len(barred)).any(0)
        return (allowed & ~barred)[:UNIT]

    def roles(self, sizes: Float[Array, " coefficient"]) -> Roles:
        """`sizes` are changes in the coefficients that matter to a single subject."""
        kernel, (means, marker, column) = self._kernel, np.array(self._means, int).reshape(-1, 3).T
        assert kernel.gaussian is not None
        effects = len(self._dataset.design.layout.effects)
        associations, effect, atom, share = self._associations()
        order = [*means, *self._sigmas, *associations]
        place = np.full(len(sizes), len(order))
        place[order] = np.arange(len(order))
        selection = dense(kernel.gaussian.selection, effects)
        owner, places = _owners(
            self._dataset.design.layout, [m.design.name for m in self._dataset.stacks.exact]
        )
        read_from = np.where(share != 0, owner[effect], -1).max((1, 2), initial=-1)
        indices = Indices(marker, effect, wiring(selection.reshape(-1, effects).T), owner, read_from, places)
        heights = [
            np.sqrt(np.mean(np.nan_to_num(curve(times), posinf=0, neginf=0) ** 2)) or 1.0
            for risk, hazard in zip(self._dataset.events, kernel.hazards, strict=True)
            for times in [self._dataset.design.origin + self._dataset.design.span * np.linspace(0.05, 1, 20)]
            for curve in hazard.curves
        ]
        steps = np.concatenate(
            [np.ones(count_moments(kernel.dimension)), 1 / np.array(heights), sizes[self._direct]]
        )
        return Roles(
            indices,
            column,
            atom,
            share,
            place,
            self._lifted,
            self._direct,
            STEP * steps,
            np.array(np.triu_indices(effects), np.int32),
        )

    def _associations(self) -> tuple[list[int], Int[Array, "association u slot"], Array, Array]:
        """The coefficients that are in the projection, and each one's effects, atoms and constants."""
        layout, kernel = self._dataset.design.layout, self._kernel
        found: dict[int, list[list[tuple[int, int, float]]]] = {}
        first_row, first_atom = len(kernel.selection), 0
        for risk, hazard in zip(self._dataset.events, kernel.hazards, strict=True):
            projected = dense(hazard.projected, len(risk.atoms)) * (-1 if hazard.accelerated else 1)
            positions = atom_positions(risk, layout)[0]
            for row, effect, atom in np.argwhere(projected):
                own = found.setdefault(positions[atom], [[] for _ in range(kernel.dimension)])
                own[first_row + row].append((effect, first_atom + atom, projected[row, effect, atom]))
            first_row, first_atom = first_row + len(projected), first_atom + len(risk.atoms)
        found.pop(UNIT, None)
        each = [stack([np.reshape(entries, (-1, 3)) for entries in own]) for own in found.values()]
        effect, atom, share = np.moveaxis(
            stack(each) if each else np.zeros((0, kernel.dimension, 0, 3)), -1, 0
        )
        return list(found), effect.astype(int), atom.astype(int), share

    def information(
        self, layout: Layout, free: Float[Array, " free"], found: Hessian
    ) -> Float[Array, "free free"]:
        """From the sum of the batches' Hessians, to the coordinates of the free vector."""
        count, factor, (rows, columns) = (
            len(layout.coefficients),
            layout.factor(free),
            np.nonzero(layout.mask),
        )
        whole = np.empty((layout.size, layout.size))
        whole[:count, :count] = found.coefficients
        whole[count:, :count] = self._in_factor(layout, factor, found.crossed.T)
        whole[:count, count:] = whole[count:, :count].T
        half = self._in_factor(layout, factor, found.covariance)
        for first in range(0, len(half), ROWS_AT_ONCE):
            some = np.ascontiguousarray(half[first : first + ROWS_AT_ONCE].T)
            whole[count + first :, count:][:ROWS_AT_ONCE] = self._in_factor(layout, factor, some).T
        for column in range(layout.rank * self._kernel.factored, factor.shape[1]):
            own = np.flatnonzero(columns == column)
            whole[np.ix_(count + own, count + own)] += 2 * found.slope[np.ix_(rows[own], rows[own])]
        whole += whole.T
        whole /= -2
        return whole

    def _in_factor(
        self, layout: Layout, factor: Array, values: Float[Array, "pair k"]
    ) -> Float[Array, "entry k"]:
        """An entry of `F` pairs its row's effect with each effect in its column."""
        if self._kernel.factored:
            rows, columns = np.nonzero(layout.mask)
            loading = columns < layout.rank
            found = values[np.where(loading, rows * layout.rank + columns, len(factor) * layout.rank + rows)]
            found[~loading] *= factor[rows, columns][~loading, None]
            return found
        each = zip(layout.mask, pair_positions(len(factor)), strict=True)
        return np.concatenate([factor[:, own].T @ values[pairs] for own, pairs in each])


def _owners(layout: Layout, first: list[str]) -> tuple[Int[Array, " b"], Float[Array, "b place"]]:
    """Each effect's part, numbered with these first, and its place among that part's effects."""
    parts = [part for part, _ in layout.effects]
    number = {part: k for k, part in enumerate(dict.fromkeys([*first, *parts]))}
    places = [parts[:k].count(part) for k, part in enumerate(parts)]
    return np.array([number[part] for part in parts]), np.eye(max(places) + 1)[places]


def has_plain_markers(dataset: Dataset, kernel: JointKernel) -> bool:
    """Whether Gaussian markers each measure effects of their own, and nothing else reads the covariance."""
    layout, markers = dataset.design.layout, kernel.gaussian
    if markers is None or markers.loadings is not None or kernel.series or not layout.effects:
        return False
    if kernel.switches:
        return False
    tabulated = any(link.frailty for event in layout.events for link in event.links)
    shared = dense(markers.selection, len(layout.effects)).sum((0, 1)).max() > 1
    return not (tabulated or shared or layout.centre_effects.start < len(layout.effects))
