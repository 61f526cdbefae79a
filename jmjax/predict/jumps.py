"""A Cox baseline's uncertainty, as terms that predictions draw along with the others."""

from __future__ import annotations

from dataclasses import fields, replace

import numpy as np
from jaxtyping import Float

from jmjax.data.design import Design
from jmjax.infer.estimate import Approximation
from jmjax.kernels.arrays import Array
from jmjax.kernels.baselines import Baseline
from jmjax.kernels.baselines.cox import Cox, UncertainCox
from jmjax.kernels.baselines.strata import unstratified, with_each


def with_jump_errors(
    design: Design, free: Float[Array, " free"], normal: Approximation | None
) -> tuple[Design, Float[Array, " wider"], Approximation | None]:
    """The same model with terms for its jumps' errors, which are zero at the estimate."""
    baselines: dict[str, Baseline] = {}
    rows = []
    for event in design.layout.events:
        if isinstance(each := unstratified(event.baseline), Cox):
            uncertain = UncertainCox(*(getattr(each, field.name) for field in fields(each)))
            baselines[event.name] = with_each(event.baseline, uncertain)
            rows.append(np.concatenate(each.errors))
    if not baselines or normal is None:
        return design, free, normal
    wider, errors = design.with_baselines(baselines), np.vstack(rows)
    added = np.zeros(wider.layout.size, bool)
    added[[k for e in wider.layout.events if e.name in baselines for k in wider.layout.baseline_of(e)]] = True
    placed = np.eye(len(added))[:, ~added]
    root = np.hstack([placed @ normal.root, np.zeros((len(added), len(errors)))])
    root[added] = np.hstack([errors[:, : len(free)] @ normal.root, errors[:, len(free) :]])
    return wider, placed @ free, replace(normal, mean=placed @ normal.mean, root=root)
