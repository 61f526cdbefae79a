"""Predictions by brute force: many draws of every random effect, and small steps in time. No jmjax code."""

import numpy as np
import oracle
from scipy import optimize, special, stats

DRAWS, STEPS = 2**15, 160


class Forecast:
    """One subject at a landmark. The tables are cut there, so nothing later can be read."""

    def __init__(self, model, parameters, person, visits, landmark):
        person, self.model, self.landmark = dict(person), model, landmark
        events = {}
        for name, event in model.events.items():
            had = bool(event.happened(person)) and person[event.stop] <= landmark
            person[f"{name} stop"] = person[event.stop] if had else landmark
            person[f"{name} start"] = min(person[event.start], landmark) if event.start else 0.0
            events[name] = oracle.Event(
                f"{name} stop",
                lambda _, had=had: had,
                event.baseline,
                event.terms,
                f"{name} start",
                event.terminal,
            )
        cut = oracle.Model(model.markers, events, model.origin, model.kinks)
        own = visits[(visits["id"] == person["id"]) & (visits["t"] <= landmark)].sort_values("t")
        self.subject = oracle.Subject(cut, parameters, person, own)
        self.b, self.weights = self._draw(model.covariance(parameters))

    def _draw(self, covariance):
        size = len(covariance)
        if size == 0:
            return np.zeros((1, 0)), np.ones(1)
        root = np.linalg.cholesky(covariance + 1e-14 * np.eye(size))

        def log_density(z):
            return self.subject.log_conditional(z @ root.T) - (z**2).sum(1) / 2

        mode = optimize.minimize(lambda z: -log_density(z[None])[0], np.zeros(size), tol=1e-3).x
        spread = np.linalg.cholesky(np.linalg.inv(-oracle.hessian(log_density, mode, np.full(size, 1e-3))))
        x = stats.logistic.ppf(stats.qmc.Halton(size, rng=1).random(DRAWS), scale=0.7)
        z = mode + x @ spread.T
        return z @ root.T, special.softmax(log_density(z) - stats.logistic.logpdf(x, scale=0.7).sum(1))

    def risks(self, time):
        """Each event's cumulative incidence at each draw. Steps are even in a root of time."""
        inner = np.linspace(self.landmark**0.25, time**0.25, STEPS + 1)[1:-1] ** 4
        edges = np.union1d(inner, self.subject.edges(self.landmark, time))
        middle, gained = (edges[1:] + edges[:-1]) / 2, {}
        for name in self.model.events:
            rows = self.subject._log_hazard(name, middle)
            gained[name] = np.exp(rows[0] + self.b @ rows[1:]) * np.diff(edges)
        risks = {}
        for name in gained:
            total = sum(
                h for other, h in gained.items() if other == name or self.model.events[other].terminal
            )
            alive = np.exp(total - total.cumsum(1))
            risks[name] = (alive * -np.expm1(-total) * gained[name] / total).sum(1)
        return risks

    def marker(self, name, time):
        """The mean of a measurement, at each draw."""
        marker = self.model.markers[name]
        at = oracle.At(self.subject.person, self.subject.visits, [time], at_visits=True)
        rows = self.subject.read.value(name, at)
        predictor = (rows[0] + self.b @ rows[1:])[:, 0] + marker.offset(at)
        return {"gaussian": np.array, "bernoulli": special.expit, "poisson": np.exp}[marker.family](predictor)

    def share_below(self, values, bound):
        return self.weights @ (values <= bound)
