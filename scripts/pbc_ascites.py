"""Write the subjects of configs/pbc_ascites.toml: the PBC trial's, with bounds on when ascites began."""

from pathlib import Path

import jmjax as jm

visits, subjects = jm.datasets.pbc()
subjects = subjects[["id", "years", "status", "age"]].merge(jm.onset(visits, "ascites == 1", time="year"))

if __name__ == "__main__":
    subjects.to_csv(Path(__file__).parents[1] / "configs" / "pbc_ascites_subjects.csv", index=False)
