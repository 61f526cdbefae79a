"""The contributor's page adds a family, a baseline and an association, each in one file."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
USE = """
import jmjax as jm

visits, subjects = jm.datasets.pbc()
marker = jm.Marker("log(bili) ~ year + (0 + year | id)", family="logistic")
death = jm.Event("Surv(years, status == 'dead') ~ ahead(bili, by=2)", baseline="root")
jm.JointModel({"bili": marker}, {"death": death}, time="year").fit(visits, subjects).save("fit.jmjax")
fit = jm.load("fit.jmjax")
visits, subjects, _ = fit.simulate(subjects[["id"]], visit_times=[0, 1], follow_up=5, seed=0)
risks = fit.predict_risk(visits, subjects, landmark=0, times=5, level=None)["risk"]
print(risks.mean() - (subjects["status"] == "dead").mean(), *fit.parameters["death"], sep="|")
"""


def test_the_three_additions_fit_save_simulate_and_predict(tmp_path):
    shutil.copytree(ROOT / "jmjax", tmp_path / "jmjax")
    page = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', page, re.DOTALL | re.MULTILINE):
        with (tmp_path / name).open("a", encoding="utf-8") as file:
            file.write(code)
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    gap, *terms = done.stdout.strip().split("|")
    assert abs(float(gap)) < 0.08 and terms == ["Intercept", "rise", "ahead(bili, by=2)"]
