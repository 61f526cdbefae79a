"""Wiring the kernel: which coefficient goes where, and which dimensions need numerical integration."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import cast

import numpy as np

from jmjax.data.atoms import CLOCK, CURE, RATE, Link, Slot
from jmjax.data.design import Dataset, Design
from jmjax.data.hidden import Hidden
from jmjax.data.layout import Layout
from jmjax.data.places import UNIT
from jmjax.data.risk_rows import RiskRows
from jmjax.data.series import wire_series
from jmjax.data.stacks import Stacks, picks, wire_exact, wire_numerical
from jmjax.data.state_layout import StateLayout
from jmjax.data.stepped import kernel_baseline
from jmjax.kernels.ages import AgeTable
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines.strata import unstratified
from jmjax.kernels.bends import gather_splines
from jmjax.kernels.curves import ONE
from jmjax.kernels.hazards import CureModel, Hazard, Reader
from jmjax.kernels.joint import JointKernel
from jmjax.kernels.over_states import Partners
from jmjax.kernels.sparse import wiring
from jmjax.kernels.switching import InShortPieces, SwitchingKernel
from jmjax.runtime import collectives
from jmjax.spec.processes import integrated_over
from jmjax.spec.switching import has_states


def build_kernel(dataset: Dataset, period: tuple[float, float] | None = None) -> JointKernel:
    """Its hazards hold over `period`, by default each event's time at risk in these data."""
    layout, stacks = dataset.design.layout, Stacks.of(dataset.markers)
    size, selected, risks = len(layout.effects), stacks.effects(layout), dataset.laid_out

    # A reading, or the odds of cure, is not on the hazard's own directions.
    apart = {a.effect for risk in dataset.events for a in risk.atoms if a.effect and a.slot != RATE}
    selected += [k for k, effect in enumerate(layout.effects) if effect in apart and k not in selected]
    stable = [(event.name, "Intercept") for event in layout.events if event.spec.frailty == "positive_stable"]
    selected.sort(key=lambda k: layout.effects[k] not in stable)
    # Hazards see the other effects through a few directions each, unless listing them is shorter.
    seen = [_atoms_on(risk, layout, set(range(size)) - set(selected)) for risk in dataset.events]
    touched = sorted({effect for atoms in seen for effect in atoms.values()})
    bases = [_time_basis(risk, list(atoms), period) for risk, atoms in zip(risks, seen, strict=True)]
    steady = not any(
        risk.changes[list(atoms)].any() for risk, atoms in zip(dataset.events, seen, strict=True)
    )
    directions = sum(len(to_basis) for to_basis, _ in bases)
    # A centre's effects take no nodes if they are listed.
    above = range(size)[layout.centre_effects]
    # A hazard's directions would differ between latent states.
    steady &= not dataset.switches
    if not steady or directions >= len(touched) or directions > len(set(touched).difference(above)):
        selected += touched
        bases = [(to_basis[:0], from_basis[:0]) for to_basis, from_basis in bases]

    starts = np.cumsum([len(selected), *(len(to_basis) for to_basis, _ in bases)])
    dimension = int(starts[-1])
    hazards = tuple(
        _hazard(risk, layout, selected, dimension, start, *basis)
        for risk, start, basis in zip(dataset.events, starts, bases, strict=False)
    )
    numerical = tuple(wire_numerical(markers, layout, selected, dimension) for markers in stacks.numerical)
    exact = wire_exact(stacks.exact, layout, not dataset.series) if stacks.exact else None
    frailties = sum(len(event.random) for event in layout.events)
    kernel = JointKernel(
        exact,
        numerical,
        hazards,
        picks(selected, size),
        (*map(wire_series, dataset.series),),
        frailties=frailties,
        leads_with_stable=len(stable) == 1,
        mixture=None if has_states(layout.spec.latent) else dataset.design.whole.layout.mixture,
        ages=_age_table(dataset.hidden, hazards, dataset.design),
    )
    return _with_states(kernel, dataset) if dataset.switches else kernel


