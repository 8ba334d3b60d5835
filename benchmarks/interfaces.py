"""Each way of calling the core, beside the plain jitted call and plain JAX used that way."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jsoftmin as jsm
from benchmarks import inputs, peers, timing
from benchmarks.inputs import INV_TEMP, TOL, Case

CASES = [Case("mixed", 777, 13), Case("mixed", 290_001, 13), Case("mixed", 27_003, 151)]
IN_OPERATORS = ("eager", "NumPy", "mask", "prior", "grad")  # That job times these ways.
FUNCTIONS = {
    "softmin": (jsm.softmin, peers.softmin, INV_TEMP),
    "gibbs_weights": (jsm.gibbs_weights, peers.gibbs_weights, INV_TEMP),
    "threshold": (jsm.threshold, peers.implicit_threshold, TOL),
    "calibrate": (
        lambda *args, **options: jsm.calibrate(*args, **options).inv_temp,
        peers.then_sort(peers.implicit_threshold),
        TOL,
    ),
}


def ways(scalar, host_costs):
    """For each way, a map from a function to a call of it."""
    rng = np.random.default_rng(0)
    costs, value = jax.device_put((host_costs, np.float32(scalar)))
    mask = jax.device_put(rng.random(costs.shape) < 0.9)
    prior = jax.device_put(rng.uniform(0.5, 2, costs.shape[-1]).astype(np.float32))
    own = jax.device_put(np.float32(scalar * rng.uniform(0.9, 1.1, len(costs))))
    batched = costs.reshape(3, -1, costs.shape[-1])

    def jitted(*args, around=lambda f: f, **options):
        return lambda f: functools.partial(jax.jit(around(f)), *args, **options)

    return {
        "jit": jitted(costs, value),
        "eager": lambda f: functools.partial(f, costs, scalar),
        "NumPy": lambda f: functools.partial(f, host_costs, scalar),
        "vmap": jitted(batched, value, around=lambda f: jax.vmap(f, (0, None))),
        "scan": jitted(
            batched, value, around=lambda f: lambda x, t: jax.lax.map(lambda y: f(y, t), x)
        ),
        "3-D": jitted(batched, value),
        "axis=0": jitted(costs.T, value, around=lambda f: functools.partial(f, axis=0)),
        "mask": jitted(costs, value, where=mask),
        "prior": jitted(costs, value, weights=prior),
        "per instance": jitted(costs, own),
        "× 1e-5": jitted(costs, value * 1e-5),
        "× 1e5": jitted(costs, value * 1e5),
        "bfloat16": jitted(costs.astype(jnp.bfloat16), value),
        "float64": lambda f: jitted(jnp.asarray(host_costs, jnp.float64), value)(f),
        "grad": jitted(costs, value, around=lambda f: jax.grad(lambda *x: (f(*x) ** 2).sum())),
    }


def measure():
    """A cell has our time over that of our jitted call, then plain JAX's time over ours."""
    rows = {}
    for name, (ours, plain, scalar) in FUNCTIONS.items():
        jitted = jax.jit(ours)
        for case in CASES:
            costs = inputs.make(case)
            base = functools.partial(jitted, *jax.device_put((costs, np.float32(scalar))))
            for way, make in ways(scalar, costs).items():
                if name in ("softmin", "gibbs_weights") and way in IN_OPERATORS:
                    continue
                # Plain JAX is jitted even where ours is called eagerly.
                peer = plain if way not in ("eager", "NumPy") else jax.jit(plain)
                with jax.enable_x64() if way == "float64" else contextlib.nullcontext():
                    calls = {"base": base, "ours": make(ours), "plain": make(peer)}
                    jax.block_until_ready([call() for call in calls.values()])
                    seconds = timing.race(calls, rounds=3)
                cell = f"{seconds['ours'] / seconds['base']:.1f}"
                if way == "jit":
                    cell = f"{1e3 * seconds['ours']:.2g} ms"
                row = rows.setdefault((name, way), {"function": name, "way": way})
                row[str(case)] = f"{cell} ({seconds['plain'] / seconds['ours']:.2g}×)"
    return rows.values()
