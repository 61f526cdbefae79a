"""A joint model's likelihood by brute force, one subject at a time, sharing no code with jmjax.

Design columns are written by hand. Slopes are differences, areas and cumulative hazards are fine
quadrature, and the integral runs over every random effect: nothing is collapsed or projected.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import interpolate, optimize, special


class At:
    """One subject's covariates at some times. Between visits a column is its last value before then."""

    def __init__(self, person, visits, t, *, at_visits=False):
        self.person, self.visits, self.t, self.at_visits = person, visits, np.asarray(t, float), at_visits

    def moved_to(self, t):
        return At(self.person, self.visits, t)

    def _history(self, column):
        seen = ~np.isnan(self.visits[column])
        return self.visits["t"][seen], self.visits[column][seen]

    def first(self, column):
        return self._history(column)[1][0]

    def __getattr__(self, column):
        if column in self.person:
            return self.person[column]
        times, values = self._history(column)
        return values[
            np.maximum(np.searchsorted(times, self.t, "right" if self.at_visits else "left") - 1, 0)
        ]


@dataclass
class Marker:
    """`fixed` and `random` map term names to functions of an `At`."""

    column: str
    fixed: dict
    random: dict
    family: str = "gaussian"
    offset: Callable = lambda at: 0.0


@dataclass
class Event:
    """`terms` maps names to functions of an `At` and the `Readings` of the markers."""

    stop: str
    happened: Callable
    baseline: Callable
    terms: dict
    start: str | None = None
    terminal: bool = True


@dataclass
class Model:
    markers: dict = field(default_factory=dict)
    events: dict = field(default_factory=dict)
    origin: float = 0.0
    # Times at which some column or baseline is not smooth.
    kinks: Sequence[float] = ()

    @property
    def effects(self):
        return [f"{name}:{term}" for name, marker in self.markers.items() for term in marker.random]

    def covariance(self, parameters):
        """A correlation that is not listed is zero."""
        listed = parameters.get("ranef", {})
        matrix = np.diag([listed[f"sd({label})"] ** 2 for label in self.effects])
        for (j, a), (k, b) in itertools.combinations(enumerate(self.effects), 2):
            scale = listed[f"sd({a})"] * listed[f"sd({b})"]
            matrix[j, k] = matrix[k, j] = listed.get(f"cor({a},{b})", 0.0) * scale
        return matrix

    def subjects(self, parameters, visits, subjects):
        by_id = dict(list(visits.sort_values("t").groupby("id")))
        return [
            Subject(self, parameters, person, by_id.get(person["id"], visits.iloc[:0]))
            for person in subjects.to_dict("records")
        ]


_legendre = functools.cache(np.polynomial.legendre.leggauss)
_hermite = functools.cache(np.polynomial.hermite_e.hermegauss)


def gauss_legendre(edges, count):
    nodes, weights = _legendre(count)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


class Readings:
    """What a hazard can read. Each is linear in `(1, b)`, so it is an array of (1 + effect, time)."""

    def __init__(self, subject):
        self.subject, self.model = subject, subject.model

    def constant(self, values, at):
        rows = np.zeros((1 + len(self.model.effects), len(at.t)))
        rows[0] = values
        return rows

    def value(self, name, at):
        marker, beta = self.model.markers[name], self.subject.parameters[name]
        rows = self.constant(sum(beta[term] * column(at) for term, column in marker.fixed.items()), at)
        for term, column in marker.random.items():
            rows[1 + self.model.effects.index(f"{name}:{term}")] = column(at)
        return rows

    def slope(self, name, at):
        """From the left, to second order, because covariates are continuous from the left."""
        step = np.minimum(1e-6, (at.t - self.subject.edges(self.model.origin, np.inf)[:, None]).clip(0))
        step = np.where(step > 0, step, 1e-6).min(0).clip(1e-7) / 4
        now, before, earlier = (self.value(name, at.moved_to(at.t - k * step)) for k in range(3))
        return (3 * now - 4 * before + earlier) / (2 * step)

    def area(self, name, at):
        edges = np.union1d(self.subject.edges(self.model.origin, at.t.max()), at.t)
        t, weights = gauss_legendre(edges, 6)
        gained = (self.value(name, at.moved_to(t)) * weights).reshape(-1, len(edges) - 1, 6).sum(2)
        return np.pad(gained.cumsum(1), ((0, 0), (1, 0)))[:, np.searchsorted(edges, at.t)]

    def average(self, name, at):
        elapsed = at.t - self.model.origin
        return np.where(elapsed > 0, self.area(name, at) / elapsed.clip(1e-300), self.value(name, at))

    def ranef(self, label, at):
        rows = self.constant(0.0, at)
        rows[1 + self.model.effects.index(label)] = 1
        return rows


