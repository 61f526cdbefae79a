"""How finely the likelihood is integrated, over the random effects and over time."""

from dataclasses import dataclass, replace

from jmjax.errors import ModelError
from jmjax.integrate.rules import MAX_HERMITE_SIZE, MAX_NODES, Rule, ladder
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.joint import JointKernel
from jmjax.spec.integration import MAX_TIME_NODES, Integration

GENEROUS_NODES = {1: 65, 2: 441, 3: 1000}


@dataclass(frozen=True)
class Accuracy:
    rule: Rule
    # Gauss-Legendre nodes in each piece of each event's time at risk, and the room compiled for them.
    time_nodes: tuple[int, ...]
    time_slots: tuple[int, ...]

    @classmethod
    def first(cls, kernel: JointKernel, wanted: Integration) -> "Accuracy":
        """Where refinement starts, or what the user fixed."""
        rule = ladder(kernel.dimension)[0]
        if wanted.method is not None and kernel.dimension:
            rule = Rule(
                wanted.method,
                wanted.nodes or {"sobol": 2048, "gauss_hermite": 7}[wanted.method],
                rule.dimension,
            )
            if rule.count > MAX_NODES or (rule.method == "gauss_hermite" and rule.size > MAX_HERMITE_SIZE):
                raise ModelError(
                    f"integration: {rule} is past the limits of {MAX_NODES:,} nodes in all and "
                    f"{MAX_HERMITE_SIZE} Gauss-Hermite nodes a dimension. Use fewer, or method='sobol'."
                )
            if rule.method == "sobol" and (rule.size & (rule.size - 1) or rule.size < 8 * rule.dimension):
                raise ModelError(
                    f"integration: sobol needs a power of two, of at least {8 * rule.dimension} nodes."
                )
        counts = tuple(wanted.time_nodes or hazard.first_time_nodes for hazard in kernel.hazards)
        return cls(rule, counts, counts)

    @classmethod
    def generous(cls, kernel: JointKernel, wanted: Integration) -> "Accuracy":
        """For use at any parameters, with no refinement to fall back on."""
        accuracy = cls.first(kernel, wanted)
        if wanted.method is None:
            rules = [
                rule
                for rule in ladder(kernel.dimension)
                if rule.count <= GENEROUS_NODES.get(rule.dimension, 4096)
            ]
            accuracy = replace(accuracy, rule=rules[-1])
        return accuracy if wanted.time_nodes else accuracy.finer_time() or accuracy

    def for_dimension(self, dimension: int) -> "Accuracy":
        """Other tables can change the dimension, as when a covariate stops being constant."""
        if dimension == self.rule.dimension:
            return self
        rules = ladder(dimension)
        return replace(self, rule=rules[min(2, len(rules) - 1)])

    def time_rules(self) -> tuple[TimeRule, ...]:
        return tuple(map(TimeRule.gauss, self.time_nodes, self.time_slots))

    def finer_rule(self) -> "Accuracy | None":
        finer = [rule for rule in ladder(self.rule.dimension) if rule.count > self.rule.count]
        return replace(self, rule=finer[0]) if finer else None

    def coarser_time(self) -> "Accuracy":
        """A check on the time rule that runs on the same compiled kernel."""
        return replace(self, time_nodes=tuple(3 * count // 4 for count in self.time_nodes))

    def finer_time(self) -> "Accuracy | None":
        counts = tuple(min(2 * count, MAX_TIME_NODES) for count in self.time_nodes)
        return replace(self, time_nodes=counts, time_slots=counts) if counts != self.time_nodes else None
