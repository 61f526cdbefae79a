"""Starting a nonlinear marker: a pooled search from many guesses, then a linearised mixed model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jmjax.data.ragged import Groups
from jmjax.data.regression import Regression
from jmjax.errors import DataError
from jmjax.infer.inversion import inverse
from jmjax.kernels.arrays import Array
from jmjax.kernels.links import LINKS
from jmjax.kernels.nonlinear.ode import UNSOLVED
from jmjax.kernels.nonlinear.shapes import LEVEL, RATE, SHAPES, SLOPE, TIME
from jmjax.spec.nonlinear import Nonlinear

POOLED_ROWS, SUBJECTS = 160, 400
# How many guesses go on, and for how many steps. Built-in curves know their units, and skip the first.
ROUNDS = ((384, 3), (48, 6), (12, 12))
FINALISTS, TRIAL_STEPS, MIXED_STEPS = 3, 5, 12
DIFFERENCE = 1e-5


@dataclass(frozen=True)
class CurveRows:
    """The curve's data at some visits."""

    curve: Nonlinear
    data: Float[Array, "piece visit"]
    response: Float[Array, " visit"]

    def take(self, visits: Array) -> "CurveRows":
        return CurveRows(self.curve, self.data[:, visits], self.response[visits])

    def residuals(self, predictors: Float[Array, "parameter *any #visit"]) -> Float[Array, "*any visit"]:
        """Infinite where the curve has no value."""
        found = self.response - self.curve.of_inputs((*predictors, *self.data))
        return np.where(abs(found) < UNSOLVED / 2, found, np.inf)

    def linearise(
        self, predictors: Float[Array, "parameter *any #visit"], sizes: Float[Array, "parameter *any 1"]
    ) -> tuple[Float[Array, "*any visit"], Float[Array, "parameter *any visit"]]:
        """Residuals, and the curve's slope in each predictor. Differences spare compiling anything."""
        count = len(predictors)
        moves = np.eye(count, count + 1, 1).reshape(count, count + 1, *[1] * (predictors.ndim - 1))
        found = self.residuals(predictors[:, None] + DIFFERENCE * moves * sizes[:, None])
        slopes = (found[0] - found[1:]) / (DIFFERENCE * sizes)
        return found[0], np.where(np.isfinite(slopes), slopes, 0.0)


class CurveStart(NamedTuple):
    """A list has an entry for each parameter."""

    coefficients: list[Float[Array, " column"]]
    covariances: list[Float[Array, "effect effect"]]
    # On its link scale: a large change, and the noise with which one visit shows it.
    units: Float[Array, " parameter"]
    noises: Float[Array, " parameter"]
    noise: float


@np.errstate(all="ignore")
def start_curve(
    name: str, rows: CurveRows, time: Float[Array, " visit"], parts: Sequence[Regression], noise: float | None
) -> CurveStart:
    """The response of each of `parts` is minus its offset. `noise` is the variance of a visit, if known."""
    order = np.lexsort((rows.response, *rows.data, time))
    pooled = order[_evenly(len(order), POOLED_ROWS)]
    centred = np.array([part.response.mean() - part.response[pooled] for part in parts])
    found = _pooled(rows.take(pooled), centred, *_guesses(rows, time))
    model = _Mixed.of(rows, parts, noise)
    trials = [model.improve(model.first(*guess), TRIAL_STEPS) for guess in found]
    trials = [trial for trial in trials if np.isfinite(trial.deviance)]
    if not trials:
        raise DataError(
            f"The curve of {name!r} is not finite at the visits for any values that were tried. Look for a "
            "logarithm of zero or a division by it, or give values in start=."
        )
    best = min(trials, key=lambda trial: trial.deviance)
    return model.summary(name, model.improve(best, MIXED_STEPS))


