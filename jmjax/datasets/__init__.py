"""Example data. README.md in this folder gives its source and licence."""

from __future__ import annotations

from importlib.resources import files

import pandas as pd

__all__ = ["pbc"]


def pbc() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The Mayo Clinic trial in primary biliary cirrhosis, as `(visits, subjects)` joined on `id`.

    `visits` has 1,945 rows: `year` since entry; the markers `bili` (mg/dl), `albumin` (g/dl), `alk_phos`
    (U/l), `ast` (U/ml), `platelet` (thousands/µl), `protime` (s) and `chol` (mg/dl); the 0/1 signs
    `ascites`, `hepato` and `spiders`; `edema` (0, 0.5, 1) and `stage` (1 to 4). Some values are missing.

    `subjects` has 312 rows: `years` of follow-up, `status` at its end (alive, dead, transplant), `drug`
    (penicillamine, placebo), `age` at entry in years and `sex` (f, m).

    Murtaugh et al. (1994), Hepatology 20:126, by way of `pbcseq` in the R package survival (LGPL >= 2).
    """
    return _bundled_table("pbc_visits.csv"), _bundled_table("pbc_subjects.csv")


def _bundled_table(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(name).open("rb") as file:
        return pd.read_csv(file)