def _age_table(hidden: Hidden | None, hazards: tuple[Hazard, ...], design: Design) -> AgeTable | None:
    """It reaches as far for any subjects within the fitted follow-up, and else a power of two further."""
    if not (hidden and (aged := hidden.filter.system.aged)):
        return None
    longest = max((collectives.greatest(hidden.pairs.stop) - design.origin) / design.span, 1)
    knots = [time for move in aged for time in hazards[move.index].baseline.breaks()]
    return AgeTable.up_to(design.span * 2 ** np.ceil(np.log2(longest)), knots)


def _with_states(kernel: JointKernel, dataset: Dataset) -> SwitchingKernel:
    hazards = tuple(InShortPieces(**vars(hazard)) for hazard in kernel.hazards)
    layout, stacks = dataset.design.layout, dataset.stacks.numerical
    place = {m.design.name: (k, row) for k, stack in enumerate(stacks) for row, m in enumerate(stack)}
    partners = (
        Partners(tuple(place[name] for name in group), picks(pairs, len(layout.coefficients) + 1))
        for group, pairs in layout.error_pairs.items()
        if group[0] in place
    )
    return SwitchingKernel(
        **vars(replace(kernel, hazards=hazards)),
        chain=cast(StateLayout, dataset.design.whole.layout).chain,
        partners=tuple(partners),
        hazards_read_effects=any(atom.effect for risk in dataset.events for atom in risk.atoms),
    )


def _atoms_on(risk: RiskRows, layout: Layout, effects: set[int]) -> dict[int, int]:
    """The atoms that read one of these random effects, and which."""
    read = {k: layout.effects.index(atom.effect) for k, atom in enumerate(risk.atoms) if atom.effect}
    return {k: effect for k, effect in read.items() if effect in effects}


def _time_basis(risk: RiskRows, atoms: list[int], period: tuple[float, float] | None) -> tuple[Array, Array]:
    """A basis for these atoms' curves: each curve's coordinates in it, and it in terms of the curves."""
    used = np.unique(risk.curve_of_atom[atoms])
    embed = picks(used.tolist(), max(len(risk.curves), 1))
    if len(used) == 0:
        return embed, embed
    bounds = risk.pieces.bounds
    first, last = period or (max(collectives.least(bounds), 0.0), collectives.greatest(bounds))
    edges = np.unique(
        np.clip([first, last, *(t for k in used for t in risk.curves[k].breaks())], first, last)
    )
    shares = (np.arange(4 * len(used)) + 0.5) / (4 * len(used))
    grid = (edges[:-1] + shares[:, None] * np.diff(edges)).ravel() if last > first else edges
    values = np.stack([risk.curves[k](grid) for k in used])
    norms = np.sqrt((values**2).mean(1))
    norms[norms == 0] = 1
    left, singular, _ = np.linalg.svd(values / norms[:, None] / np.sqrt(len(grid)), full_matrices=False)
    kept = singular > 1e-9
    directions, singular = left.T[kept], singular[kept, None]
    return (directions * norms * singular) @ embed, (directions / norms / singular) @ embed


