"""Fixtures, and how hard each test's kernels are compiled.

Without LLVM's optimisations a kernel compiles five times as fast and runs eight times as slowly, which suits
most tests. Those marked `optimised`, or all with `--optimised`, get the machine code that users get.
In a module with that mark, `optimised(False)` takes it from one test. `optimised(1)` is in between: LLVM's
first level, which compiles twice as fast and does not vectorise.
"""

import contextlib
import functools
import gc
import os
from pathlib import Path
from unittest import mock

# Before NumPy loads. Its idle threads spin, on cores that other workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Workers and child processes share a GPU, of which each would claim three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from jax._src.lru_cache import LRUCache

import jmjax as jm
from jmjax.runtime import calls, compilation

HASTY, LIGHT, FULL = range(3)
# The kinds of code round differently, so a test must not be handed another's.
CACHES = {FULL: compilation._entry} | {
    level: functools.lru_cache(**compilation._entry.cache_parameters())(compilation._entry.__wrapped__)
    for level in (HASTY, LIGHT)
}
SWITCH, LEVEL = "jax_disable_most_optimizations", "xla_backend_optimization_level"
BRIEF = compilation.BRIEF_OPTIONS


def compile_at(level):
    jax.config.update(SWITCH, level == HASTY)
    # For child processes.
    os.environ[SWITCH.upper()] = str(level == HASTY)
    compilation.CPU_OPTIONS.pop(LEVEL, None)
    compilation.CPU_OPTIONS |= {LEVEL: 1} if level == LIGHT else {}
    compilation.BRIEF_OPTIONS = {} if level == LIGHT else BRIEF
    if compilation._entry is not CACHES[level]:
        compilation._entry = CACHES[level]
        calls._compiled.cache_clear()


@contextlib.contextmanager
def compiling_for(node):
    before = next(level for level, cache in CACHES.items() if cache is compilation._entry)
    mark = node.get_closest_marker("optimised")
    compile_at(FULL if node.config.getoption("optimised") else int((*mark.args, FULL)[0]) if mark else HASTY)
    try:
        yield
    finally:
        compile_at(before)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every kernel as it is for users")


def pytest_configure(config):
    """The older emitters are quicker for `bind()` and the tests' own `jit` too. Workers fill the cores."""
    if "xla_cpu_use_fusion_emitters" in compilation.CPU_OPTIONS and not config.getoption("optimised"):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}".strip()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with compiling_for(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request):
    """A module's fixture follows the module's mark, whichever test asks for it first."""
    with compiling_for(request.node):
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def no_eviction():
    """JAX reads every entry of its cache before it adds one, and the tests add over a thousand."""
    with mock.patch.object(LRUCache, "_evict_if_needed"):
        yield


@pytest.fixture(scope="session", autouse=True)
def kept_traces():
    """Off, since a test may patch what is traced. It gives the function that turns them on."""
    original = compilation._trace_cache
    with mock.patch.object(compilation, "_trace_cache", return_value=None):
        yield original


def pytest_collection_finish():
    """What has been imported lives to the end, and need not be searched for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    """Nor need all that was traced, in the several collections on the way out."""
    gc.freeze()


@pytest.fixture
def pbc():
    return jm.datasets.pbc()


@pytest.fixture(scope="session")
def shared():
    """The folder of real cohorts and other software's results, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "reference").is_dir():
        pytest.skip("the reference results are absent")
    return folder
