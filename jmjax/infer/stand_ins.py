"""A Gaussian mixed model in place of each predictor, which gives it a start, a scale and default priors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jmjax.data.columns import check_independent
from jmjax.data.design import Dataset
from jmjax.data.layout import Layout
from jmjax.data.markers import MarkerDesign, MarkerVisits
from jmjax.data.predictors import Columns, Name, Predictor, Sum
from jmjax.data.ragged import NEGLIGIBLE
from jmjax.data.regression import Regression
from jmjax.errors import DataError
from jmjax.infer.curve_start import CurveRows, start_curve
from jmjax.infer.error_starts import block_starts, folded_start, process_starts
from jmjax.infer.followed import with_followed
from jmjax.infer.inversion import inverse
from jmjax.kernels.arrays import Array
from jmjax.kernels.families import Parameter
from jmjax.kernels.parameters import Parameters
from jmjax.kernels.structured import FOLDED
from jmjax.spec import readings

# At the start, how much random effects move a parameter that is not the location, in its prior's spreads.
FIRST_VARIATION = 0.3


@dataclass(frozen=True)
class StandIn:
    predictor: Predictor
    # With the predictor's own columns. What it reads is there as an estimate.
    rows: Regression
    # A large change on the link scale.
    unit: float
    # Whether the response is made of measurements. If not, it is the constant at which fitting starts.
    measured: bool
    coefficients: Float[Array, " column"]
    covariance: Float[Array, "effect effect"]
    noise: float
    # The part's other terms, each with its start.
    constants: Mapping[str, tuple[Parameter, float]] = field(default_factory=dict)

    @classmethod
    def fitted(cls, predictor: Predictor, rows: Regression, unit: float, noise: float | None) -> "StandIn":
        """By least squares, with the `noise` from within subjects unless it is known."""
        fixed = _least_squares(predictor, rows)
        total = np.mean((rows.response - fixed @ rows.fixed) ** 2)
        noise = _noise(predictor.name, rows, fixed, total) if noise is None else noise
        return cls(
            predictor, rows, unit, True, fixed, _covariance(rows, max(total - noise, total / 4)), noise
        )

    @classmethod
    def flat(cls, predictor: Predictor, rows: Regression, role: Parameter) -> "StandIn":
        covariance = _covariance(rows, (FIRST_VARIATION * role.spread) ** 2)
        fixed = _least_squares(predictor, rows)
        return cls(predictor, rows, role.spread, False, fixed, covariance, 1 / role.information)

    @cached_property
    def gram(self) -> Float[Array, "column column"]:
        return _gram(self.predictor, self.rows)

    @cached_property
    def effects(self) -> Float[Array, "effect subject"]:
        """Their means given the response. With no measurements, any values will do that differ."""
        compressed = self.rows.compressed
        root = np.moveaxis(compressed.root, -1, 0)
        if not self.measured:
            return (
                np.linalg.cholesky(self.covariance) @ np.random.default_rng(0).normal(size=root.shape[:2]).T
            )
        residual = np.einsum("ecs,c->se", compressed.between, np.append(-self.coefficients, 1))
        cross = root @ self.covariance
        marginal = cross @ root.mT + self.noise * np.eye(len(self.covariance))
        return (cross.mT @ np.linalg.solve(marginal, residual[..., None]))[..., 0].T

    @property
    def residuals(self) -> Float[Array, " visit"]:
        rows = self.rows
        return (
            rows.response
            - self.coefficients @ rows.fixed
            - (rows.groups.spread(self.effects) * rows.random).sum(0)
        )

    @property
    def start(self) -> Float[Array, " coefficient"]:
        return np.append(self.coefficients, [value for _, value in self.constants.values()])

    def noise_at(self, layout: Layout, parameters: Parameters) -> float:
        if isinstance(self.predictor, MarkerDesign) and self.predictor.is_exact:
            return np.exp(2 * parameters.coefficients[layout.position[self.predictor.name, "sigma"]])
        return self.noise

    def whitened(self, covariance: Array, noise: float) -> Float[Array, "effect effect+column subject"]:
        """Each subject's compressed rows, of the effects and then the rest, made independent."""
        return whiten(self.rows.compressed.root, self.rows.compressed.between, covariance, noise)

    def estimate(self, name: Name, random: bool) -> Float[Array, "#subject"]:
        columns = self.predictor.random if random else self.predictor.fixed
        names = [column.name for column in columns]
        if name[1] not in names:
            # An effect in a block.
            return 0.0
        k = names.index(name[1])
        return self.effects[k] if random else self.coefficients[k]


