"""Mixtures by brute force: SciPy's density of two random effects, summed over a fine grid. No jmjax code."""

import itertools
import re
from dataclasses import dataclass

import numpy as np
import oracle
from scipy import special, stats

EFFECTS = ("y:Intercept", "y:t")
# Even in a hyperbolic sine, so that it is fine in the middle and reaches a t's tails.
STEPS = np.linspace(-6, 6, 221)


def of_label(parameters, label):
    """The terms of one class or group, under their plain names."""
    own = re.escape(f"[{label}]")
    return {
        part: {re.sub(own, "", term): x for term, x in terms.items()} for part, terms in parameters.items()
    }


@dataclass
class Points:
    """Values of the effects under one class's parameters, with their prior log weights."""

    subject: oracle.Subject
    b: np.ndarray
    log_weights: np.ndarray


def points(options, parameters, person, visits, landmark=None):
    """For each class. With a landmark, the subject is followed up to it."""
    model, count = oracle.straight_lines(), options.get("classes", 1)
    model.events["death"].start = "start"
    if landmark is not None:
        person, visits = person | {"stop": landmark, "dead": 0}, visits[visits["t"] <= landmark]
    each = [of_label(of_label(parameters, f"class {k + 1}"), f"x {person['x']}") for k in range(count)]
    odds = [own["class"]["Intercept"] + own["class"].get("x", 0) * person["x"] for own in each[:-1]]
    log_shares = special.log_softmax([*odds, 0.0])
    shifts = np.array([[own["ranef"].get(f"shift({name})", 0) for name in EFFECTS] for own in each])
    for own, log_share, mean in zip(each, log_shares, shifts - np.exp(log_shares) @ shifts, strict=True):
        subject = oracle.Subject(model, own, person, visits[visits["id"] == person["id"]])
        b, log_weights = _grid(options.get("distribution"), model, own)
        yield Points(subject, b + mean, log_weights + log_share)


def _grid(distribution, model, parameters):
    if distribution == "mass_points":
        return np.zeros((1, 2)), np.zeros(1)
    covariance, terms = model.covariance(parameters), parameters["ranef"]
    sd, steps = np.sqrt(np.diag(covariance)) / 2, np.array(list(itertools.product(STEPS, STEPS)))
    b, log_areas = sd * np.sinh(steps), np.log(sd * np.cosh(steps) * (STEPS[1] - STEPS[0])).sum(1)
    if distribution == "student_t":
        density = stats.multivariate_t(shape=covariance, df=terms["df"]).logpdf(b)
    elif distribution == "skew_normal":
        skew = np.array([terms[f"skew({name})"] for name in EFFECTS])
        whole, moved = covariance + np.outer(skew, skew), b + np.sqrt(2 / np.pi) * skew
        slant = np.linalg.solve(whole, skew)
        density = np.log(2) + stats.multivariate_normal(cov=whole).logpdf(moved)
        density += stats.norm.logcdf(moved @ slant / np.sqrt(1 - skew @ slant))
    else:
        density = stats.multivariate_normal(cov=covariance).logpdf(b)
    kept = density + log_areas > -30
    return b[kept], (density + log_areas)[kept]


@np.errstate(over="ignore")
def log_joint(each):
    return [own.log_weights + own.subject.log_conditional(own.b) for own in each]


@np.errstate(over="ignore")
def log_likelihood(each):
    reaching = [own.log_weights + oracle._log_survival(own.b, own.subject.before_entry) for own in each]
    return special.logsumexp(np.concatenate(log_joint(each))) - special.logsumexp(np.concatenate(reaching))


def posterior(each):
    """The weights of each class's points."""
    logs = log_joint(each)
    return [np.exp(own - special.logsumexp(np.concatenate(logs))) for own in logs]


@np.errstate(over="ignore")
def risk(each, weights, start, stop):
    alive = (oracle._log_survival(own.b, [own.subject._exposure("death", start, stop)]) for own in each)
    return 1 - sum(share @ np.exp(own) for share, own in zip(weights, alive, strict=True))


def trajectory(each, weights, time):
    lines = (own.b + [own.subject.parameters["y"][term] for term in ("Intercept", "t")] for own in each)
    return sum(share @ line @ [1, time] for share, line in zip(weights, lines, strict=True))
