"""How finely the likelihood is integrated, over the random effects and over time."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from jmjax.errors import ModelError
from jmjax.integrate.rules import MAX_HERMITE_SIZE, MAX_NODES, Rule
from jmjax.kernels.extremes import has_extremes
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import JointKernel
from jmjax.spec.integration import MAX_TIME_NODES, Integration

GENEROUS_SIZES = {1: 65, 2: 25, 3: 13, 4: 9, 5: 6}
NONLINEAR_SIZES = {1: 101, 2: 45}
SWITCHING_SIZES = (15, 3, 3)
SUBJECT_POINTS = 2048
_time_rule = functools.lru_cache(maxsize=64)(TimeRule.gauss)


@dataclass(frozen=True)
class Accuracy:
    rule: Rule
    # Gauss-Legendre nodes in each piece of each event's time at risk, and the room compiled for them.
    time_nodes: tuple[int, ...]
    time_slots: tuple[int, ...]
    # Over any centres' effects: 0 is Laplace's approximation, and then come ever finer rules.
    centre_level: int = 0

    @classmethod
    def first(cls, kernel: JointKernel, wanted: Integration, subjects: int = 0) -> "Accuracy":
        """Where refinement starts, or what the user fixed."""
        # A frailty is nearer to normal than a sparse marker's effect, so it takes one more to need sampling.
        rule = Rule.first(kernel.dimension, max(kernel.marker_dimension, kernel.frailties - 1))
        if (kernel.dimension, kernel.marker_dimension) == (2, 1):
            # A non-Gaussian marker's one effect needs many nodes, and the other axis seldom does.
            rule = Rule("principal", 2, (5, 3))
        if kernel.is_nonlinear and kernel.dimension > 1:
            rule = Rule.for_curves(kernel.dimension, subjects)
        if kernel.switches and kernel.dimension:
            rule = _across_states(kernel.dimension)
        elif has_extremes(kernel.hazards) and kernel.dimension > 1:
            # A grid converges slowly on a corner.
            rule = Rule.first_sampled(kernel.dimension)
        elif kernel.leads_with_stable and not rule.sampled:
            rule = Rule.even(kernel.dimension)
        if wanted.method is not None and kernel.dimension:
            rule = _fixed_rule(kernel.dimension, wanted)
        counts = tuple(wanted.time_nodes or hazard.first_time_nodes for hazard in kernel.hazards)
        return cls(rule, counts, counts)

    @classmethod
    def generous(cls, kernel: JointKernel, wanted: Integration) -> "Accuracy":
        """For use at any parameters, with no refinement to fall back on."""
        is_even = cls.first(kernel, wanted).rule.method == "even"
        if wanted.method is None:
            size = (NONLINEAR_SIZES if kernel.is_nonlinear else GENEROUS_SIZES).get(kernel.dimension)
            wanted = replace(wanted, method="gauss_hermite" if size else "sobol", nodes=size or 8192)
        accuracy = cls.first(kernel, wanted)
        accuracy = accuracy.with_rule(Rule.even(kernel.dimension, generous=True)) if is_even else accuracy
        return accuracy if wanted.time_nodes else accuracy.finer_time() or accuracy

    def for_kernel(self, kernel: JointKernel) -> "Accuracy":
        """Other tables can change the dimension, as when a covariate stops being constant."""
        if kernel.dimension == self.rule.dimension:
            return self
        return replace(self, rule=Accuracy.generous(kernel, Integration()).rule)

    def time_rules(self) -> tuple[TimeRule, ...]:
        return tuple(map(_time_rule, self.time_nodes, self.time_slots))

    def with_rule(self, rule: Rule) -> "Accuracy":
        return replace(self, rule=rule)

    def with_points(self, count: int) -> "Accuracy":
        return self.with_rule(replace(self.rule, sizes=(count,)))

    def for_subjects(self) -> "Accuracy":
        """Enough for each subject's own effects or scores. Only the log-likelihood's sum needs more."""
        # The finest rule over the centres only confirms the one before.
        own = replace(self, centre_level=self.centre_level - 1) if self.centre_level > 1 else self
        is_refined = own.rule.sampled and own.rule.method != "sobol"
        return own.with_points(min(own.rule.count, SUBJECT_POINTS)) if is_refined else own

    def coarser_time(self) -> "Accuracy":
        """A check on the time rule that runs on the same compiled kernel."""
        return replace(self, time_nodes=tuple(max(3 * count // 4, 1) for count in self.time_nodes))

    def finer_time(self) -> "Accuracy | None":
        counts = tuple(min(2 * count, MAX_TIME_NODES) for count in self.time_nodes)
        return replace(self, time_nodes=counts, time_slots=counts) if counts != self.time_nodes else None


def _across_states(dimension: int) -> Rule:
    """Its first axis must cover a mode for each latent state."""
    if dimension > len(SWITCHING_SIZES):
        return Rule.first_sampled(dimension)
    return Rule("principal" if dimension > 1 else "gauss_hermite", dimension, SWITCHING_SIZES[:dimension])


def _fixed_rule(dimension: int, wanted: Integration) -> Rule:
    if wanted.method == "sobol":
        rule = Rule("sobol", dimension, (wanted.nodes or 2048,))
        if rule.count & (rule.count - 1) or rule.count < 8 * rule.dimension:
            raise ModelError(
                f"integration: sobol needs a power of two, of at least {8 * rule.dimension} nodes."
            )
    else:
        rule = Rule("gauss_hermite", dimension, (wanted.nodes or 7,))
    if rule.count > MAX_NODES or (rule.method != "sobol" and rule.sizes[0] > MAX_HERMITE_SIZE):
        raise ModelError(
            f"integration: {rule} is past the limits of {MAX_NODES:,} nodes in all and "
            f"{MAX_HERMITE_SIZE} Gauss-Hermite nodes a dimension. Use fewer, or method='sobol'."
        )
    return rule