def _evenly(count: int, most: int) -> Array:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def _guesses(rows: CurveRows, time: Float[Array, " visit"]) -> tuple[Float[Array, "parameter guess"], Array]:
    """Predictors in all the units that the data suggest, so that none matters; and a large step in each."""
    curve, y, random = rows.curve, rows.response, np.random.default_rng(0)
    passed, reach = curve.passed, np.abs(time).max() or 1.0
    count = ROUNDS[int(curve.links.keys() <= {*passed, *curve.start})][0]
    # These differ on a clock such as age, and a curve may hang on either.
    span, outer = np.resize([reach, np.ptp(time) or reach], count), curve.expression
    if outer.is_call("log") or (outer.is_call("sqrt") and y.min() >= 0):
        y = np.exp(y) if outer.is_call("log") else y**2
    size, scales = np.sqrt(np.mean(y**2)), np.sqrt(np.mean(rows.data**2, 1))
    units = [(0, 0), LEVEL, RATE, TIME, SLOPE]
    guesses, steps = [], []
    for name, link in curve.links.items():
        known = passed[name].unit if name in passed else None
        powers = np.array([known] * count) if known else random.choice(units, count)
        scale = size ** powers[:, 0] * span ** powers[:, 1].astype(float)
        if not known and len(scales) > 1:
            # It may be per unit of a covariate, or in that unit.
            scale *= random.choice(scales + (scales == 0), count) ** random.choice([-1.0, 0, 0, 0, 1], count)
        factor = np.exp(random.uniform(-2.5, np.where(powers[:, 0] == 0, 3.5, 1.0), count))
        value = scale * factor * (random.choice([-1, 1, 1], count) if link == "identity" else 1)
        # A change-point may be before time 0, as on a clock that counts down to a diagnosis.
        times = np.quantile(time, random.uniform(0.1, 0.9, count))
        if link != "identity":
            times = abs(times - (span != reach) * time.min()) / 2
        value = np.where((powers == TIME).all(1) & (times != 0), times, value)
        if link not in ("identity", "log"):
            value = random.uniform(0.05, 0.95, count)
        if known and passed[name].name == "level":
            # It is a line's at time 0, which may be far from any visit.
            scale = scale * reach / span
        if name in curve.start:
            value[:], scale = curve.start[name], abs(curve.start[name]) or scale
        guesses.append(LINKS[link].apply(value))
        steps.append(np.broadcast_to(scale if link == "identity" else 1.0, count))
    both = np.unique(np.vstack([guesses, steps]), axis=1)
    return both[: len(guesses)], both[len(guesses) :]


def _pooled(
    rows: CurveRows, offsets: Float[Array, "parameter visit"], guesses: Array, sizes: Array
) -> list[tuple[Array, Array]]:
    """The best few distinct fits with constant parameters, by Levenberg-Marquardt from every guess at once.

    Each is tied weakly to its guess, since dropout can hide a phase of the curve from the pooled visits.
    """
    moves, damping, eye = np.zeros_like(guesses), np.full(guesses.shape[1], 1e-2), np.eye(len(guesses))
    tie = 0.05 / len(rows.response)

    def predictors(moves: Array) -> Array:
        return (guesses + sizes * moves)[..., None] + offsets[:, None]

    def loss(residuals: Array, moves: Array) -> Array:
        return np.log((residuals**2).mean(1) + 1e-300) + tie * (moves**2).sum(0)

    losses = loss(rows.residuals(predictors(moves)), moves)
    for count, steps in ROUNDS[len(losses) <= ROUNDS[1][0] :]:
        kept = np.argsort(losses, kind="stable")[:count]
        guesses, sizes, moves, damping, losses = (
            a[..., kept] for a in (guesses, sizes, moves, damping, losses)
        )
        for _ in range(steps):
            residuals, slopes = rows.linearise(predictors(moves), sizes[..., None])
            norm = np.linalg.norm(residuals, axis=1, keepdims=True)
            slopes = np.nan_to_num(slopes * sizes[..., None] / norm).clip(-1e6, 1e6)
            gram = np.einsum("pgv,qgv->gpq", slopes, slopes)
            gram += tie * eye + damping[:, None, None] * gram * eye
            pull = np.einsum("pgv,gv->gp", slopes, np.nan_to_num(residuals / norm)) - tie * moves.T
            tried = moves + np.linalg.solve(gram, pull[..., None])[..., 0].T.clip(-2, 2)
            after = loss(rows.residuals(predictors(tried)), tried)
            better = after < losses
            moves, losses = np.where(better, tried, moves), np.where(better, after, losses)
            damping = np.maximum(damping * np.where(better, 0.2, 10), 1e-6)
    ends, found = guesses + sizes * moves, list[tuple[Array, Array]]()
    ordered = _in_order(rows.curve, ends)
    for k in np.argsort(losses, kind="stable"):
        is_new = all((abs(ends[:, k] - end) > 0.2 * size).any() for end, size in found)
        if is_new and np.isfinite(losses[k]) and (ordered[k] or not ordered.any()):
            found.append((ends[:, k], sizes[:, k]))
    return found[:FINALISTS]


