"""A later process takes a traced program from the cache, unless anything that went into it may differ."""

import functools
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest

import jmjax as jm
from jmjax.data.design import freeze
from jmjax.infer.priors.density import Independent
from jmjax.infer.resuming import model_digest
from jmjax.kernels.arrays import invert, matvec
from jmjax.kernels.latent import DenseCovariance
from jmjax.runtime import calls, compilation, traces
from jmjax.runtime.installation import Installation
from jmjax.runtime.precision import float64

pytestmark = pytest.mark.quick
MATRICES = np.array([[2.0, 1.0], [1.0, 3.0]])[..., None]


@pytest.fixture
def afresh(monkeypatch, tmp_path, kept_traces):
    """Makes a call as a new process would, and also says how many programs it traced."""
    monkeypatch.setenv(compilation.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(compilation, "_trace_cache", kept_traces)

    def call(function, *arguments):
        entry = functools.lru_cache(compilation._entry.__wrapped__)
        calls._compiled.cache_clear()
        with (
            mock.patch.object(compilation, "_entry", entry),
            mock.patch.object(compilation, "mark_pieces", wraps=compilation.mark_pieces) as traced,
        ):
            return function(*arguments), traced.call_count

    return call


def run(function, *arguments):
    with float64():
        return jax.tree.map(np.asarray, compilation.executable(function, *arguments)(*arguments))


def test_a_fit_is_repeated_exactly_with_nothing_traced_or_compiled(afresh, pbc, tmp_path):
    model = jm.JointModel(markers={"bili": jm.Marker("log(bili) ~ year + (1 | id)")}, time="year")
    first, traced = afresh(model.fit, *pbc)
    files = set(tmp_path.iterdir())
    second, again = afresh(model.fit, *pbc)
    assert (traced > 0, again, set(tmp_path.iterdir())) == (True, 0, files)
    assert second.summary().equals(first.summary())


def test_results_may_be_modules(afresh):
    for expected in (1, 0):
        found, traced = afresh(run, DenseCovariance, MATRICES[..., 0])
        assert (found.matrix.tolist(), traced) == (MATRICES[..., 0].tolist(), expected)


def test_another_shape_setting_or_installation_is_traced(afresh, monkeypatch):
    assert [afresh(run, invert, MATRICES)[1] for _ in range(2)] == [1, 0]
    assert afresh(run, invert, MATRICES.repeat(2, -1))[1] == 1
    with jax.numpy_rank_promotion("warn"), pytest.warns():
        assert afresh(run, invert, MATRICES)[1] == 1
    monkeypatch.setattr(traces, "INSTALLED", replace(traces.INSTALLED, digest=b"a later version"))
    (inverse, _), traced = afresh(run, invert, MATRICES)
    assert traced == 1
    np.testing.assert_allclose(inverse[..., 0], np.linalg.inv(MATRICES[..., 0]))


def test_an_edit_to_the_source_or_a_new_library_is_another_installation(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for name, text in [("a.py", "x = 1"), ("a.py", "x = 10"), ("jax-9.9.dist-info", "")]:
        (tmp_path / name).write_text(text)
        seen.append(Installation.of(tmp_path).digest)
    assert len(set(seen)) == 3


@pytest.mark.parametrize(("name", "value"), [("__version__", "0.1"), ("__file__", "/fork/jax/__init__.py")])
def test_nothing_is_kept_of_a_library_that_is_not_the_installed_one(afresh, monkeypatch, name, value):
    monkeypatch.setattr(jax, name, value)
    assert [afresh(run, invert, MATRICES)[1] for _ in range(2)] == [1, 1]


def test_a_priors_leaves_and_a_checkpoints_digest_do_not_follow_numpyros_order(monkeypatch, pbc):
    from numpyro.distributions import Distribution, TruncatedNormal

    def backwards(gather):
        return classmethod(lambda cls: gather(cls)[::-1])

    digests, markers = set(), {"bili": jm.Marker("bili ~ year")}
    for _ in range(2):
        for name in ("gather_pytree_data_fields", "gather_pytree_aux_fields"):
            monkeypatch.setattr(Distribution, name, backwards(getattr(Distribution, name).__func__))
        given = TruncatedNormal(1.0, 2.0, low=0.5)
        prior = Independent(np.array([7]), given)
        assert [np.asarray(leaf).item() for leaf in jax.tree.leaves(prior)] == [7, 0.5, 1, 2, 0.5]
        assert prior.distribution.log_prob(3.0) == given.log_prob(3.0)
        model = jm.JointModel(markers, time="year", priors={"bili": {"year": given}})
        digests.add(model_digest(freeze(model.spec, *pbc), None).digest())
    assert len(digests) == 1


def doubled(x):
    return 2 * x


@functools.cache
def cached(x):
    return x


@pytest.mark.parametrize(
    "own",
    [doubled, lambda x: x, cached, functools.partial(doubled), jax.jit(doubled), jax.custom_jvp(doubled)],
)
def test_a_users_code_is_never_known_by_its_name(own):
    assert traces.name_of(matvec, jax.tree.structure(jax.tree_util.Partial(invert))) is not None
    assert traces.name_of(own) is None
    assert traces.name_of(matvec, jax.tree.structure(jax.tree_util.Partial(own))) is None


def test_a_program_that_calls_lapack_is_traced_each_time(afresh):
    assert [afresh(run, jax.numpy.linalg.eigvalsh, MATRICES[..., 0])[1] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("damage", [lambda text: text[:-20], lambda text: text[:99] + bytes(9) + text[108:]])
def test_a_damaged_entry_is_replaced(afresh, tmp_path, damage):
    expected, _ = afresh(run, matvec, MATRICES, MATRICES[0])
    (entry,) = tmp_path.glob("trace-*-cache")
    entry.write_bytes(damage(entry.read_bytes()))
    for times in (1, 0):
        found, traced = afresh(run, matvec, MATRICES, MATRICES[0])
        assert (traced, found.tolist()) == (times, expected.tolist())
