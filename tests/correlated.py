"""Correlated errors as one dense normal for each subject, in NumPy and SciPy alone."""

import itertools

import numpy as np
import pandas as pd
from scipy import stats


def process(kind, terms, s, t):
    s, t, sd, reach = np.asarray(s)[:, None], np.asarray(t), terms.get("serial_sd"), terms.get("serial_range")
    if kind == "ar1":
        return sd**2 * np.exp(-abs(s - t) / reach)
    if kind == "brownian":
        return sd**2 * np.minimum(s, t)
    if kind == "iou":
        # Taylor, Cumberland and Sy's form, whose alpha is 1 / range and whose sigma is sd / range.
        a = 1 / reach
        bracket = 2 * a * np.minimum(s, t) + np.exp(-a * s) + np.exp(-a * t) - 1 - np.exp(-a * abs(s - t))
        return (sd * a) ** 2 / (2 * a**3) * bracket
    return np.zeros((len(s), len(t)))


def linear(terms, rows):
    columns = {"Intercept": np.ones(len(rows)), "t": rows["t"], "x": rows["x"]}
    return sum(terms.get(name, 0.0) * np.asarray(values) for name, values in columns.items())


def effects(parameters):
    """Their markers and terms, and their covariance."""
    own = parameters.get("ranef", {})
    labels = [term[3:-1] for term in own if term.startswith("sd(")]
    correlation, sd = np.eye(len(labels)), np.array([own[f"sd({label})"] for label in labels])
    for (i, a), (j, b) in itertools.combinations(enumerate(labels), 2):
        correlation[i, j] = correlation[j, i] = own.get(f"cor({a},{b})", 0.0)
    return [label.split(":") for label in labels], correlation * sd * sd[:, None]


def stacked(visits, names):
    rows = [visits.assign(marker=name, y=visits[name], visit=np.arange(len(visits))) for name in names]
    return pd.concat(rows, ignore_index=True).dropna(subset="y").reset_index(drop=True)


def moments(kinds, parameters, rows):
    """The rows' mean, their effects' columns, and the covariances of their processes and of their noise."""
    size, marker, visit = len(rows), rows["marker"].to_numpy(), rows["visit"].to_numpy()
    mean, sigma, serial, correlation = np.zeros(size), np.zeros(size), np.zeros((size, size)), np.eye(size)
    for name, kind in kinds.items():
        own, terms = marker == name, parameters[name]
        mean[own] = linear(terms, rows[own])
        sigma[own] = (
            terms["sigma"] if "sigma" in terms else np.exp(linear(parameters[f"{name}.sigma"], rows[own]))
        )
        serial[np.ix_(own, own)] = process(kind, terms, rows["t"][own], rows["t"][own])
    for term, value in parameters.get("residual", {}).items():
        a, b = term[4:-1].split(",")
        pair = np.outer(marker == a, marker == b) & (visit[:, None] == visit)
        correlation += value * (pair | pair.T)
    columns = [(marker == name) * linear({term: 1.0}, rows) for name, term in effects(parameters)[0]]
    return mean, np.reshape(columns, (len(columns), size)).T, serial, correlation * sigma * sigma[:, None]


def marginal(kinds, parameters, rows):
    """The mean, and the covariances of the true trajectories and of the noise."""
    mean, z, serial, noise = moments(kinds, parameters, rows)
    return mean, z @ effects(parameters)[1] @ z.T + serial, noise


def log_likelihood(kinds, parameters, visits):
    rows = stacked(visits, kinds)
    mean, true, noise = marginal(kinds, parameters, rows)
    return stats.multivariate_normal.logpdf(rows["y"], mean, true + noise) if len(rows) else 0.0


