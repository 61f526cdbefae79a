"""Time jmstate on the Weibull model of the PBC trial. Arguments: ANSWER COHORT SETTING

This runs in jmstate's own environment, which has neither jmjax nor pandas. jmstate has no default start
or optimiser: the start here is neutral, and the optimiser is the one in its README.
"""

import csv
import json
import math
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from jmstate import MultiStateJointModel
from jmstate.functions.base_hazards import Weibull
from jmstate.types import ModelData, ModelDesign, ModelParameters, PrecisionParameters
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

DEATH = (0, 1)
# Adam's rate and the model's options. The default stopping rule ends well short of the maximum here, so
# "careful" takes smaller steps, and all of the default budget of them.
SETTINGS = {"default": (0.1, {}), "careful": (0.02, {"tol": 0})}
# Adam takes steps of one size in every parameter, so age is given to it centred and in decades.
AGE_CENTRE, AGE_UNIT = 50, 10

Rows = list[dict[str, str]]


def read_rows(path: Path) -> Rows:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def model_data(visits: Rows, subjects: Rows) -> ModelData:
    histories = defaultdict(list)
    for visit in visits:
        histories[visit["id"]].append((float(visit["year"]), math.log(float(visit["bili"]))))
    padded = pad_sequence(
        [torch.tensor(histories[row["id"]]) for row in subjects], batch_first=True, padding_value=math.nan
    )
    covariates = [[(float(row["age"]) - AGE_CENTRE) / AGE_UNIT, row["drug"] == "placebo"] for row in subjects]
    paths = [[(0.0, 0)] + [(float(row["years"]), 1)] * (row["status"] == "dead") for row in subjects]
    # In single precision, rounding would put some deaths after their own end of follow-up.
    ends = torch.tensor([[float(row["years"])] for row in subjects], dtype=torch.float64)
    return ModelData(torch.tensor(covariates), padded[..., 0], padded[..., 1:], paths, ends)


def own_line(fixed: Tensor, covariates: Tensor, effects: Tensor) -> Tensor:
    return fixed + effects


def current_value(times: Tensor, line: Tensor) -> Tensor:
    return (line[..., :1] + line[..., 1:] * times).unsqueeze(-1)


def neutral_start() -> ModelParameters:
    return ModelParameters(
        torch.zeros(2),
        PrecisionParameters.from_covariance(torch.eye(2), "full"),
        PrecisionParameters.from_covariance(torch.eye(1), "spherical"),
        {DEATH: Weibull(0.1, 1.0)},
        {DEATH: torch.zeros(1)},
        {DEATH: torch.zeros(2)},
    )


def estimates(found: ModelParameters) -> dict[str, float]:
    """On jmjax's scale. jmstate's Weibull hazard is `k * lmda**k * t**(k - 1)`."""
    baseline, (age, placebo) = found.base_hazards[str(DEATH)], found.x_coefs[str(DEATH)]
    covariance = found.random_prec.covariance
    sd = covariance.diag().sqrt()
    values = {
        "bili/Intercept": found.fixed_effects[0],
        "bili/year": found.fixed_effects[1],
        "bili/sigma": found.noise_prec.covariance.sqrt(),
        "event/Intercept": baseline.k * baseline.log_lmda - age * AGE_CENTRE / AGE_UNIT,
        "event/shape": baseline.k,
        "event/age": age / AGE_UNIT,
        "event/drugplacebo": placebo,
        "event/value(bili)": found.link_coefs[str(DEATH)],
        "ranef/sd(bili:Intercept)": sd[0],
        "ranef/sd(bili:year)": sd[1],
        "ranef/cor(bili:Intercept,bili:year)": covariance[0, 1] / sd.prod(),
    }
    return {name: value.item() for name, value in values.items()}


def main(answer: str, cohort: str, setting: str) -> None:
    rate, options = SETTINGS[setting]
    torch.manual_seed(0)
    data = model_data(read_rows(Path(cohort, "visits.csv")), read_rows(Path(cohort, "subjects.csv")))
    parameters = neutral_start()
    optimiser = torch.optim.Adam(parameters.parameters(), lr=rate)
    start = time.perf_counter()
    design = ModelDesign(own_line, current_value, {DEATH: current_value})
    model = MultiStateJointModel(design, parameters, optimiser, verbose=False, **options)
    model.fit(data).compute_summary()
    seconds = time.perf_counter() - start
    steps = len(model.params_history_) - 1
    result = {
        "call_seconds": [seconds],
        "estimates": estimates(parameters),
        "log_likelihood": model.loglik_,
        "converged": setting == "careful" or steps < model.max_iter,
        "method": f"stochastic gradient; {steps} steps of Adam at rate {rate}",
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
