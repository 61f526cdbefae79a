"""Every installed peer that has a driver, on the Weibull model of the PBC trial."""

from benchmarks.bench import Bench, MeasurementError, Result
from benchmarks.models import PBC
from benchmarks.packages import jm_calls, jmjax_calls, jmstate_on_pbc, r_version, rstanarm_on_pbc
from benchmarks.report import ABSENT, Section, largest_gap, seconds

WITHOUT_DRIVER = ("joineRML",)


def measure(bench: Bench) -> Section:
    cohort = bench.write(bench.read("pbc"))
    ours = jmjax_calls(bench, PBC.model, cohort)
    section = Section(
        rows=[_row("jmjax", ours, "maximum likelihood; compiles, with no cache", "")], runs={"jmjax": ours}
    )
    peers = {
        "JM": lambda: jm_calls(bench, PBC, cohort),
        "rstanarm": lambda: rstanarm_on_pbc(bench, cohort),
        "jmstate": lambda: jmstate_on_pbc(bench, cohort, "default"),
        "jmstate, careful": lambda: jmstate_on_pbc(bench, cohort, "careful"),
    }
    for name, fit in peers.items():
        if name == "rstanarm" and not bench.stan_iterations:
            section.rows.append({"Package": name, "First fit": "skipped"})
            continue
        try:
            run = section.runs[name] = fit()
        except MeasurementError as error:
            section.rows.append({"Package": name, "First fit": "**failed**", "Method": str(error)})
            section.failed = True
            continue
        if run is None:
            section.rows.append({"Package": name, "First fit": ABSENT})
        else:
            method = run["method"] + ("" if run["converged"] else "; **not converged**")
            section.rows.append(_row(name, run, method, largest_gap(ours, run)))
    for name in WITHOUT_DRIVER:
        state = "installed, but not covered" if r_version(name) else f"{ABSENT}, and not covered"
        section.rows.append({"Package": name, "First fit": state})
    section.notes = [
        "One run each, with standard errors or posterior draws. A gap is the distance from jmjax's maximum, "
        "in its standard errors; rstanarm's estimates are posterior means, which need not be at the maximum. "
        "Each log-likelihood is the package's own, and jmstate's is a Monte Carlo estimate. "
        "`python -m benchmarks.sampling` times JMbayes2, and `python -m benchmarks.cox` FastJM."
    ]
    return section


def _row(name: str, run: Result, method: str, gap: str) -> dict[str, str]:
    return {
        "Package": name,
        "First fit": seconds(run["call_seconds"][0]),
        "Whole process": seconds(run["process_seconds"]),
        "Log-likelihood": f"{run['log_likelihood']:.2f}" if "log_likelihood" in run else "",
        "Largest gap": gap,
        "Method": method,
    }
