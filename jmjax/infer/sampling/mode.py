"""The posterior's mode and curvature in the sampler's coordinates, on the marginal likelihood."""

from __future__ import annotations

from dataclasses import replace

from jmjax.infer.centres.checking import check_centres
from jmjax.infer.centres.likelihood import marginal_likelihood
from jmjax.infer.chart import PriorChart
from jmjax.infer.many_starts import begin
from jmjax.infer.maximum_likelihood import SHIFT_TOLERANCE
from jmjax.infer.refinement import Refinement
from jmjax.infer.search import ROUGH, Search
from jmjax.infer.start import Start
from jmjax.infer.unseen import check_unseen
from jmjax.integrate.accuracy import Accuracy
from jmjax.integrate.rules import Rule
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

STEPS = 200
# Only differences in the log-likelihood shape a posterior, so its level may be this far off.
LEVEL_TOLERANCE = 0.5
# Criteria report the level. Sampling error falls too slowly to ask as much of it.
CRITERION_TOLERANCE, SAMPLED_CRITERION_TOLERANCE = 0.05, 0.1


def find_mode(
    start: Start, chart: PriorChart, progress: Progress, marginal: bool, level: bool = False
) -> Search:
    """A search left near the mode, with the rules refined that the answer will rest on.

    That is always the rule in time. The rule over the effects counts if the `marginal` likelihood is
    wanted, or for delayed entry's divisor; otherwise it only shapes the sampler's coordinates. With `level`,
    the log-likelihood's value must be right too.
    """
    likelihood = marginal_likelihood(start.dataset, progress)
    accuracy, wanted = Accuracy.first(likelihood.kernel, Integration()), Integration()
    if not (marginal or likelihood.has_divisors or likelihood.kernel.switches):
        wanted = replace(wanted, method="gauss_hermite")
        if accuracy.rule.sampled or accuracy.rule.method == "even":
            accuracy = accuracy.with_rule(Rule.first(accuracy.rule.dimension, 0))
    search = Search(start, likelihood, accuracy, chart)
    progress.begin("compiling and starting")
    begin(search)
    progress.begin("finding the mode")
    search.evaluate()
    search.climb(ROUGH, STEPS)
    progress.begin("checking the integration")
    for_criteria = SAMPLED_CRITERION_TOLERANCE if accuracy.rule.sampled else CRITERION_TOLERANCE
    tolerance = for_criteria if level else LEVEL_TOLERANCE
    tolerance *= max(likelihood.subjects / 2000, 1)
    refinement = Refinement(search, SHIFT_TOLERANCE, tolerance, ROUGH)
    for found in refinement.finish(refinement.run(wanted)[1]):
        if found.accuracy.rule.sampled:
            search.use(found.accuracy)
    if marginal:
        check_centres(search, SHIFT_TOLERANCE, tolerance, ROUGH, newton=False)
    _, finer = check_unseen(search, SHIFT_TOLERANCE, tolerance)
    return find_mode(replace(start, dataset=finer), chart, progress, marginal, level) if finer else search