class Subject:
    def __init__(self, model, parameters, person, visits):
        self.model, self.parameters, self.person = model, parameters, person
        self.visits = {name: values.to_numpy() for name, values in visits.items()}
        self.read = Readings(self)
        starts = {name: person[e.start] if e.start else 0.0 for name, e in model.events.items()}
        entry = min(starts.values(), default=model.origin)

        self.measurements = [self._measurements(name) for name in model.markers]
        self.before_entry, self.exposures, self.events = [], [], []
        for name, event in model.events.items():
            if event.terminal and entry > model.origin:
                self.before_entry.append(self._exposure(name, model.origin, entry))
            if person[event.stop] > starts[name]:
                self.exposures.append(self._exposure(name, starts[name], person[event.stop]))
            if event.happened(person):
                self.events.append(self._log_hazard(name, [person[event.stop]]))

    def edges(self, start, stop):
        inside = [t for t in (*self.model.kinks, *self.visits["t"]) if start < t < stop]
        return np.unique([start, *inside, stop])

    def _measurements(self, name):
        marker = self.model.markers[name]
        seen = ~np.isnan(self.visits[marker.column])
        at = At(self.person, self.visits, self.visits["t"][seen], at_visits=True)
        rows = self.read.value(name, at) + self.read.constant(marker.offset(at), at)
        return marker.family, self.parameters[name].get("sigma"), self.visits[marker.column][seen], rows

    def _log_hazard(self, name, t):
        event, gamma = self.model.events[name], self.parameters[name]
        at = At(self.person, self.visits, t)
        rows = self.read.constant(event.baseline(gamma, at.t), at)
        for term, column in event.terms.items():
            values = column(at, self.read)
            rows += gamma[term] * (values if np.ndim(values) == 2 else self.read.constant(values, at))
        return rows

    def _exposure(self, name, start, stop):
        # Pieces are even in a high root of time, in which a Weibull hazard's pole at 0 is smooth.
        edges = self.edges(start, stop) ** (1 / 8)
        first, rest = gauss_legendre(np.linspace(*edges[:2], 3), 14), gauss_legendre(edges[1:], 7)
        root, weights = (np.concatenate(pair) for pair in zip(first, rest, strict=True))
        return self._log_hazard(name, root**8), 8 * root**7 * weights

    def log_conditional(self, b):
        """The log density of the data given each row of `b`, surviving from the origin."""
        total = _log_survival(b, self.before_entry + self.exposures)
        for rows in self.events:
            total += _predict(b, rows)[:, 0]
        for family, sigma, y, rows in self.measurements:
            eta = _predict(b, rows)
            if family == "gaussian":
                total += (-(((y - eta) / sigma) ** 2) / 2 - np.log(sigma * np.sqrt(2 * np.pi))).sum(1)
            elif family == "bernoulli":
                total += special.log_expit((2 * y - 1) * eta).sum(1)
            else:
                total += (y * eta - np.exp(eta) - special.gammaln(y + 1)).sum(1)
        return total

    def log_reaching_entry(self, nodes):
        if not self.before_entry:
            return 0.0
        return self._integrate(lambda b: _log_survival(b, self.before_entry), nodes)[0]

    def log_likelihood(self, nodes):
        return self._integrate(self.log_conditional, nodes)[0] - self.log_reaching_entry(nodes)

    def posterior_mean(self, nodes):
        return self._integrate(self.log_conditional, nodes)[1]

    def _integrate(self, log_density, nodes):
        return normal_expectation(log_density, self.model.covariance(self.parameters), nodes)


def _predict(b, rows):
    return rows[0] + b @ rows[1:]


def _log_survival(b, exposures):
    return -sum((np.exp(_predict(b, rows)) @ weights for rows, weights in exposures), np.zeros(len(b)))


