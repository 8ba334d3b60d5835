import gc
import os

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 2)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _forget_programs():
    """Each compiled program holds memory maps, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=[lambda f: f, jax.jit], ids=["eager", "jit"])
def run(request):
    """Calls a function eagerly, or under jit with every argument traced."""
    return lambda f, *args: request.param(f)(*(jax.numpy.asarray(x) for x in args))


@pytest.fixture
def rng():
    return np.random.default_rng(0)