def predicted(kinds, parameters, visits, name, times):
    """The mean and variance of the true trajectory, and the variance of a measurement's noise."""
    seen = stacked(visits, kinds)
    new = pd.DataFrame(
        {"t": times, "x": visits["x"].iloc[0], "marker": name, "visit": -1 - np.arange(len(times))}
    )
    mean, true, noise = marginal(kinds, parameters, pd.concat([seen, new], ignore_index=True))
    n = len(seen)
    gain = np.linalg.solve((true + noise)[:n, :n], true[:n, n:]).T
    spread = np.diag(true[n:, n:] - gain @ true[:n, n:])
    return mean[n:] + gain @ (seen["y"] - mean[:n]), spread, np.diag(noise)[n:]


def residuals(kinds, parameters, visits):
    rows = stacked(visits, kinds)
    mean, true, noise = marginal(kinds, parameters, rows)
    precision = np.linalg.inv(true + noise)
    solved = precision @ (rows["y"] - mean)
    return rows.assign(fitted=mean + true @ solved, standardised=solved / np.sqrt(np.diag(precision)))


def joint_log_likelihood(kind, knots, parameters, visits, subject, draws=2**16, shared=True):
    """One marker `y`, whose value is in a Weibull hazard. With `knots`, its predictor has the process.

    A Gaussian marker is conditioned on. Any other is Poisson, and is sampled where its log counts point.
    """
    terms, event, (labels, between) = parameters["y"], parameters["death"], effects(parameters)
    edges = np.unique(np.clip([0, *(knots or ()), subject["stop"]], 0, subject["stop"]))
    nodes, weights = np.polynomial.legendre.leggauss(12)
    times = np.append(edges[:-1] + np.outer(nodes + 1, np.diff(edges)) / 2, subject["stop"])
    rows = pd.DataFrame({"t": np.append(visits["t"], times), "x": subject["x"]})
    z, n = np.array([linear({term: 1.0}, rows) for _, term in labels]).T, len(visits)
    root = z @ np.linalg.cholesky(between)
    if knots:
        hats = np.array([np.interp(rows["t"], knots, one) for one in np.eye(len(knots))]).T
        hats[n:] *= shared
        values, vectors = np.linalg.eigh(process(kind, terms, *[np.subtract(knots, knots[0])] * 2))
        root = np.hstack([root, hats @ vectors * np.sqrt(values.clip(0))])
    mean, y, size = linear(terms, rows), visits["y"].to_numpy(), root.shape[1]
    centre, spread, evidence = np.zeros(size), np.eye(size), 0.0
    if "sigma" in terms and n:
        errors = terms["sigma"] ** 2 * np.eye(n) + process(
            not knots and kind, terms, visits["t"], visits["t"]
        )
        whole = root[:n] @ root[:n].T + errors
        gain, evidence = (
            np.linalg.solve(whole, root[:n]).T,
            stats.multivariate_normal.logpdf(y, mean[:n], whole),
        )
        centre, spread = gain @ (y - mean[:n]), np.linalg.cholesky(np.eye(size) - gain @ root[:n])
    elif n:
        weighted = root[:n].T * (y + 0.5)
        variance = np.linalg.inv(np.eye(size) + weighted @ root[:n])
        centre, spread = (
            variance @ weighted @ (np.log(y + 0.5) - mean[:n]),
            1.5 * np.linalg.cholesky(variance),
        )
    points = stats.norm.ppf(stats.qmc.Sobol(size, rng=1).random(draws))
    drawn = centre + points @ spread.T
    value = mean + drawn @ root.T
    log_hazard = np.log(event["shape"] * times ** (event["shape"] - 1)) + event["Intercept"]
    log_hazard = log_hazard + event["value(y)"] * value[:, n:]
    total = (
        subject["status"] * log_hazard[:, -1]
        - np.exp(log_hazard[:, :-1]) @ np.outer(weights, np.diff(edges) / 2).ravel()
    )
    if "sigma" not in terms:
        total += stats.poisson.logpmf(y, np.exp(value[:, :n])).sum(1)
        total += (points**2 - drawn**2).sum(1) / 2 + np.linalg.slogdet(spread)[1]
    return evidence + np.log(np.exp(total).mean())
