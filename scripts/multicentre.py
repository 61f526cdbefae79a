"""Write the tables of configs/multicentre.toml: a simulated trial in 120 centres, which lie in 36 regions."""

from pathlib import Path

import numpy as np
import pandas as pd

from jmjax.cli.config import read_config

CONFIGS = Path(__file__).parents[1] / "configs"
SUBJECTS, CENTRES, REGIONS = 900, 120, 36
TRUTH = {
    "y": {"Intercept": 0.5, "year": 0.15, "year:treated": -0.08, "sigma": 0.35},
    "death": {"Intercept": -3.2, "shape": 1.2, "treated": -0.3, "value(y)": 0.6},
    "ranef": {
        "sd(y:Intercept)": 0.8,
        "sd(y:year)": 0.15,
        "cor(y:Intercept,y:year)": 0.3,
        "sd(y:Intercept|centre)": 0.4,
        "sd(death:Intercept|centre)": 0.5,
        "cor(y:Intercept|centre,death:Intercept|centre)": 0.3,
    },
}

if __name__ == "__main__":
    random = np.random.default_rng(0)
    # A few centres recruit many, and most recruit few.
    others = random.choice(CENTRES, SUBJECTS - CENTRES, p=random.dirichlet(np.full(CENTRES, 1.5)))
    centre = np.sort(np.append(np.arange(CENTRES), others))
    plan = {
        "centre": centre + 1,
        "region": centre * REGIONS // CENTRES + 1,
        "treated": np.arange(SUBJECTS) % 2,
    }
    model = read_config(CONFIGS / "multicentre.toml").model
    visits, subjects, _ = model.simulate(
        TRUTH, pd.DataFrame(plan), visit_times=[0, 1, 2, 4, 6], follow_up=8, dropout=0.03, seed=1
    )
    visits.round(2).to_csv(CONFIGS / "multicentre_visits.csv", index=False, float_format="%g")
    # Rounding must not put a death at time 0.
    subjects["years"] = np.ceil(1000 * subjects["years"]) / 1000
    subjects = subjects[["id", *plan, "years", "dead"]]
    subjects.to_csv(CONFIGS / "multicentre_subjects.csv", index=False, float_format="%g")
