import contextlib
import gc
import os
from pathlib import Path

# Several test processes may share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import numpy as np
import pytest

from jsoftmin._backend import accelerator, cpu, schedule, tiling
from tests.backend import emulation

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_traceback_in_locations_limit", 0)  # They slow lowering down.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(50_000)  # Tracing makes many objects that live on, and little garbage.

# Most programs here run once, and take far longer to optimise than to run. These flags keep XLA's
# own passes and vector library, and skip LLVM's optimiser, which brings FMA and vectorised sums.
QUICK_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *(["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []),
]


def pytest_addoption(parser):
    parser.addoption("--optimize", action="store_true", help="compile as JAX does by default")
    parser.addoption("--as-accelerator", action="store_true", help="run a GPU's schedule here")


def pytest_configure(config):
    if config.getoption("as_accelerator"):
        config.add_cleanup((stack := contextlib.ExitStack()).close)
        stack.enter_context(emulation.as_accelerator())
    if not config.getoption("optimize"):
        os.environ["XLA_FLAGS"] = " ".join([*QUICK_FLAGS, os.environ.get("XLA_FLAGS", "")])


def pytest_make_parametrize_id(val):
    """Names a shape as 300x20, for `slow_except` and `-k`."""
    is_shape = isinstance(val, tuple) and val and all(type(n) is int for n in val)
    return "x".join(map(str, val)) if is_shape else None


def pytest_itemcollected(item):
    if mark := item.get_closest_marker("slow_except"):
        words = set(item.callspec.id.split("-"))
        if not any(words >= set(case.split("-")) for case in mark.args):
            item.add_marker(pytest.mark.slow)
            if words & {"float64", "eager"}:  # Their float32 or jitted twins use the optimiser.
                item.own_markers[:] = [x for x in item.own_markers if x.name != "optimized"]


@pytest.fixture(scope="module", autouse=True)
def _forget_programs():
    """Each compiled program holds memory maps, and Linux allows a process only 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()
    gc.freeze()  # Later collections need not walk through JAX's caches.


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


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles, and the sizes at which rows are skipped or solved apart, 16 times smaller.

    Compiled programs outlive it, so give it shapes that no other test has.
    """
    for module, name in [
        (tiling, "TILE_ELEMENTS"),
        (cpu, "_STRAGGLERS_FROM_ROWS"),
        (schedule, "_SKIP_FROM_ELEMENTS"),
    ]:
        monkeypatch.setattr(module, name, getattr(module, name) // 16)
    monkeypatch.setattr(schedule, "_ACCELERATOR_LEAD", 1)
    monkeypatch.setattr(accelerator, "_FEW_ELEMENTS", 2**12)
