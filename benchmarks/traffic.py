"""Compiles for an H100, which need not be present, and counts launches and memory traffic.

A *read* is as many bytes as the costs have. Branches and loops count as often as they run when a
CPU follows the same schedule on the benchmark's mixed costs. Bytes are not time: caches and
arithmetic are left out.
"""

import argparse
import collections
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import topologies
from tabulate import tabulate
from tqdm import tqdm

import jsoftmin as jsm
from benchmarks import hlo, inputs, peers
from benchmarks.inputs import INV_TEMP, TOL
from jsoftmin import layer

ELEMENTS = 26_000_000  # Twice the card's cache, in float32.
LENGTHS = [4, 20, 130, 1100, 50_000]
TOLS = {"regret": TOL, "kl": 0.5, "ess": 0.5, "entropy": 1.0}
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    **{f"block_dim_limit_{x}": n for x, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{x}": n for x, n in zip("xyz", (1024, 1024, 64), strict=True)},
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}


def with_gradient(f):
    return jax.value_and_grad(lambda *x: f(*x).sum(), (0, 1))


def calibrate(costs, tol, **options):
    return jsm.calibrate(costs, tol, **options).inv_temp


@functools.cache
def started_layer():
    """A layer after its first step, which alone has to solve for λ."""
    settings, first = layer.configure(), inputs.make(inputs.Case("mixed", 256, 8), seed=1)
    return settings, layer.apply(settings, layer.init(settings), first, training=True)[1]


def layer_step(costs, _):
    def loss(costs):
        values, new = layer.apply(settings, lax.optimization_barrier(state), costs, training=True)
        return values.mean(), new

    settings, state = started_layer()
    return jax.grad(loss, has_aux=True)(costs)


def pairwise(points, inv_temp):
    return jsm.pairwise_softmin(lambda a, b: jnp.sum((a - b) ** 2), points, points, inv_temp)


class Job(NamedTuple):
    """A function of costs and a scalar. It may take a further array of their shape, by keyword."""

    function: Callable
    scalar: float
    shape: tuple | None = None
    dtype: type = np.float32
    extra: tuple = ()


MASK, PRIOR = ("where", bool), ("weights", np.float32)
JOBS = {
    "logmeanexp": Job(peers.softmin, INV_TEMP),
    "softmin": Job(jsm.softmin, INV_TEMP),
    "coverage": Job(functools.partial(jsm.coverage, tol=TOL), INV_TEMP),
    "logmeanexp-gradient": Job(with_gradient(peers.softmin), INV_TEMP),
    "gradient": Job(with_gradient(jsm.softmin), INV_TEMP),
    "threshold": Job(jsm.threshold, TOL),
    "threshold-unnormalized": Job(functools.partial(jsm.threshold, normalize=False), TOL),
    **{f"threshold-{x}": Job(functools.partial(jsm.threshold, criterion=x), TOLS[x]) for x in TOLS},
    "calibrate": Job(calibrate, TOL),
    **{f"calibrate-{x}": Job(functools.partial(calibrate, criterion=x), TOLS[x]) for x in TOLS},
    "softmin-mask": Job(jsm.softmin, INV_TEMP, extra=MASK),
    "softmin-prior": Job(jsm.softmin, INV_TEMP, extra=PRIOR),
    "softmin-bfloat16": Job(jsm.softmin, INV_TEMP, dtype=jnp.bfloat16),
    "calibrate-mask": Job(calibrate, TOL, extra=MASK),
    "calibrate-bfloat16": Job(calibrate, TOL, dtype=jnp.bfloat16),
    "vmap-calibrate": Job(jax.vmap(calibrate, (0, None)), TOL, (1000, 200, 20)),
    "layer-step": Job(layer_step, 0, (256, 8)),
    "pairwise": Job(pairwise, INV_TEMP, (20_000, 3)),
}


@contextlib.contextmanager
def labelling(sites, runs=None):
    """Names each branch and loop after the line that makes it. With `runs`, counts their runs."""

    def labelled(control, is_reversed=False):
        def call(*arguments, **options):
            caller = inspect.currentframe().f_back
            label = f"site{sites.setdefault((caller.f_code, caller.f_lineno), len(sites))}"
            leaves, tree = jax.tree.flatten(arguments)
            bodies = [i for i, x in enumerate(leaves) if callable(x)][:: -1 if is_reversed else 1]
            for position, i in enumerate(bodies if runs is not None else []):
                leaves[i] = functools.partial(counted, (label, position), leaves[i])
            with jax.named_scope(label):
                return control(*jax.tree.unflatten(tree, leaves), **options)

        return call

    def counted(key, body, *arguments):
        jax.debug.callback(lambda: runs.update([key]))
        return body(*arguments)

    patches = {
        "fori_loop": labelled(lax.fori_loop),
        "switch": labelled(lax.switch),
        "cond": labelled(lax.cond, is_reversed=True),
        "while_loop": labelled(lax.while_loop, is_reversed=True),
    }
    if runs is not None:
        patches["platform_dependent"] = lambda *x, default, **_: default(*x)
    jax.clear_caches()
    with mock.patch.multiple(lax, **patches):
        yield


def measure(card, job, shape):
    def kind(dtype, shape=shape):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=card)

    sites, runs, extra = {}, collections.Counter(), dict([job.extra] if job.extra else [])
    with labelling(sites):
        kinds = {name: kind(dtype) for name, dtype in extra.items()}
        lowered = jax.jit(job.function).lower(kind(job.dtype), kind(np.float32, ()), **kinds)
    compiled, unit = lowered.compile(), np.dtype(job.dtype).itemsize * np.prod(shape)
    text = compiled.as_text()
    if hlo.total(text, runs)[2]:
        costs = inputs.make(inputs.Case("mixed", np.prod(shape[:-1]), shape[-1])).reshape(shape)
        draws = np.random.default_rng(1).random(shape, np.float32)
        arrays = {name: (draws > 0.2).astype(dtype) for name, dtype in extra.items()}
        with labelling(sites, runs):
            arguments = costs.astype(job.dtype), np.float32(job.scalar)
            jax.block_until_ready(jax.jit(job.function)(*arguments, **arrays))
            jax.effects_barrier()
    kernels, moved, questions = hlo.total(text, runs)
    return {
        "reads": moved / unit,
        "kernels": round(kernels),
        "host syncs": round(questions),
        "temp/input": compiled.memory_analysis().temp_size_in_bytes / unit,
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--length", nargs="+", type=int, default=LENGTHS, help="values of N")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    info = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = f'gpu_device_info {{{info}}} platform_name: "CUDA" dnn_version_info {{major: 9}}'
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    card = jax.NamedSharding(jax.sharding.Mesh(topology.devices[:1], "card"), jax.P())

    started_layer()
    usual = [(ELEMENTS // length + 3, length) for length in options.length]
    cases = [
        (job, shape)
        for job in options.job
        for shape in ([JOBS[job].shape] if JOBS[job].shape else usual)
    ]
    rows = [
        {"job": job, "shape": shape, **measure(card, JOBS[job], shape)}
        for job, shape in tqdm(cases, disable=None)
    ]
    print(f"JAX {jax.__version__}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}")


if __name__ == "__main__":
    main()
