"""Cox's model on each marker's last measurement, carried forward."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Int

from jmjax.comparators.method import Block, Method
from jmjax.comparators.partial import fit_cox
from jmjax.comparators.risk_sets import RiskSets
from jmjax.data.atoms import Atom
from jmjax.data.design import Dataset
from jmjax.data.events import EventDesign
from jmjax.data.markers import marker_rows
from jmjax.data.ragged import Groups
from jmjax.data.risk import read_risk
from jmjax.kernels.arrays import Array
from jmjax.kernels.associations import VALUE
from jmjax.runtime.progress import Progress


class LastValue(Method):
    name = "last_value"
    title = "Last value carried forward"
    description = "Cox's model, with value() read as the marker's left side at its last visit before then."
    caveat = (
        "They ignore measurement error and change since the last visit, which also attenuate associations."
    )

    def __init__(self, dataset: Dataset, progress: Progress) -> None:
        super().__init__(dataset, progress)
        for call in (call for event in self.layout.events for call in event.spec.associations):
            if call.form != VALUE:
                raise self.refuse(f"one measurement does not give {call.text}. Keep to value().")
        self.series = {marker.design.name: self._series(k) for k, marker in enumerate(dataset.markers)}
        self.prepared = [self._prepare(event) for event in self.layout.events if event.columns]

    def solve(self, weights: Array, errors: str | None) -> list[Block]:
        return [fit_cox(sets, columns, weights, errors) for sets, columns in self.prepared]

    def _series(self, k: int) -> tuple[Int[Array, " row"], Float[Array, " row"], Float[Array, " row"]]:
        """Subjects, times and values. Several values at one time are averaged."""
        marker, cohort = self.dataset.markers[k], self.dataset.cohort
        rows = marker_rows(marker.design.spec, cohort, cohort.clock)
        keys, at = np.unique(rows.subject + 1j * np.asarray(rows.time), return_inverse=True)
        groups = Groups.of(at, len(keys))
        return keys.real.astype(int), keys.imag, groups.sum(marker.response) / groups.count

    def _prepare(self, event: EventDesign) -> tuple[RiskSets, Array]:
        dataset, design = self.dataset, self.dataset.design
        reads = {atom.column: read[0] for atom in event.atoms if (read := atom.fixed or atom.effect)}
        atoms = [atom for atom in event.atoms if atom.column not in reads]
        atoms += dict.fromkeys(Atom(atom.column, atom.own) for atom in event.atoms if atom.column in reads)
        own = replace(event, atoms=tuple(atoms))
        risk = read_risk(
            own, dataset.cohort, dataset.follow_up, design.evaluator, design.spec.time, design.span
        )
        sets = RiskSets.of(dataset, risk)
        for name in set(reads.values()):
            sets = sets.among(sets.last_before(*self.series[name][:2]) >= 0)
        if lost := risk.status.sum() - sets.event.sum():
            self.notes[event.name] = f"Events left out, with no measurement before them: {lost:,}."

        def weight(atom: Atom) -> Array:
            if atom.column not in reads:
                return 1.0
            subject, time, values = self.series[reads[atom.column]]
            return values[sets.last_before(subject, time)]

        return sets, sets.columns(weight)
