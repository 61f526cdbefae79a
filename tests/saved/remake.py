"""Write the folder of the present format: `PYTHONPATH=tests python tests/saved/remake.py`.

Run it only until that format is released. From then on its files stand for those that users hold.
"""

from pathlib import Path

import histories

from jmjax.results.storage.archive import VERSION

FOLDER = Path(__file__).with_name(f"format-{VERSION}")
PRIORS = {"transplant.cure": {"scale(age)": "Normal(0, 2)"}, "ranef": {"sd(bili:Intercept)": "HalfNormal(2)"}}
MODELS = {
    "fit": histories.recurrent(),
    "multistate": histories.multistate(),
    "stepped": histories.stepped(),
    "posterior": histories.cured(priors=PRIORS),
}


def main():
    visits, subjects, tables = histories.pbc()
    few = {name: table.query("id in (2, 4, 7)") for name, table in tables.items()}
    few |= {"visits": visits.query("id in (2, 4, 7)"), "subjects": subjects.query("id in (2, 4, 7)")}
    FOLDER.mkdir(exist_ok=True)
    for name in ("visits", "subjects", "flares"):
        few[name].to_csv(FOLDER / f"{name}.csv", index=False)
    for name, model in MODELS.items():
        given = histories.arguments(model, visits, subjects, tables)
        result = (
            model.sample(**given, method="laplace", draws=200, seed=0)
            if name == "posterior"
            else model.fit(**given)
        )
        given = histories.arguments(model, few["visits"], few["subjects"], few)
        answers = {
            "summary": result.summary(),
            "hazard_ratios": result.hazard_ratios("sd"),
        }
        # These read the horizon of cure, and the jumps' errors.
        if name in ("posterior", "stepped"):
            answers["risks"] = result.predict_risk(**given, landmark=1, times=[5, 9], draws=8192)
        else:
            answers["effects"] = result.random_effects(**given)
        result.save(FOLDER / f"{name}.jmjax")
        for kind, table in answers.items():
            table.to_csv(FOLDER / f"{name}_{kind}.csv", index=False)


if __name__ == "__main__":
    main()
