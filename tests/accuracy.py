"""Accuracy metrics from their definitions, by loops and pairs, sharing no code with the package.

`cause` is 0 for censored, 1 for the event and more for a competing one. `count` is how many times each
subject is counted, so that differencing by it gives their influence.
"""

import numpy as np
from scipy.optimize import minimize, root
from scipy.special import expit, logit


def followed(time, cause, count, until):
    """The reverse Kaplan-Meier curve just before each of `until`."""
    chance = np.ones(len(until))
    for moment in np.unique(time[cause == 0]):
        leaving = count[(time == moment) & (cause == 0)].sum()
        chance[until > moment] *= 1 - leaving / (leaving + count[time > moment].sum())
    return chance


def weigh(time, cause, count, horizon):
    known = (cause > 0) | (time >= horizon)
    weights = np.zeros(len(time))
    weights[known] = count[known] / followed(time, cause, count, np.minimum(time, horizon)[known])
    return weights, (cause == 1) & (time <= horizon)


def aalen_johansen(time, cause, count, horizon):
    free, risk = 1.0, 0.0
    for moment in np.unique(time[time <= horizon]):
        at_risk = count[time >= moment].sum()
        risk += free * count[(time == moment) & (cause == 1)].sum() / at_risk
        free *= 1 - count[(time == moment) & (cause > 0)].sum() / at_risk
    return risk


def brier(time, cause, count, horizon, risk):
    weights, case = weigh(time, cause, count, horizon)
    return weights @ (case - risk) ** 2 / count.sum()


def logistic(columns, case, weights):
    def score(beta):
        return columns @ (weights * (case - expit(beta @ columns)))

    return root(score, np.zeros(len(columns)), tol=1e-13).x


def spline(x, knots):
    """Harrell's restricted cubic spline."""
    a, b, c = (np.clip(x - knot, 0, None) ** 3 for knot in knots)
    k1, k2, k3 = knots
    return np.stack([x**0, x, (a - b * (k3 - k1) / (k3 - k2) + c * (k2 - k1) / (k3 - k2)) / (k3 - k1) ** 2])


def metrics(time, cause, landmark, times, risks, count=None):
    count = np.ones(len(time)) if count is None else count
    horizon, risk = times[-1], risks[-1]
    weights, case = weigh(time, cause, count, horizon)
    above = (risk[:, None] > risk) + (risk[:, None] == risk) / 2
    pairs = np.outer(weights * case, weights * ~case)
    outlasts = (time > time[:, None]) | ((time == time[:, None]) & (cause == 0))
    competed = (cause > 1) & (time <= time[:, None])
    ordered = (weights * case)[:, None] * (outlasts * np.outer(weights / count, count) + competed * weights)
    path = [0, *(brier(time, cause, count, *at) for at in zip(times, risks, strict=True))]
    seen, x = aalen_johansen(time, cause, count, horizon), logit(risk)
    basis = spline(x, np.quantile(x, [0.1, 0.5, 0.9]))
    return {
        "auc": (pairs * above).sum() / pairs.sum(),
        "concordance": (ordered * above).sum() / ordered.sum(),
        "brier": path[-1],
        "integrated_brier": np.trapezoid(path, [landmark, *times]) / (horizon - landmark),
        "scaled_brier": 1 - path[-1] / (seen * (1 - seen)),
        "calibration_slope": logistic(basis[:2], case, weights)[1],
        "calibration_index": np.abs(expit(logistic(basis, case, weights) @ basis) - risk).mean(),
        "observed_expected": seen / np.average(risk, weights=count),
    }


def cox_risks(columns, time, cause, times, new=None):
    """Cause 1's incidence from a Breslow model for each cause, on `columns[cause - 1]`."""
    moments = np.unique(time[(cause > 0) & (time <= times[-1])])
    at_risk, jumps = time >= moments[:, None], []
    for k, (x, ahead) in enumerate(zip(columns, new or columns, strict=True), 1):
        events = (time == moments[:, None]) & (cause == k)
        x, ahead = ((table - x.mean(0)) / x.std(0) for table in (x, ahead))

        def loss(beta, x=x, events=events):
            return events.sum(1) @ np.log(at_risk @ np.exp(x @ beta)) - events.sum(0) @ x @ beta

        beta = minimize(loss, np.zeros(x.shape[1]), jac="3-point", tol=1e-9).x
        jumps.append(np.outer(events.sum(1) / (at_risk @ np.exp(x @ beta)), np.exp(ahead @ beta)))
    total = sum(jumps)
    gained = np.exp(total - total.cumsum(0)) * (1 - np.exp(-total)) * jumps[0] / total
    return np.array([gained[moments <= until].sum(0) for until in times])
