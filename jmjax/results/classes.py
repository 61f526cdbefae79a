"""Latent classes: who is in which, and how well they are told apart."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from jaxtyping import Float

from jmjax.data.design import Dataset, Design, apply
from jmjax.data.history import read_history
from jmjax.data.mixture_layout import class_labels
from jmjax.errors import ModelError
from jmjax.infer.estimate import Classified
from jmjax.kernels.arrays import Array
from jmjax.results import labels
from jmjax.spec.latent import CLASS_PART
from jmjax.spec.parts import refuse_unknown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jmjax.results.base import Result


def count_classes(design: Design) -> int:
    latent = design.spec.latent
    if latent is None or design.spec.classes == 1:
        raise ModelError("This model has no latent classes. Give JointModel classes=2 or more.")
    return latent.classes


class Classes(abc.ABC):
    design: Design

    @abc.abstractmethod
    def _subject_means(self, dataset: Dataset | None) -> tuple[Array, Float[Array, "subject b+class"]]:
        """Ids, and the posterior means of the effects and of any class indicators. None is those fitted."""

    def _applied(self, visits: Any, subjects: Any, tables: Any) -> Dataset | None:
        given = (visits, subjects, tables)
        return apply(self.design, *given) if any(table is not None for table in given) else None

    def _classified(self, dataset: Dataset | None) -> Classified:
        return Classified.of(self._subject_means(dataset)[1][:, -count_classes(self.design) :])

    def class_probabilities(
        self,
        visits: Any = None,
        subjects: Any = None,
        *,
        tables: Any = None,
        landmark: Any = None,
        **extra: Any,
    ) -> pd.DataFrame:
        """A row a subject: `id`, the likeliest `class`, and the chance of `class 1`, `class 2` and so on.

        They are given all of a subject's visits and outcomes. With no tables, it is of the fitted subjects.

        Args:
            landmark: as in `predict_risk`. The probabilities are then given the history up to it, the tables
                need hold no outcomes, and there is a `landmark` column.
        """
        refuse_unknown("class_probabilities", extra, ["visits", "subjects", "tables", "landmark"])
        count, when = count_classes(self.design), {}
        if landmark is None:
            ids, means = self._subject_means(self._applied(visits, subjects, tables))
        else:
            history = read_history(self.design, visits, subjects, landmark, tables)
            (ids, means), when = self._subject_means(history.past), {"landmark": history.landmark}
        chances = means[:, -count:].clip(0, 1)
        columns = dict(zip(class_labels(count), chances.T, strict=True))
        return pd.DataFrame({self.design.spec.id: ids, **when, CLASS_PART: chances.argmax(1) + 1, **columns})

    def class_summary(
        self, visits: Any = None, subjects: Any = None, *, tables: Any = None, **extra: Any
    ) -> pd.DataFrame:
        """A row a class: `class, share, subjects`, and those subjects' mean probability of each class.

        `share` is the mean probability over all subjects, and `subjects` counts those for whom it is the
        likeliest. The tables are as in `class_probabilities`.
        """
        refuse_unknown("class_summary", extra, ["visits", "subjects", "tables"])
        return summary_of(self._classified(self._applied(visits, subjects, tables)))

    @property
    def entropy(self) -> float:
        """Relative entropy of the fitted subjects' classes: 1 if all are certain, 0 if none is likelier."""
        return self._classified(None).entropy

    def plot_classes(self, visits: Any = None, subjects: Any = None, **options: Any) -> "Figure":
        """Each class's mean trajectories and risks: `mean_trajectory` and `mean_risk` with `by="class"`."""
        from jmjax.plots.population import mean_risk, mean_trajectory

        names = ["visits", "subjects", "tables", "times", "at", "level"]
        refuse_unknown("plot_classes", {k: v for k, v in options.items() if k not in names}, names)
        count_classes(self.design)
        result, spec, sections = cast("Result", self), self.design.spec, []
        if spec.markers:
            table = result.mean_trajectory(visits, subjects, by=CLASS_PART, naive=False, **options)
            scales = labels.scales(self.design, None)
            sections.append(mean_trajectory(table[table["curve"] == "joint"], labels.clock(spec), scales))
        if spec.events:
            table = result.mean_risk(visits, subjects, by=CLASS_PART, **options)
            sections.append(mean_risk(table, labels.clock(spec)))
        return labels.draw(*sections)


def summary_of(found: Classified) -> pd.DataFrame:
    counts = found.sums.sum(1).round()
    means = found.sums / np.where(counts > 0, counts, np.nan)[:, None]
    return pd.DataFrame(
        {
            CLASS_PART: np.arange(len(counts)) + 1,
            "share": found.sums.sum(0) / counts.sum(),
            "subjects": counts.astype(int),
            **dict(zip(class_labels(len(counts)), means.T, strict=True)),
        }
    )


def describe(found: Classified) -> Iterator[str]:
    table = summary_of(found)
    for k, (share, count) in enumerate(zip(table["share"], table["subjects"], strict=True)):
        sure = f", with a mean probability of {found.sums[k, k] / count:.2f}" if count else ""
        yield f"  Class {k + 1}: {share:.1%} of subjects; likeliest for {count:,}{sure}"
    yield f"  Entropy {found.entropy:.3f}"
