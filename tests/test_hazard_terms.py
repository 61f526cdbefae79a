"""However a hazard's term is laid out for speed, it is the sum over its nodes of time."""

import jax
import numpy as np
import pytest

import jmjax as jm
from jmjax.data.assemble import build_kernel
from jmjax.data.batches import make_chunks
from jmjax.data.design import freeze
from jmjax.kernels.hazards import TimeRule
from jmjax.kernels.lifted import LiftedHazard
from jmjax.kernels.terms import CoupledTerm, Density, NumericalTerm
from jmjax.runtime.compilation import executable

RULE = TimeRule.gauss(5, 5)


class ByNodes(Density):
    arguments: tuple

    def log_density(self, u):
        hazard, *given = self.arguments
        return hazard.log_density(*given, RULE, u)


def parts(pbc, reads, family="gaussian", **options):
    marker = jm.Marker("platelet ~ year + (year | id)", family=family)
    death = jm.Event(f"Surv(years, status == 'dead') ~ age + {reads}", "piecewise", **options)
    other = jm.Event("Surv(years, status == 'transplant') ~ ranef(death)", "exponential")
    events = {"death": death} | ({"transplant": other} if "frailty" in options else {})
    dataset = freeze(jm.JointModel({"y": marker}, events, time="year").spec, *pbc)
    kernel, layout, (data, *_) = (
        build_kernel(dataset),
        dataset.design.layout,
        make_chunks(dataset)[0].batch.events,
    )
    return kernel.hazards[0], layout.parameters(np.full(layout.size, 0.02)), data, kernel.dimension


def expansions(hazard, parameters, data, u):
    own = hazard.term(parameters, data, RULE)
    return own.expand(u), CoupledTerm(ByNodes((hazard, parameters, data))).expand(u)


@pytest.mark.parametrize(
    ("reads", "options", "kind", "steady"),
    [
        ("ranef(y)", {}, NumericalTerm, True),
        ("ranef(y)", {"cure": "~ 1"}, CoupledTerm, True),
        ("value(y) + (1 | id)", {"frailty": "gamma"}, LiftedHazard, False),
        # Its two parts could cancel, each far past the cap on a hazard.
        ("slope(y) + I(slope(y)**2)", {}, CoupledTerm, False),
    ],
)
@jax.enable_x64(True)
def test_values_gradients_and_hessians_agree(pbc, reads, options, kind, steady):
    hazard, parameters, data, size = parts(pbc, reads, **options)
    assert hazard.steady == steady
    assert type(jax.eval_shape(lambda *a: hazard.term(*a, RULE), parameters, data)) is kind
    arguments = hazard, parameters, data, np.random.default_rng(0).normal(size=(size, data.bounds.shape[-1]))
    found, expected = executable(expansions, *arguments)(*jax.tree.leaves(arguments))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, equal_nan=False)


@jax.enable_x64(True)
def test_an_absurd_hazard_is_unlikely_for_one_who_had_the_event(pbc):
    hazard, parameters, data, size = parts(pbc, "expected(y)", "poisson")
    far = np.full((size, data.bounds.shape[-1]), 300.0)
    found = jax.jit(lambda *a: hazard.term(*a, RULE).log_density(far))(parameters, data)
    assert data.events.any() and (found < -1e50).all()


@jax.enable_x64(True)
def test_effects_may_undo_an_offset_that_would_overflow(pbc):
    hazard, parameters, data, size = parts(pbc, "ranef(y)")
    parameters = parameters._replace(coefficients=np.full_like(parameters.coefficients, 5.0))
    # Age puts 130 to 390 in the offset.
    level = jax.jit(lambda *a: hazard.levels(*a).sum(0))(parameters, data)
    u = -level / hazard.on_curves(parameters, data).sum((0, 1)) * np.ones((size, 1))
    found, expected = executable(expansions, *(given := (hazard, parameters, data, u)))(
        *jax.tree.leaves(given)
    )
    assert level.max() > 300
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-9)