def whiten(
    root: Float[Array, "effect effect subject"],
    rest: Float[Array, "effect column subject"],
    covariance: Float[Array, "effect effect"],
    noise: float,
) -> Float[Array, "effect effect+column subject"]:
    """Eliminating down the marginal covariance whitens every subject's rows at once."""
    half, count = np.einsum("aes,ef->afs", root, covariance), len(covariance)
    marginal = np.einsum("afs,bfs->abs", half, root) + noise * np.eye(count)[..., None]
    rows = np.concatenate([marginal, root, rest], 1)
    for k in range(count):
        rows[k] /= np.sqrt(np.maximum(rows[k, k], noise))
        rows[k + 1 :] -= rows[k, k + 1 : count, None] * rows[k]
    return rows[:, count:]


def stand_ins(dataset: Dataset) -> tuple[StandIn, ...]:
    """In the order of the layout's predictors."""
    layout, visits = dataset.design.layout, {marker.design.name: marker for marker in dataset.markers}
    found = {
        t.name: _of_trait(t, visits[readings.anchor(t.name, layout.spec.markers)]) for t in layout.traits
    }
    for marker in sorted(
        dataset.markers, key=lambda m: (bool(m.design.followed), bool(readings.read_by(m.design.spec)))
    ):
        for each in _of_marker(marker, found):
            found[each.predictor.name] = each
    return tuple(_with_blocks(found[predictor.name], dataset) for predictor in layout.predictors)


def _with_blocks(stand_in: StandIn, dataset: Dataset) -> StandIn:
    """Each block starts with a share of the noise, at the visits of the first marker that reads it."""
    constants, variance = (
        dict(stand_in.constants),
        min(stand_in.noise / 2, (FIRST_VARIATION * stand_in.unit) ** 2),
    )
    for block in stand_in.predictor.blocks:
        names = [(stand_in.predictor.name, column.name) for column in block.columns]
        marker, columns = next(
            (marker, columns.random[[*map(read.index, names)]])
            for marker in sorted(dataset.markers, key=lambda m: m.design.name != stand_in.predictor.name)
            for own, columns in zip(marker.design.sums, marker.columns, strict=True)
            if names[0] in (read := [summand.name for summand in own.random])
        )
        constants |= block_starts(block, marker, columns, variance)
    return replace(stand_in, constants=constants)


def _of_marker(marker: MarkerVisits, found: Mapping[str, StandIn]) -> Iterator[StandIn]:
    design, (response, noise) = marker.design, marker.linearised
    plain = all(s.name[0] == design.name for s in (*design.sum.fixed, *design.sum.random))
    plain &= not (design.blocks or design.followed or design.above or design.copies)
    rows = marker.regression if plain else _own_rows(design, marker, marker.columns[0], response, found)
    if design.followed:
        rows = with_followed(rows, marker, lambda name, random: found[name[0]].estimate(name, random))
    if design.is_normal and plain:
        _check_noisy(marker)
    unit, of_curve = design.family.prior_unit(response), design.parts[: len(design.spec.curve_parameters)]
    location, *others = (
        _of_curve(marker, unit, found) if of_curve else [StandIn.fitted(design, rows, unit, noise)]
    )
    yield from others
    starts, roles = design.family.start(marker.response, location.noise, *marker.known), design.family.roles
    for name in (name for name, role in roles.items() if role.follows_skew):
        starts[name] = np.copysign(roles[name].spread, np.mean(location.residuals**3))
    constants = {name: (roles[name], starts[name]) for name in design.constants if name in roles}
    if design.constants.get("sigma") is FOLDED:
        constants["sigma"] = folded_start(FOLDED, location.noise / 2)
    yield replace(location, constants=constants | process_starts(marker, location.noise / 2))
    for part in design.parts[len(of_curve) :]:
        name, columns = part.name.removeprefix(f"{design.name}."), marker.columns[design.sums.index(part.sum)]
        yield StandIn.flat(
            part, _own_rows(part, marker, columns, starts[name] - columns.offset, found), roles[name]
        )


def _of_curve(marker: MarkerVisits, unit: float, found: Mapping[str, StandIn]) -> Iterator[StandIn]:
    """The marker's, which has no columns, and then each parameter's."""
    design, (response, noise), curve = marker.design, marker.linearised, marker.design.spec.curve
    assert curve is not None
    inputs, count = marker.columns[-len(design.inputs) :], len(curve.links)
    each = list(zip(design.parts[:count], inputs, strict=False))
    parts = [_own_rows(part, marker, columns, -columns.offset, found) for part, columns in each]
    for (part, _), rows in zip(each, parts, strict=True):
        _least_squares(part, rows)
    data = np.reshape([columns.offset for columns in inputs[count:]], (-1, len(response)))
    start = start_curve(design.name, CurveRows(curve, data, response), marker.time, parts, noise)
    none = np.zeros((0, len(response)))
    centred = Regression(marker.groups, none, none, response - response.mean())
    yield StandIn(design, centred, unit, False, np.zeros(0), np.zeros((0, 0)), start.noise)
    for k, ((part, _), rows) in enumerate(zip(each, parts, strict=True)):
        fixed, own = start.coefficients[k], replace(rows, response=start.coefficients[k] @ rows.fixed)
        yield StandIn(part, own, start.units[k], False, fixed, start.covariances[k], start.noises[k])