def _hazard(
    risk: RiskRows,
    layout: Layout,
    selected: list[int],
    dimension: int,
    start: int,
    to_basis: Array,
    from_basis: Array,
) -> Hazard:
    design, width = risk.design, len(layout.coefficients) + 1
    curves = risk.curves or (ONE,)
    placements: dict[Slot, Array] = defaultdict(
        lambda: np.zeros((1 + dimension, len(curves), len(risk.atoms)))
    )
    projected = np.zeros((len(to_basis), len(layout.effects), len(risk.atoms)))
    for k, (atom, curve) in enumerate(zip(risk.atoms, risk.curve_of_atom, strict=True)):
        if atom.effect is None:
            placements[atom.slot][0, curve, k] = 1
        elif (effect := layout.effects.index(atom.effect)) in selected:
            placements[atom.slot][1 + selected.index(effect), curve, k] = 1
        else:
            projected[:, effect, k] = to_basis[:, curve]
    own_loading = np.zeros(placements[RATE].shape[:2])
    own_loading[1 + start : 1 + start + len(from_basis)] = from_basis

    def is_steady(atoms: Iterable[int]) -> bool:
        return all(curves[risk.curve_of_atom[k]] is ONE and not risk.changes[k] for k in atoms)

    def reader(slot: Slot, link: Link) -> Reader:
        own = [k for k, atom in enumerate(risk.atoms) if atom.slot == slot]
        effect = link.frailty and 1.0 * np.array(
            [name == risk.atoms[own[0]].effect for name in layout.effects]
        )
        atoms, is_reading = [risk.atoms[k] for k in own], slot.kind == "reading"
        weighed = [atom for atom in atoms if atom.fixed or atom.borrowed]
        is_fixed = is_reading and not any(atom.effect for atom in atoms)
        kinds = is_fixed, is_fixed and not weighed, is_reading and not any(atom.effect for atom in weighed)
        return Reader(placements[slot], is_steady(own), link.name, link.frailty, effect, *kinds)

    def weights(bends: list[int]) -> Reader:
        own = [reader(Slot("bend", k), Link()) for k in bends]
        return Reader(np.stack([each.placement[0] for each in own]), all(each.steady for each in own))

    linear = [k for k, atom in enumerate(risk.atoms) if atom.effect and atom.slot == RATE]
    bent = (k for k, atom in enumerate(risk.atoms) if atom.slot.kind in ("reading", "bend"))
    coupled = not (all(link.frailty for link in design.links) and is_steady(bent))
    horizon = None if design.horizon is None else np.float64(design.horizon)
    terms = len(unstratified(design.baseline).terms())
    strata = [placements[slot].sum((0, 1)) for slot in sorted(placements) if slot.kind == "stratum"]
    return Hazard(
        kernel_baseline(design, curves),
        curves,
        risk.graded,
        picks(layout.baseline_of(design), width).reshape(len(strata) or 1, terms, width),
        wiring(np.stack([picks(positions, width) for positions in atom_positions(risk, layout)])),
        placements[RATE],
        wiring(projected),
        own_loading,
        tuple(reader(Slot("reading", k), link) for k, link in enumerate(design.links)),
        tuple((weights(positions), bend) for positions, bend in gather_splines(design.bends)),
        CureModel(reader(CURE, Link()), design.spec.cure_model == "promotion", horizon)
        if design.spec.cure
        else None,
        placements[CLOCK].sum((0, 1)) if CLOCK in placements else None,
        np.array(strata) if strata else None,
        steady=is_steady(linear) and not coupled,
        coupled=coupled,
        only_bent=bool(design.bends) and not linear,
        few_nodes=_takes_few_nodes(risk, layout),
    )


def _takes_few_nodes(risk: RiskRows, layout: Layout) -> bool:
    """Recurrences cut time short wherever the hazard is high.

    Unseen times make each node dear, so fewer are tried unless a pole is followed by all of follow-up.
    """
    event = risk.design.spec
    is_gentle = event.clock == "reset" or not risk.has_pole
    return (event.recurrent and not event.is_panel) or (
        is_gentle and bool(integrated_over(layout.spec.events))
    )


def atom_positions(risk: RiskRows, layout: Layout) -> tuple[list[int], list[int]]:
    """The positions of each atom's hazard coefficient and of its marker's coefficient."""
    design = risk.design
    own = [
        a.borrowed if a.column is None else (design.name, design.columns[a.column].name) for a in risk.atoms
    ]
    return (
        [UNIT if name is None else layout.position[name] for name in own],
        [UNIT if atom.fixed is None else layout.position[atom.fixed] for atom in risk.atoms],
    )
