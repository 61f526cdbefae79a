"""Each centre's effects, as a table."""

from __future__ import annotations

from statistics import NormalDist

import numpy as np
import pandas as pd

from jmjax.data.design import Design
from jmjax.errors import ModelError
from jmjax.results.tables import check_level


def centre_table(design: Design, level: float) -> pd.DataFrame:
    check_level(level)
    if not design.spec.centre:
        raise ModelError("This model has no effects above the subject. Write (1 | centre) in a formula.")
    if (found := design.centres) is None:
        raise ModelError(
            "This result has learnt nothing of the centres: it failed, or is of the prior alone."
        )
    parts, terms = zip(*design.layout.effects[design.layout.centre_effects], strict=True)
    estimate, error = found.mean.ravel(), found.std_errors.ravel()
    reach = NormalDist().inv_cdf((1 + level) / 2) * error
    return pd.DataFrame(
        {
            "centre": np.repeat(found.labels, len(terms)),
            "subjects": np.repeat(found.subjects, len(terms)),
            "part": np.tile(parts, len(found.labels)),
            "term": np.tile(terms, len(found.labels)),
            "estimate": estimate,
            "std_error": error,
            "lower": estimate - reach,
            "upper": estimate + reach,
        }
    )
