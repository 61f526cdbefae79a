"""The likelihood of any event process by brute force, sharing no code with jmjax.

Given the random effects, a complete history has the density of a counting process: its intensities at its
events, times the chance of nothing else. Times that were not seen are integrated over, history by history.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import oracle
from scipy import special, stats


@dataclass
class Process:
    """`rows` gives a subject's `(start, stop, flag)`, and `between` their `(lower, upper)` instead of a flag.

    `terms` and `cure` map names to functions of a `Moment`. `baseline` is a log hazard, or under `aft` a law.
    """

    rows: Callable
    baseline: Callable
    terms: dict = field(default_factory=dict)
    between: Callable | None = None
    terminal: bool = True
    recurrent: bool = False
    transition: tuple | None = None
    reset: bool = False
    time_offset: str | None = None
    strata: str | None = None
    frailty: str | None = None
    aft: bool = False
    cure: dict | None = None
    promotion: bool = False
    # Past this time, whoever is not cured has had the event.
    tail: float = np.inf
    # Where the baseline is not smooth, on its own clock.
    knots: tuple = ()
    shared: dict = field(default_factory=dict)


@dataclass
class Model(oracle.Model):
    processes: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)
    first_state: Callable = lambda person: "healthy"

    @property
    def effects(self):
        return [*super().effects, *(f"{name}:Intercept" for name, p in self.processes.items() if p.frailty)]

    def subjects(self, parameters, visits, subjects):
        return [
            Subject(self, parameters, person, visits[visits["id"] == person["id"]].sort_values("t"))
            for person in subjects.to_dict("records")
        ]


def once(stop, flag, start=None):
    return lambda person: [(person[start] if start else 0.0, person[stop], flag(person))]


def rows_of(table, flag):
    return lambda person: [(row["start"], row["stop"], flag(row)) for row in person[table]]


def interval(lower, upper):
    return lambda person: (np.nan_to_num(person[lower]), person[upper])


class Moment:
    """Times `t` within one smooth piece, which holds `inside`. Readings are (draw of b, time)."""

    def __init__(self, subject, history, b, t, inside):
        self.subject, self.history, self.b, self.t, self.inside = subject, history, b, t, inside

    def __getattr__(self, column):
        """A column of a further table holds on its row, and the first row's before that."""
        person = self.subject.person
        for rows in (person[table] for table in self.subject.model.tables):
            if rows and column in rows[0]:
                return next((row for row in rows if self.inside <= row["stop"]), rows[-1])[column]
        return getattr(oracle.At(person, self.subject.visits, [self.inside]), column)

    def count(self, name):
        return sum(time < self.inside for time, which in self.history if which == name)

    def ranef(self, label):
        return self.b[:, [self.subject.model.effects.index(label)]]

    def value(self, name):
        marker, beta = self.subject.model.markers[name], self.subject.parameters[name]
        fixed = sum(beta[term] * column(self) for term, column in marker.fixed.items())
        return fixed + sum(
            self.ranef(f"{name}:{term}") * column(self) for term, column in marker.random.items()
        )

    def coef(self, name, term):
        return self.subject.parameters[name][term] + self.ranef(f"{name}:{term}")

    def log_frailty(self, name):
        b = self.ranef(f"{name}:Intercept")
        if self.subject.model.processes[name].frailty == "normal":
            return b
        sd = self.subject.parameters["ranef"][f"sd({name}:Intercept)"]
        below, above = (
            inverse(sd**-2, special.ndtr(-abs(b) / sd))
            for inverse in (special.gammaincinv, special.gammainccinv)
        )
        return np.log(np.where(b < 0, below, above) * sd**2)


