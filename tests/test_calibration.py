"""A small run of simulation-based calibration. `python -m benchmarks.calibration` is the full one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

DATA_SETS = 10
# Far below the benchmark's level, since any change to the sampler draws these ranks afresh.
LEVEL = 0.002


@pytest.mark.optimised
def test_true_parameters_rank_uniformly_among_the_draws(tmp_path):
    path = tmp_path / "ranks.json"
    # `test_sampling.py` checks a binary marker's posterior against brute force, which is sharper than this.
    options = ["--only=gaussian", f"--data-sets={DATA_SETS}", f"--json={path}"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.calibration", *options],
        cwd=Path(__file__).resolve().parents[1],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    quantities = json.loads(path.read_text())["sections"]["gaussian"]["runs"]["quantities"].values()
    assert [len(each["ranks"]) for each in quantities] == [DATA_SETS] * 11
    assert min(each["p_value"] for each in quantities) > LEVEL / len(quantities), run.stdout
