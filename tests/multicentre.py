"""Models with centres by brute force, sharing no code with jmjax.

The joint model is `y ~ t + (1 | id) + (1 | centre)`, with an exponential hazard in `x + value(y) +
(1 | centre)` and delayed entry. Every integral is a sum over an even grid.
"""

import numpy as np
from scipy import special, stats

SD_OWN, SD_MARKER, SD_HAZARD = "sd(y:Intercept)", "sd(y:Intercept|centre)", "sd(death:Intercept|centre)"
COR = "cor(y:Intercept|centre,death:Intercept|centre)"


def grid(count, reach=5.5):
    """Points for a standard normal, and their log weights."""
    points = np.linspace(-reach, reach, count)
    return points, special.log_softmax(-(points**2) / 2)


def centre_grid(parameters, count=41):
    """The marker's and the hazard's effect at each point, and its log weight."""
    (points, log_weights), own = grid(count), parameters["ranef"]
    first, second = np.repeat(points, count), np.tile(points, count)
    in_hazard = own[SD_HAZARD] * (own[COR] * first + np.sqrt(1 - own[COR] ** 2) * second)
    return np.array([own[SD_MARKER] * first, in_hazard]), np.add.outer(log_weights, log_weights).ravel()


class Person:
    """Each array has a row for each of the centre's effects, and a column for each of the subject's own."""

    def __init__(self, parameters, effects, x, count=45):
        self.y, self.death = parameters["y"], parameters["death"]
        points, self.log_weights = grid(count)
        self.level = self.y["Intercept"] + effects[0][:, None] + parameters["ranef"][SD_OWN] * points
        self.log_rate = self.death["Intercept"] + self.death["x"] * x + effects[1][:, None]
        self.log_rate = self.log_rate + self.death["value(y)"] * self.level
        self.rate, self.growth = np.exp(self.log_rate), self.death["value(y)"] * self.y["t"]

    def accrued(self, time):
        return self.rate * np.expm1(self.growth * time) / self.growth

    def log_visits(self, t, y):
        rest, sigma = y - self.y["t"] * t, self.y["sigma"]
        squares = rest @ rest - 2 * rest.sum() * self.level + len(t) * self.level**2
        return -squares / sigma**2 / 2 - len(t) * np.log(sigma * np.sqrt(2 * np.pi))

    def log_mean(self, logs):
        peak = logs.max(1, keepdims=True)
        return np.log(np.exp(logs - peak + self.log_weights).sum(1)) + peak[:, 0]


def by_centre(parameters, visits, subjects):
    """Each centre's log-likelihood, and the mean and covariance of its effects given the data."""
    (effects, log_weights), seen = centre_grid(parameters), visits[["id", "t", "y"]].to_numpy()
    totals = dict.fromkeys(sorted(set(subjects["centre"])), log_weights)
    for row in subjects.itertuples():
        person = Person(parameters, effects, row.x)
        logs = person.log_visits(*seen[seen[:, 0] == row.id, 1:].T) - person.accrued(row.stop)
        logs += row.dead * (person.log_rate + person.growth * row.stop)
        reaching = person.log_mean(-person.accrued(row.start)) if row.start else 0
        totals[row.centre] = totals[row.centre] + person.log_mean(logs) - reaching
    logs = np.array(list(totals.values()))
    shares = special.softmax(logs, 1)
    covariances = [np.cov(effects, aweights=own, ddof=0) for own in shares]
    return special.logsumexp(logs, 1), shares @ effects.T, np.array(covariances)


def risk(parameters, effects, log_weights, x, t, y, landmark, horizon):
    """Of a further subject, whose centre's effects have these weights."""
    person = Person(parameters, effects, x)
    alive = [
        special.logsumexp(log_weights + person.log_mean(person.log_visits(t, y) - person.accrued(time)))
        for time in (landmark, horizon)
    ]
    return 1 - np.exp(alive[1] - alive[0])


def lattice(side):
    """Each cell's neighbours."""
    cells = [(a, b) for a in range(side) for b in range(side)]
    return {
        k: [j for j, (c, d) in enumerate(cells) if abs(a - c) + abs(b - d) == 1]
        for k, (a, b) in enumerate(cells)
    }


def icar_root(neighbours):
    """Of the covariance of one connected map, with a column for each dimension that it has."""
    precision = np.diag([float(len(own)) for own in neighbours.values()])
    for region, own in neighbours.items():
        precision[region, own] = -1
    values, vectors = np.linalg.eigh(precision)
    root = vectors[:, 1:] / np.sqrt(values[1:])
    return root / np.sqrt(stats.gmean((root**2).sum(1)))


def poisson_over(root, intercept, events, exposure, draws=2**16):
    """The log-likelihood of constant hazards `exp(intercept + root @ z)`, and the mean of `root @ z`."""
    mode = np.zeros(root.shape[1])
    for _ in range(50):
        expected = exposure * np.exp(intercept + root @ mode)
        curvature = np.eye(len(mode)) + root.T * expected @ root
        mode += np.linalg.solve(curvature, root.T @ (events - expected) - mode).clip(-1, 1)
    spread = 1.05 * np.linalg.cholesky(np.linalg.inv(curvature))
    x = stats.norm.ppf(stats.qmc.Sobol(len(mode), rng=0).random(draws))
    z = mode + x @ spread.T
    rates = intercept + z @ root.T
    logs = rates @ events - np.exp(rates) @ exposure + ((x**2).sum(1) - (z**2).sum(1)) / 2
    return special.logsumexp(logs) - np.log(draws) + np.log(np.diag(spread)).sum(), special.softmax(
        logs
    ) @ z @ root.T