def normal_expectation(log_density, covariance, nodes):
    """`log E[exp(log_density(b))]` for normal `b`, and the mean of `b` under that tilt."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > 1e-12
    root, size = directions[:, kept] * np.sqrt(variances[kept]), int(kept.sum())
    if size == 0:
        return log_density(np.zeros((1, len(covariance))))[0], np.zeros(len(covariance))

    def log_integrand(z):
        return log_density(z @ root.T) - (z**2).sum(1) / 2

    mode = optimize.minimize(lambda z: -log_integrand(z[None])[0], np.zeros(size), tol=1e-3).x
    spread = np.linalg.cholesky(np.linalg.inv(-hessian(log_integrand, mode, np.full(size, 1e-3))))
    points, weights = _hermite(nodes)
    grid = np.indices((nodes,) * size).reshape(size, -1).T
    log_weights = np.log(weights / weights.sum())[grid].sum(1)
    # Most of a product grid lies in corners of no weight.
    grid, log_weights = grid[log_weights > -30], log_weights[log_weights > -30]
    x = points[grid]
    z = mode + x @ spread.T
    values = np.concatenate([log_integrand(part) for part in np.array_split(z, len(z) // 2000 + 1)])
    shares = values + log_weights + (x**2).sum(1) / 2
    return special.logsumexp(shares) + np.log(np.diag(spread)).sum(), root @ (special.softmax(shares) @ z)


def hessian(function, point, steps):
    """Central second differences of a function that takes a row for each point."""
    size, moves = len(point), np.diag(steps)
    first, second = np.triu_indices(size)
    corners = [point + a * moves[first] + b * moves[second] for a, b in itertools.product((1, -1), repeat=2)]
    values = np.reshape(function(np.concatenate(corners)), (4, -1))
    matrix = np.zeros((size, size))
    matrix[first, second] = matrix[second, first] = (
        [1, -1, -1, 1] @ values / (4 * steps[first] * steps[second])
    )
    return matrix


def weibull(gamma, t):
    return gamma["Intercept"] + np.log(gamma["shape"]) + (gamma["shape"] - 1) * np.log(t)


def exponential(gamma, t):
    return gamma["Intercept"]


def _log_hazards(gamma, count):
    return np.array([gamma[f"log_hazard[{k + 1}]"] for k in range(count)])


def piecewise(knots):
    return lambda gamma, t: _log_hazards(gamma, len(knots) + 1)[(t[:, None] > np.array(knots)).sum(1)]


def pspline(edges):
    """Cubic B-splines, with the first and last spacing repeated outwards."""
    below = [edges[0] - k * (edges[1] - edges[0]) for k in (3, 2, 1)]
    above = [edges[-1] + k * (edges[-1] - edges[-2]) for k in (1, 2, 3)]
    knots = np.array([*below, *edges, *above])
    return lambda gamma, t: interpolate.BSpline(knots, _log_hazards(gamma, len(edges) + 2), 3)(t)


def _all_but_first_b_spline(edges):
    knots = np.array([*[edges[0]] * 3, *edges, *[edges[-1]] * 3], float)
    return interpolate.BSpline(knots, np.eye(len(edges) + 2)[:, 1:], 3)


def bs(edges):
    """The columns of R's `bs()`, inside its boundary."""
    spline = _all_but_first_b_spline(edges)
    return [lambda at, k=k: spline(at.t)[:, k] for k in range(len(edges) + 1)]


def ns(edges):
    """The columns of R's `ns()`: B-splines rotated to have no curvature at the ends, and straight beyond."""
    spline = _all_but_first_b_spline(edges)
    rotation = np.linalg.qr(spline([edges[0], edges[-1]], nu=2).T, mode="complete")[0][:, 2:]

    def basis(t):
        inside = np.clip(t, edges[0], edges[-1])
        return (spline(inside) + spline(inside, nu=1) * (t - inside)[:, None]) @ rotation

    return [lambda at, k=k: basis(at.t)[:, k] for k in range(len(edges) - 1)]


def poly(times, degree):
    """The columns of R's `poly()`, by Gram-Schmidt over `times`."""
    found = []
    for power in range(degree + 1):
        rest = np.polynomial.Polynomial.basis(power)
        for earlier in found:
            rest = rest - (rest(times) @ earlier(times)) * earlier
        found.append(rest / np.linalg.norm(rest(times)))
    return [lambda at, column=column: column(at.t) for column in found[1:]]


def straight_lines():
    """The model that `cohorts.straight_lines` draws from."""
    line = {"Intercept": lambda at: 1.0, "t": lambda at: at.t}
    terms = {"x": lambda at, read: at.x, "value(y)": lambda at, read: read.value("y", at)}
    death = Event("stop", lambda person: person["dead"], weibull, terms)
    return Model({"y": Marker("y", line, line)}, {"death": death})