def _in_order(curve: Nonlinear, predictors: Float[Array, "parameter guess"]) -> Bool[Array, " guess"]:
    values = {
        name: LINKS[link].inverse(x) for (name, link), x in zip(curve.links.items(), predictors, strict=True)
    }
    ordered = np.ones(predictors.shape[1], bool)
    for call in curve.expression.calls(*SHAPES):
        rising = [values[a.name] for a in call.arguments[SHAPES[call.name].rising] if a.name in values]
        ordered &= (np.diff(rising, axis=0) > 0).all(0) if rising else True
    return ordered


@dataclass(frozen=True)
class _State:
    fixed: Float[Array, " column"]
    effects: Float[Array, "effect subject"]
    covariance: Float[Array, "effect effect"]
    noise: float
    # A large step in each predictor.
    sizes: Float[Array, " parameter"]
    deviance: float = np.inf


@dataclass(frozen=True)
class _Mixed:
    """Gauss-Newton steps for the coefficients and each subject's mode, in turn with EM for the variances."""

    rows: CurveRows
    groups: Groups
    parts: Sequence[Regression]
    known_noise: float | None

    @classmethod
    def of(cls, rows: CurveRows, parts: Sequence[Regression], noise: float | None) -> "_Mixed":
        groups = parts[0].groups
        seen = np.flatnonzero(groups.count)
        # Evenly through the subjects' mean values, which depends on no id, row order or unit.
        chosen = seen[np.argsort(groups.sum(rows.response)[seen] / groups.count[seen])][
            _evenly(len(seen), SUBJECTS)
        ]
        subject, visits = groups.rows_of(chosen)
        own = Groups.of(subject, len(chosen))
        taken = [Regression(own, p.fixed[:, visits], p.random[:, visits], p.response[visits]) for p in parts]
        return cls(rows.take(visits), own, taken, noise)

    @cached_property
    def columns(self) -> tuple[Float[Array, "column visit"], Float[Array, "effect visit"]]:
        return np.vstack([p.fixed for p in self.parts]), np.vstack([p.random for p in self.parts])

    @cached_property
    def owners(self) -> tuple[Array, Array]:
        """The parameter of each fixed column, and of each effect."""
        each = np.arange(len(self.parts))
        return each.repeat([len(p.fixed) for p in self.parts]), each.repeat(
            [len(p.random) for p in self.parts]
        )

    def _gram(self, side: int, sizes: Array) -> Float[Array, "column column"]:
        """Mean products within each parameter, in large steps of it. A category may be absent here."""
        columns, owner = self.columns[side] / sizes[self.owners[side], None], self.owners[side]
        gram = columns @ columns.T / columns.shape[1] * (owner == owner[:, None])
        return gram + np.diag(1e-6 * np.diag(gram) + (np.diag(gram) == 0))

    def predictors(self, fixed: Array, effects: Array) -> Float[Array, "parameter visit"]:
        each, (x, z) = np.arange(len(self.parts))[:, None], self.columns
        varying = (each == self.owners[1]) @ (z * self.groups.spread(effects))
        return (each == self.owners[0]) * fixed @ x + varying - [p.response for p in self.parts]

    def first(self, constants: Float[Array, " parameter"], sizes: Float[Array, " parameter"]) -> _State:
        targets = (constants + [p.response.mean() for p in self.parts]) / sizes**2
        fixed = inverse(self._gram(0, sizes)) @ (self.columns[0].mean(1) * targets[self.owners[0]])
        effects = np.zeros((len(self.columns[1]), len(self.groups.count)))
        residuals, slopes = self.rows.linearise(self.predictors(fixed, effects), sizes[:, None])
        total = np.mean(residuals**2) + 1e-300
        spreads = np.minimum(np.sqrt(total / (slopes**2).mean(1)), sizes / 2) / 2
        covariance = inverse(self._gram(1, spreads)) if np.isfinite(total) else np.eye(len(effects))
        return _State(fixed, effects, covariance, self.known_noise or total / 4, sizes)

    def improve(self, state: _State, steps: int) -> _State:
        for _ in range(steps):
            try:
                moved = self._step(state)
            except np.linalg.LinAlgError:
                break
            if not np.isfinite(moved.deviance):
                break
            state = moved
        return state

    def _misfit(self, state: _State, fixed: Array, effects: Array) -> Float[Array, " subject"]:
        squares = self.groups.sum(self.rows.residuals(self.predictors(fixed, effects)) ** 2)
        return squares / state.noise + (inverse(state.covariance) @ effects * effects).sum(0)

    def _step(self, state: _State) -> _State:
        fixed, effects, sd = state.fixed, state.effects, state.noise**0.5
        residuals, slopes = self.rows.linearise(self.predictors(fixed, effects), state.sizes[:, None])
        x, z = (
            columns * slopes[owner] / sd for columns, owner in zip(self.columns, self.owners, strict=True)
        )
        precision, both = inverse(state.covariance), np.vstack([x, z, residuals / sd])
        sums = np.array([self.groups.sum(row * both) for row in z]).reshape(
            len(z), len(both), effects.shape[1]
        )
        cross, own, pull = np.split(np.moveaxis(sums, -1, 0), [len(x), -1], 2)
        posterior = np.linalg.inv(own + precision)
        alone, following = posterior @ (pull - (precision @ effects).T[..., None]), posterior @ cross
        information = x @ x.T - np.einsum("sec,sed->cd", cross, following) + self._gram(0, state.sizes)
        step = inverse(information) @ (x @ both[-1] - np.einsum("sec,se->c", cross, alone[..., 0]))
        before = self._misfit(state, fixed, effects)
        # Each subject takes as much of its own step as suits it, and the coefficients as much as suits all.
        for share in (1, 0.25, 0):
            moved = fixed + share * step
            moves = (alone[..., 0] - share * following @ step).T
            tried = np.array([effects + part * moves for part in (1, 0.4, 0.1, 0)])
            misfits = np.array([self._misfit(state, moved, each) for each in tried])
            if misfits.min(0).sum() <= before.sum():
                break
        effects = np.take_along_axis(tried, misfits.argmin(0)[None, None], 0)[0]
        visits, count = len(residuals), effects.shape[1]
        squares = (self.rows.residuals(self.predictors(moved, effects)) ** 2).sum()
        noise = self.known_noise or (squares + state.noise * (posterior * own).sum()) / visits
        volume = np.linalg.slogdet(posterior)[1].sum() - count * np.linalg.slogdet(state.covariance)[1]
        deviance = misfits.min(0).sum() + visits * np.log(state.noise) - volume
        covariance = effects @ effects.T / count + posterior.mean(0)
        return replace(
            state, fixed=moved, effects=effects, covariance=covariance, noise=noise, deviance=deviance
        )

    def summary(self, name: str, state: _State) -> CurveStart:
        curve, predictors = self.rows.curve, self.predictors(state.fixed, state.effects)
        residuals, slopes = self.rows.linearise(predictors, state.sizes[:, None])
        gram = slopes @ slopes.T / len(residuals)
        _check_identified(name, list(curve.links), gram)
        self._check_range(name, state)
        is_plain = np.array([link == "identity" for link in curve.links.values()])
        units = np.where(is_plain, self.rows.response.std() / np.sqrt(np.diag(gram)), 1.0)
        # Between what a visit shows of it with the others known, and with them unknown.
        noises = state.noise * np.sqrt(np.diag(inverse(gram + 1e-3 * np.diag(np.diag(gram)))) / np.diag(gram))
        fixed, random = ([owner == k for k in range(len(gram))] for owner in self.owners)
        covariances = [state.covariance[np.ix_(own, own)] for own in random]
        return CurveStart([state.fixed[own] for own in fixed], covariances, units, noises, state.noise)

    def _check_range(self, name: str, state: _State) -> None:
        for k, sd in enumerate(np.sqrt(np.diag(state.covariance))):
            for sign in (-3, 3):
                effects = np.zeros_like(state.effects)
                effects[k] = sign * sd
                if not np.isfinite(self.rows.residuals(self.predictors(state.fixed, effects))).all():
                    parameter = list(self.rows.curve.links)[self.owners[1][k]]
                    raise DataError(
                        f"The curve of {name!r} has no value for some likely values of {parameter!r}. Keep "
                        f"it in range with a link, as in links={{{parameter!r}: 'log'}}."
                        + " A stiff equation needs an implicit solver=."
                        * bool(self.rows.curve.solved)
                    )


def _check_identified(name: str, parameters: list[str], gram: Float[Array, "n n"]) -> None:
    for parameter in (own for own, square in zip(parameters, np.diag(gram), strict=True) if square == 0):
        raise DataError(
            f"The curve of {name!r} does not move with {parameter!r} at the best values found. Remove it, or "
            "give values in start=."
        )
