"""The likelihood and its gradient lower for accelerators, which needs no accelerator."""

from dataclasses import replace

import cohorts
import jax
import numpy as np
import pytest

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.likelihood import Likelihood
from jmjax.infer.start import Start
from jmjax.integrate.accuracy import Accuracy
from jmjax.runtime import chunks
from jmjax.runtime.devices import placed, placement
from jmjax.runtime.progress import Progress
from jmjax.spec.integration import Integration

PLATFORMS = ("cuda", "tpu")


def every_kernel():
    return jm.JointModel(
        {
            "y": jm.Marker("y ~ ns(t, 2) + (t | id)"),
            "flag": jm.Marker("flag ~ t + (1 | id)", family="bernoulli"),
            "count": jm.Marker("count ~ log(t + 1) + (1 | id)", family="poisson"),
        },
        {
            "death": jm.Event("Surv(entry, stop, cause == 1) ~ value(y) + area(count)", baseline="weibull"),
            "other": jm.Event("Surv(entry, stop, cause == 2) ~ dose + slope(y) + value(flag)"),
        },
        time="t",
    )


def many_gaussian_markers():
    """Large enough matrices that a kernel might hand them to LAPACK."""
    markers = {f"{y}{k}": jm.Marker(f"I({y}**{k}) ~ t + (t | id)") for y in "yvw" for k in (1, 2, 3)}
    hazard = " + ".join(f"value({name})" for name in markers)
    death = jm.Event(f"Surv(stop, cause > 0) ~ {hazard}", baseline="piecewise")
    return jm.JointModel(markers, {"death": death}, time="t")


@pytest.mark.parametrize(
    ("model", "integration"),
    [
        pytest.param(every_kernel, {"method": "sobol", "nodes": 64}, marks=pytest.mark.quick),
        (many_gaussian_markers, None),
    ],
)
def test_values_and_gradients_lower_for_cuda_and_tpu(model, integration):
    bound = model().bind(*cohorts.awkward(), integration=integration)

    def both(parameters, b):
        marginal = jax.value_and_grad(bound.log_likelihood)(parameters)
        return marginal, jax.value_and_grad(bound.log_joint, (0, 1))(parameters, b)

    with jax.enable_x64(True):
        b = np.zeros((len(bound.ids), len(bound.effects)))
        exported = jax.export.export(jax.jit(both), platforms=PLATFORMS)(bound.initial, b)
    assert exported.platforms == PLATFORMS
    assert {str(result.dtype) for result in exported.out_avals} == {"float64"}
    assert not any(host_only in exported.mlir_module() for host_only in ("lapack", "callback"))


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("model", "hold_nodes"), [(every_kernel, False), (many_gaussian_markers, True)])
def test_the_kernel_that_fit_compiles_lowers_too(model, hold_nodes, platform, monkeypatch):
    dataset = freeze(model().spec, *cohorts.awkward())
    parameters, seen = Start.of(dataset).point, []

    def export(function, *arguments):
        seen.append(jax.export.export(jax.jit(function), platforms=[platform])(*arguments))
        raise InterruptedError

    monkeypatch.setattr(chunks, "executable", export)
    with placed(replace(placement(), wide=True)), pytest.raises(InterruptedError):
        likelihood = Likelihood(dataset, Progress(False))
        likelihood.hold_nodes = hold_nodes
        likelihood.at(parameters, Accuracy.first(likelihood.kernel, Integration()))
    (exported,) = seen
    assert exported.platforms == (platform,)
    assert not any(host_only in exported.mlir_module() for host_only in ("lapack", "callback"))
