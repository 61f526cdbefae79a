"""Write the folder of the present format: `PYTHONPATH=tests python tests/saved/remake.py`.

Run it only until that format is released. From then on its files stand for those that users hold.
"""

from pathlib import Path
from unittest.mock import patch

import jmjax as jm
from jmjax.infer import estimate
from jmjax.results.storage.archive import VERSION

FOLDER = Path(__file__).with_name(f"format-{VERSION}")


def model(markers, **arguments):
    lines = {name: jm.Marker(f"log({name}) ~ year + (year | id)") for name in markers}
    death = jm.Event("Surv(years, status == 'dead') ~ age + value(bili)", "weibull")
    return jm.JointModel(lines, {"death": death}, time="year", **arguments)


MODELS = {
    "fit": model(["bili"]),
    "wide": model(["albumin", "bili", "ast"], covariance="factor", rank=2),
    "posterior": model(["bili"]),
}


def main():
    visits, subjects = jm.datasets.pbc()
    few = {"visits": visits.query("id in (2, 4, 7)"), "subjects": subjects.query("id in (2, 4, 7)")}
    FOLDER.mkdir(exist_ok=True)
    for name, table in few.items():
        table.to_csv(FOLDER / f"{name}.csv", index=False)
    for name, each in MODELS.items():
        sampled = name == "posterior"
        # One is kept as a model with many terms is, without their file's size.
        with patch.object(estimate, "MOST_KEPT_TERMS", 0 if name == "wide" else 1000):
            result = each.sample(visits, subjects, seed=0) if sampled else each.fit(visits, subjects)
        answers = {"summary": result.summary()}
        if sampled:
            answers["hazard_ratios"] = result.hazard_ratios("sd")
        else:
            answers["effects"] = result.random_effects(**few)
        result.save(FOLDER / f"{name}.jmjax")
        for kind, table in answers.items():
            table.to_csv(FOLDER / f"{name}_{kind}.csv", index=False)


if __name__ == "__main__":
    main()