class Subject(oracle.Subject):
    """A history is a list of `(time, process)`."""

    def __init__(self, model, parameters, person, visits):
        own = {name: rows[rows["id"] == person["id"]] for name, rows in model.tables.items()}
        own = {name: rows.sort_values("stop").to_dict("records") for name, rows in own.items()}
        super().__init__(model, parameters, person | own, visits)
        self.rows = {name: process.rows(self.person) for name, process in model.processes.items()}
        self.entry = min((row[0] for rows in self.rows.values() for row in rows), default=model.origin)
        self.first_state = model.first_state(self.person)
        ends = [row[end] for rows in own.values() for row in rows for end in ("start", "stop")]
        ends += [end for rows in self.rows.values() for row in rows for end in row[:2]]
        self.kinks = np.unique([model.origin, *model.kinks, *self.visits["t"], *ends])

    def log_conditional(self, b):
        possible = [weight + self._log_history(b, history) for weight, history in self._histories()]
        return super().log_conditional(b) + special.logsumexp(possible, axis=0)

    def log_reaching_entry(self, nodes):
        if self.entry <= self.model.origin:
            return 0.0
        return self._integrate(lambda b: self._log_history(b, [], until=self.entry), nodes)[0]

    def _integrate(self, log_density, nodes):
        """One effect is summed on an even grid in one call, because a call may go through many histories."""
        if len(self.model.effects) != 1:
            return super()._integrate(log_density, nodes)
        z = np.linspace(-7.5, 7.5, 3 * nodes)
        values = log_density(
            z[:, None] * np.sqrt(self.model.covariance(self.parameters))
        ) + stats.norm.logpdf(z)
        return special.logsumexp(values) + np.log(z[1] - z[0]), None

    def _histories(self):
        """Every way in which things may have happened, with its log weight in the integral."""
        flagged = [(stop, name) for name, rows in self.rows.items() for _, stop, flag in rows if flag]
        ways = [(0.0, [])]
        for name, process in self.model.processes.items():
            if process.between:
                ways = [way for earlier in ways for way in self._placings(name, *earlier)]
        for weight, placed in ways:
            history = self._in_order(flagged + placed)
            # Each placed event must have been possible, and each flagged time must be some event's.
            if set(placed) <= set(history) and {time for time, _ in flagged} <= {time for time, _ in history}:
                yield weight, history

    def _placings(self, name, weight, placed):
        process = self.model.processes[name]
        (lower, upper), (start, end, _) = process.between(self.person), self.rows[name][0]
        if lower == upper:
            yield weight, [*placed, (upper, name)]
            return
        if np.isnan(upper):
            yield weight, placed
        lower = max(lower, start, *(time for time, _ in placed if process.transition))
        upper = np.fmin(upper, end)
        if upper <= lower:
            return
        others = self.model.processes.values()
        bends = [knot for other in others for knot in other.knots]
        bends += [end - knot for other in others if other.reset for knot in other.knots]
        bends += [edge for other in others if other.between for edge in other.between(self.person)]
        bends += [time + knot for time, _ in placed for knot in process.knots]
        edges = np.unique([lower, upper, *(t for t in (*self.kinks, *bends) if lower < t < upper)])
        # Nodes crowd at both ends, where a hazard on either clock may have a pole.
        x, weights = oracle.gauss_legendre(np.array([0.0, 1.0]), 16)
        share, weights = special.betainc(4, 4, x), weights * 140 * (x * (1 - x)) ** 3
        for left, right in itertools.pairwise(edges):
            for time, size in zip(left + share * (right - left), weights * (right - left), strict=True):
                yield weight + np.log(size), [*placed, (time, name)]

    def _in_order(self, flagged):
        history = []
        for time, name in sorted(flagged):
            if self._is_open(name, history, time):
                history.append((time, name))
        return history

    def _is_open(self, name, history, t):
        process, state = self.model.processes[name], self.first_state
        for time, earlier in history:
            other = self.model.processes[earlier]
            if time < t and (
                other.terminal or (earlier == name and not (other.recurrent or other.transition))
            ):
                return False
            if time < t and other.transition:
                state = other.transition[1]
        return not process.transition or state == process.transition[0]

    def _is_watched(self, name, t):
        """Before entry, that is whatever would have kept them out of the cohort, or out of their state."""
        process = self.model.processes[name]
        if t < self.entry:
            return process.terminal or bool(process.transition)
        return any(start < t <= stop for start, stop, _ in self.rows[name])

    def _zero(self, name, history, t):
        """When the baseline's clock read 0."""
        process = self.model.processes[name]
        if not process.reset:
            return -self.person[process.time_offset] if process.time_offset else 0.0
        if process.transition:
            moves = [time for time, other in history if self.model.processes[other].transition]
            return max([self.model.origin, *(time for time in moves if time < t)])
        return max([self.rows[name][0][0], *(time for time, other in history if other == name and time < t)])

    def _coefficients(self, name):
        process, own = self.model.processes[name], dict(self.parameters[name])
        if process.strata:
            level = f"[{self.person[process.strata]}]"
            own |= {term.removesuffix(level): value for term, value in own.items() if term.endswith(level)}
        return own | {term: self.parameters[owner][term] for term, owner in process.shared.items()}

    def _predictor(self, name, gamma, at):
        process = self.model.processes[name]
        total = np.zeros((len(at.b), len(at.t))) + (at.log_frailty(name) if process.frailty else 0)
        return total + sum(gamma[term] * column(at) for term, column in process.terms.items())

    def _log_history(self, b, history, until=np.inf):
        return sum(self._log_process(name, b, history, until) for name in self.rows if self.rows[name])

    def _pieces(self, name, history, until):
        process = self.model.processes[name]
        edges = np.union1d(self.kinks, [time for time, _ in history])
        for left, right in itertools.pairwise(edges[(edges >= self.model.origin) & (edges <= until)]):
            zero = self._zero(name, history, (left + right) / 2)
            cuts = [zero + knot for knot in process.knots if left < zero + knot < right]
            for start, stop in itertools.pairwise([left, *cuts, right]):
                if start >= zero:
                    yield start, stop, zero

    def _log_process(self, name, b, history, until):
        process, gamma = self.model.processes[name], self._coefficients(name)
        total, accrued, aged, last_zero = np.zeros(len(b)), 0.0, 0.0, None
        for start, stop, zero in self._pieces(name, history, until):
            middle = (start + stop) / 2
            at_risk = self._is_watched(name, middle) and self._is_open(name, history, middle)
            if not (at_risk or process.aft or process.cure):
                continue
            if zero != last_zero:
                accrued, aged, last_zero = 0.0, 0.0, zero
            # Even in a high root of the clock, in which a pole at 0 is smooth. The piece's end comes last.
            root, weights = oracle.gauss_legendre(np.array([start - zero, stop - zero]) ** (1 / 6), 20)
            clock, weights = np.append(root**6, stop - zero), 6 * root**5 * weights
            at = Moment(self, history, b, zero + clock, middle)
            eta = self._predictor(name, gamma, at)
            if process.aft:
                log_speed, law, before = -eta - gamma["Intercept"], process.baseline(gamma), aged
                aged = before + np.exp(log_speed[:, :-1]) @ weights
                gained = law.logsf(before) - law.logsf(aged)
                log_hazard = law.logpdf(aged) - law.logsf(aged) + log_speed[:, -1]
            else:
                log_hazards = eta + process.baseline(gamma, clock)
                gained, log_hazard = np.exp(log_hazards[:, :-1]) @ weights, log_hazards[:, -1]
            if process.cure and not (process.recurrent and at.count(name)):
                before, accrued = accrued, accrued + gained + (np.inf if stop > process.tail else 0)
                (earlier, _), (later, log_share) = (self._with_cure(name, at, h) for h in (before, accrued))
                gained, log_hazard = earlier - later, log_hazard + log_share
            if at_risk:
                total = total - gained + (log_hazard if (stop, name) in history else 0)
        return total

    def _with_cure(self, name, at, accrued):
        """The log of survival, and of its hazard as a share of that of someone who is not cured."""
        process, own = self.model.processes[name], self.parameters[f"{name}.cure"]
        c = np.ravel(sum(own[term] * column(at) for term, column in process.cure.items()))
        if process.promotion:
            return -np.exp(-c) * (1 - np.exp(-accrued)), -c - accrued
        uncured = special.log_expit(-c) - accrued
        survival = np.logaddexp(special.log_expit(c), uncured)
        return survival, uncured - survival


def gompertz(gamma, t):
    return gamma["Intercept"] + gamma["rate"] * t


def weibull_law(gamma):
    return stats.weibull_min(gamma["shape"])


def loglogistic_law(gamma):
    return stats.fisk(gamma["shape"])


def lognormal_law(gamma):
    return stats.lognorm(1 / gamma["shape"])


def gompertz_law(gamma):
    return stats.gompertz(1 / gamma["rate"], scale=1 / gamma["rate"])
