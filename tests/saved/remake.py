"""Write the folder of the present format: `PYTHONPATH=tests python tests/saved/remake.py`.

Run it only until that format is released. From then on its files stand for those that users hold.
"""

from pathlib import Path

import jmjax as jm
from jmjax.results.storage.archive import VERSION

FOLDER = Path(__file__).with_name(f"format-{VERSION}")


def model(marker="year + (year | id)", hazard="value(bili)", **arguments):
    death = jm.Event(f"Surv(years, status == 'dead') ~ age + {hazard}", "weibull")
    return jm.JointModel(
        {"bili": jm.Marker(f"log(bili) ~ {marker}")}, {"death": death}, time="year", **arguments
    )


MODELS = {
    "fit": model(hazard="drug", classes=2, membership="~ sex", covariance_by="class"),
    "skewed": model("year + (1 | id)", distribution="skew_normal"),
    "centres": model("year + (1 | id)", "value(bili) + (1 | centre)"),
    "states": model("year + (1 | id)", "drug", latent_states=2),
    "lesions": model("year + (1 | id) + (1 | id:period)", "sum(value(bili))"),
    "posterior": model("year + (1 | id)", distribution="student_t"),
}


def main():
    visits, subjects = jm.datasets.pbc()
    # Made up, to have something to group by.
    visits["period"], subjects["centre"] = visits["year"] // 5, subjects["id"] // 20
    few = {"visits": visits.query("id in (2, 4, 7)"), "subjects": subjects.query("id in (2, 4, 7)")}
    FOLDER.mkdir(exist_ok=True)
    for name, table in few.items():
        table.to_csv(FOLDER / f"{name}.csv", index=False)
    for name, each in MODELS.items():
        sampled = name == "posterior"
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