def _of_trait(trait: Predictor, anchor: MarkerVisits) -> StandIn:
    """The anchor's measurements, less what its own columns explain."""
    (response, noise), own, (fixed, random, _) = anchor.linearised, anchor.design.sum, anchor.columns[0]
    of_trait, effects = (
        [s.name[0] == trait.name and not s.loading for s in side] for side in (own.fixed, own.random)
    )
    beside = np.array([summand.name[0] != trait.name for summand in own.fixed], bool)
    both = np.vstack([fixed[beside], fixed[np.array(of_trait, bool)]])
    norms = np.linalg.norm(both, axis=1) + 1e-300
    explained = (np.linalg.lstsq(both.T / norms, response)[0] / norms)[: beside.sum()] @ fixed[beside]
    rows = Regression(
        anchor.groups, both[beside.sum() :], random[effects][: len(trait.random)], response - explained
    )
    return StandIn.fitted(trait, rows, anchor.design.family.prior_unit(response), noise)


def _own_rows(
    predictor: Predictor,
    marker: MarkerVisits,
    columns: Columns,
    response: Float[Array, " visit"],
    found: Mapping[str, StandIn],
) -> Regression:
    own: Sum = predictor.sum
    names = [column.name for column in predictor.fixed]
    # The last row is what an anchor reads.
    fixed, everyone = np.zeros((len(names) + 1, len(response))), np.ones(len(marker.groups.count))
    for random, summands in enumerate((own.fixed, own.random)):
        for summand, values in zip(summands, columns[random], strict=True):
            if summand.name[0] != predictor.name:
                read = found[summand.name[0]].estimate(summand.name, bool(random))
                row = names.index(summand.loading[1]) if summand.loading else -1
                fixed[row] += values * marker.groups.spread(read * everyone)
            elif not random:
                fixed[names.index(summand.name[1])] = values
    return Regression(
        marker.groups, fixed[:-1], columns.random[: len(predictor.random)], response - fixed[-1]
    )


def _gram(predictor: Predictor, rows: Regression) -> Float[Array, "column column"]:
    """The fixed columns' cross-products, with a slight ridge on those that their penalty identifies."""
    gram = rows.fixed @ rows.fixed.T
    return gram + 1e-4 * np.diag(np.diag(gram) * [column.penalised for column in predictor.fixed])


def _least_squares(predictor: Predictor, rows: Regression) -> Float[Array, " column"]:
    gram = _gram(predictor, rows)
    check_independent(predictor.name, [column.name for column in predictor.fixed], gram)
    effects = [f"the random effect {column.name}" for column in predictor.random]
    check_independent(predictor.name, effects, rows.random @ rows.random.T)
    return inverse(gram) @ (rows.fixed @ rows.response)


def _covariance(rows: Regression, variance: float) -> Float[Array, "effect effect"]:
    """Shared equally among the effects."""
    return variance / max(len(rows.random), 1) * inverse(rows.random @ rows.random.T / len(rows.response))


def _freedom(rows: Regression) -> int:
    return len(rows.response) - int((np.einsum("ees->es", rows.compressed.root) > 0).sum())


def _noise(name: str, rows: Regression, fixed: Float[Array, " column"], total: float) -> float:
    if total <= 1e-24 * np.mean(rows.response**2):
        raise DataError(f"The terms of {name!r} determine its response exactly. Remove one.")
    compressed, freedom = rows.compressed, _freedom(rows)
    within = (np.append(-fixed, 1)[compressed.varying, None] * compressed.within).sum(1)
    return np.clip((within**2).sum() / freedom, 1e-12 * total, total) if freedom > 5 else total / 2


def _check_noisy(marker: MarkerVisits) -> None:
    """If all values lie exactly on the trajectories, the likelihood rises without end as sigma falls."""
    compressed = marker.regression.compressed
    if _freedom(marker.regression) <= 5 + len(compressed.varying):
        return
    rows = np.concatenate(compressed.within.transpose(0, 2, 1))
    columns, response = rows[:, :-1] / np.linalg.norm(rows[:, :-1], axis=0), rows[:, -1]
    residual = response - columns @ np.linalg.lstsq(columns, response)[0]
    if np.linalg.norm(residual) <= NEGLIGIBLE * np.linalg.norm(marker.response):
        raise DataError(
            f"visits: {marker.design.spec.parsed.response.text!r} has no noise within any subject, as when "
            f"one value is copied to each visit, so the marker {marker.design.name!r} cannot be fitted. Keep "
            "only the values that were measured, or use the column as a covariate."
        )
