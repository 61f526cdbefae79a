"""Markers' densities and a grid over two random effects, in SciPy and sharing no code with the package."""

import numpy as np
from scipy import interpolate, special, stats

CHANCE = {"logit": special.expit, "probit": special.ndtr, "cloglog": lambda x: -np.expm1(-np.exp(x))}


def ordinal(place, location, cuts, link="logit"):
    """`place` counts the categories from 0."""
    above = [1.0, *(CHANCE[link](location - cut) for cut in cuts), 0.0]
    return above[place] - above[place + 1]


def continuation(place, location, cuts, link="logit"):
    onward = [*(CHANCE[link](location - cut) for cut in cuts), 0.0]
    return np.prod([np.ones_like(location), *onward[:place]], 0) * (1 - onward[place])


def beta_link(ends, first, second):
    """The link and its slope."""
    width = ends[1] - ends[0]
    law = stats.beta(first, second, ends[0] - 0.02 * width, 1.04 * width)
    whole = law.cdf(ends[1]) - law.cdf(ends[0])
    return lambda y: (law.cdf(y) - law.cdf(ends[0])) / whole, lambda y: law.pdf(y) / whole


def spline_link(ends, knots, slopes):
    slope = interpolate.BSpline([ends[0]] * 3 + list(knots) + [ends[1]] * 3, [1, *slopes], 2)
    area = slope.antiderivative()
    return lambda y: area(y) / area(ends[1]), lambda y: slope(y) / area(ends[1])


def limited(y, location, sigma, lower=-np.inf, upper=np.inf, link=(lambda y: y, lambda y: 1.0)):
    law = stats.norm(location, sigma)
    if y <= lower or y >= upper:
        return law.cdf(link[0](lower)) if y <= lower else law.sf(link[0](upper))
    return law.pdf(link[0](y)) * link[1](y)


def grid(first_sd, second_sd, correlation, size=161):
    """The two effects at each point, and its weight."""
    line = np.linspace(-7, 7, size)
    x, z = (axis.ravel() for axis in np.meshgrid(line, line))
    weights = np.exp(-(x**2 + z**2) / 2)
    second = second_sd * (correlation * x + np.sqrt(1 - correlation**2) * z)
    return first_sd * x, second, weights / weights.sum()


def outcome(log_hazard, time, happened):
    nodes, weights = np.polynomial.legendre.leggauss(20)
    total = sum(w * np.exp(log_hazard(time * (x + 1) / 2)) for x, w in zip(nodes, weights, strict=True))
    return np.exp(happened * log_hazard(time) - total * time / 2)
