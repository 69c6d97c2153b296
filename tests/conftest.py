"""Configures JAX for a CPU host, or for a GPU host with `JAX_PLATFORMS=cuda`.

Settings that subprocesses must inherit are environment variables.
"""

import gc
import math
import os

import hypothesis
import jax
import pytest

from tests import helpers


def set_inherited_option(name, value):
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


# Each xdist worker and subprocess would otherwise reserve 75% of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The workers already occupy every core, so idle OpenMP threads would spin at their expense.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The first platform stays the default. The `cpu_backend` fixture needs the CPU as well.
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms.split(","):
    set_inherited_option("jax_platforms", f"{jax.config.jax_platforms},cpu")
jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=10
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Hypothesis checks for references with `gc.get_referrers`, which misses frozen objects.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


@pytest.fixture(autouse=True, scope="session")
def _share_compilation_cache(tmp_path_factory):
    """Compiles a program once for all tests, workers and subprocesses of a run."""
    directory = tmp_path_factory.getbasetemp()
    shared_directory = directory.parent if directory.name.startswith("popen") else directory
    set_inherited_option("jax_compilation_cache_dir", str(shared_directory / "compiled"))
    set_inherited_option("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True, scope="session")
def _use_float32_matmul_precision():
    """A GPU's default, TF32, has 10 mantissa bits. The tolerances assume float32's 23."""
    if jax.default_backend() != "cpu":
        set_inherited_option("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True, scope="session")
def _skip_meshes_with_too_few_devices():
    """Skips a test when it calls `jax.make_mesh` with more devices than the host has."""
    make_mesh = jax.make_mesh

    def make_mesh_or_skip(axis_sizes, *args, **kwargs):
        if "devices" not in kwargs and math.prod(axis_sizes) > jax.device_count():
            pytest.skip(f"Needs {math.prod(axis_sizes)} devices.")
        return make_mesh(axis_sizes, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "make_mesh", make_mesh_or_skip)
        yield


@pytest.fixture(autouse=True, scope="module")
def _clear_jax_caches():
    gc.freeze()  # Excludes the imported modules from the many collections that tracing triggers.
    yield
    jax.clear_caches()
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def _disable_llvm_optimizations():
    """On a CPU, optimizing these small programs takes longer than running them.

    XLA still fuses operations and assigns buffers as it does for a user.
    """
    set_inherited_option("jax_disable_most_optimizations", jax.default_backend() == "cpu")


@pytest.fixture
def optimized():
    """Compiles the test with LLVM's optimizations, like a user's program."""
    was_disabled = jax.config.read("jax_disable_most_optimizations")
    set_inherited_option("jax_disable_most_optimizations", False)
    yield
    set_inherited_option("jax_disable_most_optimizations", was_disabled)


@pytest.fixture
def cpu_backend():
    """Compiles for the CPU on any host, for a test of what XLA's CPU compiler emits."""
    with helpers.use_cpu_backend():
        yield


@pytest.fixture
def strict():
    """Fails a test in which a dtype or a rank is promoted implicitly."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
