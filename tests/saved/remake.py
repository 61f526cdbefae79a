"""Write the folder of the present format: `PYTHONPATH=tests python tests/saved/remake.py`.

Run it only until that format is released. From then on its files stand for those that users hold.
"""

from pathlib import Path

import jmjax as jm
from jmjax.results.storage.archive import VERSION

FOLDER = Path(__file__).with_name(f"format-{VERSION}")


def model(markers, reads, baseline="weibull", scale="hazard", **arguments):
    death = jm.Event(f"Surv(years, status == 'dead') ~ age + {reads}", baseline, scale=scale)
    return jm.JointModel(markers, {"death": death}, time="year", **arguments)


MODELS = {
    "fit": model(
        {
            "bili": jm.Marker("log(bili) ~ value(liver)", lower_limit=0.5),
            "albumin": jm.Marker("albumin ~ value(liver)", link="ispline"),
            "stage": jm.Marker("stage ~ value(liver)", "ordinal", nonproportional="~ sex"),
            "gone": jm.Marker("missing(chol) ~ value(liver)", "bernoulli"),
            "chol": jm.Marker("chol ~ value(liver)", "gamma"),
        },
        "value(liver)",
        traits={"liver": jm.Trait("~ year + sex + (1 | id)")},
    ),
    "series": model(
        {
            "bili": jm.Marker("log(bili) ~ year + (0 + fpca(year, 2) | id)"),
            "albumin": jm.Marker("albumin ~ year + (1 | id)", serial="brownian"),
        },
        "value(bili)",
        residual_correlation=True,
    ),
    "curve": model(
        {
            "albumin": jm.Marker(
                "albumin ~ base * exp(-rate * year)",
                formulas={"base": "~ (1 | id)", "rate": "~ sex"},
                links={"base": "log"},
            )
        },
        "value(albumin.base)",
        "royston_parmar",
        "aft",
    ),
    "posterior": model(
        {"albumin": jm.Marker("albumin ~ year + (1 | id)", "student_t", formulas={"sigma": "~ sex"})},
        "value(albumin)",
        priors={"albumin.sigma": {"sex[T.m]": "Normal(0, 1)"}},
    ),
}


def main():
    visits, subjects = jm.datasets.pbc()
    few = {"visits": visits.query("id in (2, 4, 7)"), "subjects": subjects.query("id in (2, 4, 7)")}
    FOLDER.mkdir(exist_ok=True)
    for name, table in few.items():
        table.to_csv(FOLDER / f"{name}.csv", index=False)
    for name, each in MODELS.items():
        sampled = name == "posterior"
        result = each.sample(visits, subjects, draws=300, seed=0) if sampled else each.fit(visits, subjects)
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
