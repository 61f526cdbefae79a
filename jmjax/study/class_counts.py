"""One model under each number of latent classes."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jmjax.data.mixture_layout import class_labels
from jmjax.errors import FitError, ModelError
from jmjax.model import JointModel
from jmjax.spec.latent import MAX_CLASSES, Latent
from jmjax.spec.parts import as_list, check_whole


def compare_classes(
    model: JointModel, visits: Any = None, subjects: Any = None, *, classes: Any = None, **options: Any
) -> pd.DataFrame:
    """A row for each number of classes, with its criteria, its entropy and each class's share of subjects.

    The columns are `classes, log_likelihood, degrees_of_freedom, aic, bic, icl, entropy`, the shares, and
    `problem`, which says why a fit failed. `icl` is BIC plus a cost for uncertain classes.

    Args:
        classes: the numbers to try. By default, from 1 up to the model's own.
        options: as in `fit`.
    """
    if not isinstance(model, JointModel) or (latent := model.spec.latent) is None or model.spec.classes == 1:
        raise ModelError("compare_classes needs a JointModel with classes=2 or more.")
    counts = range(1, latent.classes + 1) if classes is None else as_list(classes) or [classes]
    variants, rows = {}, []
    for count in (check_whole("Each of classes=", count, 1, MAX_CLASSES) for count in counts):
        variants[count] = copy.copy(model)
        own = Latent.read(count, latent.membership, latent.distribution, latent.covariance_by)
        variants[count].spec = replace(model.spec, latent=own)
    for count, variant in variants.items():
        try:
            fit = variant.fit(visits, subjects, **options)
        except FitError as error:
            rows.append({"classes": count, "problem": str(error)})
            continue
        entropy, shares = (fit.entropy, fit.class_summary()["share"]) if count > 1 else (np.nan, [1.0])
        doubt = 2 * (1 - entropy) * fit.counts.subjects * np.log(count) if count > 1 else 0.0
        rows.append(
            {name: getattr(fit, name) for name in ("log_likelihood", "degrees_of_freedom", "aic", "bic")}
            | {"classes": count, "icl": fit.bic + doubt, "entropy": entropy, "problem": ""}
            | dict(zip(class_labels(count), shares, strict=True))
        )
    figures = ["log_likelihood", "degrees_of_freedom", "aic", "bic", "icl", "entropy"]
    return pd.DataFrame(rows, columns=["classes", *figures, *class_labels(max(variants)), "problem"])
