"""Columns that formulas compare with text, and the categories that they had at fitting."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from jmjax.data.cohort import Cohort
from jmjax.data.expressions import MAX_LEVELS, check_compared_text
from jmjax.data.tables import Categories, refuse
from jmjax.runtime import collectives
from jmjax.spec.model import ModelSpec


def check_texts(spec: ModelSpec, cohort: Cohort, fitting: bool) -> None:
    for formula in spec.formulas.values():
        for expression in (formula.response, *formula.factors()):
            check_compared_text(expression, cohort, fitting)


def compared_categories(spec: ModelSpec, cohort: Cohort) -> dict[str, tuple[str, ...]]:
    """Not of a column with so many that they could name subjects."""
    sides = [factor for _, factor in spec.factors()] + [m.parsed.response for m in spec.markers.values()]
    nodes = (node for side in sides for node in side.walk() if any(below.is_text for below in node.arguments))
    found, subjects = {}, collectives.total(len(cohort.ids))
    for name in sorted({name for node in nodes for name in node.columns()}):
        values = cohort.by_subject.get(name, cohort.by_visit.get(name))
        if isinstance(values, Categories) and len(values.levels) <= min(MAX_LEVELS, subjects // 2):
            found[name] = tuple(map(str, values.levels))
    return found


def check_categories(compared: Mapping[str, tuple[str, ...]], cohort: Cohort) -> None:
    """A comparison would take a new category, or a misspelt one, for "any other"."""
    for name, known in compared.items():
        by_visit = name in cohort.by_visit
        values = (cohort.by_visit if by_visit else cohort.by_subject)[name]
        if not isinstance(values, Categories):
            continue
        unseen = np.array([str(level) not in known for level in values.levels] + [False])[values.codes]
        if unseen.any():
            refuse(
                f"{cohort.source[name]}: {name!r} has a category unseen at fitting, "
                f"{values.levels[values.codes[unseen][0]]!r},",
                cohort.ids_at(unseen) if by_visit else cohort.ids[unseen],
                f"Recode it as one of {', '.join(map(repr, known[:20]))}.",
            )
