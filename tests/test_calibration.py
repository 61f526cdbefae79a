"""A small run of simulation-based calibration. `python -m benchmarks.calibration` is the full one."""

import json
import subprocess
import sys
from pathlib import Path

DATA_SETS = 10
# Far below the benchmark's level, since any change to the sampler draws these ranks afresh.
LEVEL = 0.002


def test_true_parameters_rank_uniformly_among_the_draws(tmp_path):
    path = tmp_path / "ranks.json"
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.calibration", f"--data-sets={DATA_SETS}", f"--json={path}"],
        cwd=Path(__file__).resolve().parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    sections = json.loads(path.read_text())["sections"]
    quantities = [
        each for case in ("gaussian", "binary") for each in sections[case]["runs"]["quantities"].values()
    ]
    assert [len(each["ranks"]) for each in quantities] == [DATA_SETS] * 19
    assert min(each["p_value"] for each in quantities) > LEVEL / len(quantities), run.stdout
