"""Run by test_devices.py, since a process cannot change its number of devices once JAX has started."""

import cohorts
import jax
import numpy as np
from pandas.testing import assert_frame_equal

import jmjax as jm
from jmjax.runtime import calls, threads
from jmjax.runtime.chunks import hold
from jmjax.runtime.devices import placement, using


def assert_same(found, expected):
    assert_frame_equal(found, expected, rtol=1e-8, atol=1e-8)


def powers(base, exponent, shift, chunk, extra):
    values = (base * chunk + shift) ** exponent + extra
    return (values.sum(), chunk[:2, None] * chunk[:2]), (values, chunk[None] * exponent)


def sums_over_chunks():
    """Of chunks in two forms, checked against NumPy. Returns the sums at three points."""
    random = np.random.default_rng(0)
    trees = [random.uniform(size=size) for size in [5] * 6 + [3]]
    chunks, points, base = hold(trees), np.array([0.5, 1.0, 2.5]), calls.Common(np.array(2.0))
    options = {"shared": chunks.share(np.array(1.0)), "beside": list(np.arange(7.0)), "often": True}
    together, apart = (list(chunks.run(powers, base, points, keep=keep, **options)) for keep in (0, 2))
    for point, summed, kept in zip(points, together, apart, strict=True):
        values = np.concatenate([(2 * tree + 1) ** point + k for k, tree in enumerate(trees)])
        np.testing.assert_allclose(summed.total[0], values.sum(), rtol=1e-13)
        np.testing.assert_allclose(summed.total[1], sum(np.outer(t[:2], t[:2]) for t in trees), rtol=1e-13)
        np.testing.assert_allclose(kept[0], values, rtol=1e-13)
        np.testing.assert_array_equal(kept[1], [np.concatenate(trees) * point])
    return [found.summed.numbers for found in together]


def check_chunks():
    """Devices have two chunks of one form, or one, or none."""
    for devices in ("all", 3, jax.devices()[2:]):
        with using(devices):
            sums_over_chunks()
            assert set(threads.map_on_devices(lambda _: len(placement().devices), range(9))) == {1}


def main():
    assert len(jax.devices()) == 4
    check_chunks()
    model = jm.JointModel.from_dict(
        cohorts.straight_line_model("value(y)", "exponential", "y ~ t + (1 | id)")
    )
    tables = cohorts.straight_lines(300, seed=1)
    one, four = model.fit(*tables), model.fit(*tables, devices="all")
    np.testing.assert_allclose(four.log_likelihood, one.log_likelihood, rtol=0, atol=1e-8)
    columns = ["estimate", "std_error", "lower", "upper"]
    assert_same(four.summary()[columns], one.summary()[columns])
    assert_same(four.random_effects(), one.random_effects())

    window = {"landmark": 0.5, "within": [1, 2], "draws": 64}
    for predict in (one.predict_risk, one.predict_states):
        assert_same(predict(*tables, **window, devices=4), predict(*tables, **window))
    window["level"] = None
    assert_same(one.predict_risk(*tables, **window, devices=4), one.predict_risk(*tables, **window))

    used, in_batches = set(), calls._in_batches
    calls._in_batches = lambda batch: used.add(placement().devices) or in_batches(batch)
    design = {"visit_times": [0, 1, 2], "follow_up": 3, "replicates": 4}
    alone, shared = (jm.run_study(model, one.parameters, 50, **design, devices=n) for n in (1, 4))
    assert used == {(device,) for device in jax.devices()}
    assert_same(shared.estimates()[columns], alone.estimates()[columns])


if __name__ == "__main__":
    main()
