"""Which forecaster a model's events need."""

from __future__ import annotations

from jaxtyping import Float

from jmjax.data.history import History
from jmjax.kernels.arrays import Array
from jmjax.kernels.systems import System
from jmjax.predict.belief import Belief
from jmjax.predict.paths import Parts, PathForecaster
from jmjax.predict.risk import RiskForecaster
from jmjax.predict.switching import SwitchingRisks
from jmjax.predict.switching_paths import SwitchingPaths
from jmjax.spec.processes import takes_hidden_path
from jmjax.spec.systems import of_first


def is_plain(system: System, history: History) -> bool:
    """Whether it can do without forward equations."""
    past = history.past
    return system.is_plain and not (
        past.switches and (past.hidden or takes_hidden_path(past.design.spec.events))
    )


def risk_forecaster(
    belief: Belief, history: History, times: Float[Array, "case time"]
) -> RiskForecaster | PathForecaster:
    """Of each event's chance of happening, once or more."""
    spec = belief.design.spec
    each = {name: of_first(spec.events, name) for name in spec.events}
    if all(is_plain(system, history) for system in each.values()):
        return (SwitchingRisks if history.past.switches else RiskForecaster)(belief, history, times)
    return path_forecaster(belief, history, times, [[own.event(name)] for name, own in each.items()])


def path_forecaster(
    belief: Belief, history: History, times: Float[Array, "case time"], parts: Parts, counts: bool = False
) -> PathForecaster:
    return (SwitchingPaths if history.past.switches else PathForecaster)(
        belief, history, times, parts, counts
    )
