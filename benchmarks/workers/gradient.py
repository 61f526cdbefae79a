"""Time one gradient of jmjax's log-likelihood, and its compilation. Arguments: ANSWER JOB COHORT"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from jmjax import JointModel
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

# The rule that the prototype was timed with.
RULE = Integration("gauss_hermite", nodes=5, time_nodes=15)
RULE_NODES = 25
MIN_GRADIENTS = 5
MIN_SECONDS = 0.5


def main(answer: str, job_file: str, cohort: str) -> None:
    job = json.loads(Path(job_file).read_text())
    visits, subjects = (pd.read_csv(Path(cohort, name)) for name in ("visits.csv", "subjects.csv"))
    likelihood = Likelihood(
        freeze(JointModel.from_dict(job["model"]).spec, visits, subjects), Progress(False)
    )
    accuracy = Accuracy.first(likelihood.kernel, RULE)
    if accuracy.rule.count != RULE_NODES:
        sys.exit(f"The rule has {accuracy.rule.count} nodes, not the prototype's {RULE_NODES}.")
    layout = likelihood.layout
    free = layout.from_reported(np.array([job["parameters"][part][term] for part, term in layout.names]))
    times: list[float] = []
    while len(times) <= MIN_GRADIENTS or sum(times[1:]) < MIN_SECONDS:
        start = time.perf_counter()
        gradient = likelihood.gradients([free], accuracy)
        times.append(time.perf_counter() - start)
    log_likelihood = likelihood.at(free, accuracy).value
    if not (np.isfinite(log_likelihood) and np.isfinite(gradient).all()):
        sys.exit("The log-likelihood or its gradient is not finite.")
    steady = median(times[1:])
    result = {
        "subjects": len(subjects),
        "parameters": len(free),
        "log_likelihood": log_likelihood,
        "gradient_seconds": steady,
        "compile_seconds": times[0] - steady,
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
