"""The operators as a model calls them, beside plain JAX that is always jitted."""

import functools
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np

import jsoftmin as jsm
from benchmarks import functions, inputs, peers, timing
from benchmarks.inputs import ALPHA, INV_TEMP, TOL, Case
from jsoftmin import online

CASES = [
    Case("mixed", 23_003, 7),
    Case("crowded", 3001, 45),
    Case("mixed", 701, 600),
    Case("mixed", 290_001, 13),
    Case("isolated", 27_003, 151),
    Case("crowded", 1201, 3000),
]
SMALL = [
    Case("mixed", 1, 10),
    Case("mixed", 32, 10),
    Case("crowded", 50, 70),
    Case("mixed", 777, 13),
]


def arguments(case):
    """Costs, λ, and the two ways to leave candidates out."""
    rng, costs = np.random.default_rng(0), inputs.make(case)
    options = {
        "mask": {"where": (rng.random(costs.shape) < 0.9) | (np.arange(case.length) == 0)},
        "prior": {"weights": rng.uniform(0.5, 2, case.length).astype(np.float32)},
    }
    return jax.device_put((costs, np.float32(INV_TEMP), options))


def jitted(pair, *args, **options):
    return [functools.partial(jax.jit(f), *args, **options) for f in pair]


def gradient(f, argnums=0):
    return jax.value_and_grad(lambda costs, inv_temp, by: (f(costs, inv_temp) * by).sum(), argnums)


def gradients(case):
    costs, inv_temp, _ = arguments(case)
    pair = (gradient(f, (0, 1)) for f in (jsm.softmin, peers.softmin))
    yield "", jitted(pair, costs, inv_temp, costs[:, 0] ** 2)


def weights(case):
    costs, inv_temp, options = arguments(case)
    for name in "gibbs_weights", "log_gibbs_weights":
        pair = getattr(jsm, name), getattr(peers, name)
        for way, option in options.items():
            yield f"{name}, {way}", jitted(pair, costs, inv_temp, **option)
        yield f"{name}, gradient", jitted(map(gradient, pair), costs, inv_temp, costs**2)


def masks(case):
    costs, inv_temp, options = arguments(case)
    for way, option in options.items():
        call = functools.partial(jax.jit(jsm.softmin), costs, inv_temp)
        yield way, (functools.partial(call, **option), call)


def soft_dtw(softmin, costs):
    """Row i of the costs is the antidiagonal i of a band."""

    def step(last, row):
        before = jnp.stack([last[0], last[1], jnp.roll(last[1], 1)], -1)
        return (last[1], row + softmin(before, INV_TEMP)), None

    return jax.lax.scan(step, (costs[0], costs[0]), costs)[0][1].mean()


def tracked(stream):
    tracker = online.tracker(TOL)
    start = tracker.init(stream[0], INV_TEMP)
    return jax.lax.scan(lambda state, x: tracker.update(x, state)[::-1], start, stream)[1][0]


def plainly_tracked(stream):
    """A rule of the same cost, but not the same steps. Only the first coverage is compared."""

    def step(inv_temp, costs):
        covered = jnp.mean(functions.error(costs, inv_temp) <= TOL)
        return inv_temp * jnp.exp(0.02 * (1 - ALPHA - covered)), covered

    return jax.lax.scan(step, INV_TEMP, stream)[1][0]


def small_calls(case):
    costs, inv_temp, _ = arguments(case)
    for name in "softmin", "gibbs_weights":
        pair = getattr(jsm, name), jax.jit(getattr(peers, name))
        yield name, jitted(pair, costs, inv_temp)
        for way, x in ("eager", costs), ("NumPy float64", np.float64(costs) * 1.1):
            yield f"{name}, {way}", [functools.partial(f, x, INV_TEMP) for f in pair]
    pair = [functools.partial(soft_dtw, f) for f in (jsm.softmin, peers.softmin)]
    band = jnp.resize(costs, (200, case.rows))
    yield "soft-DTW", jitted(pair, band)
    yield "soft-DTW, gradient", jitted(map(jax.grad, pair), band)
    yield "tracker", jitted((tracked, plainly_tracked), jnp.stack([costs] * 50))
    yield "value iteration", jitted(functions.PAIRS["rl.value_iteration"], costs)


TARGETS = {
    "softmin's gradient in costs and λ, vs plain JAX": (gradients, CASES),
    "weights with a mask, prior or gradient, vs jax.nn": (weights, CASES),
    "softmin with a mask or prior, vs its plain call": (masks, CASES),
    "small calls and scans, vs plain JAX": (small_calls, SMALL),
}


def summary(call, ratios):
    worst, mean = min(ratios, key=ratios.get), geometric_mean(ratios.values())
    return {"call": call, "geometric mean": mean, "worst": ratios[worst], "at": str(worst[1])}


def measure():
    for target, (pairs, cases) in TARGETS.items():
        ratios = {}
        for case in cases:
            for way, (ours, theirs) in pairs(case):
                for a, b in zip(*(jax.tree.leaves(f()) for f in (ours, theirs)), strict=True):
                    if pairs is not masks:  # That job's two sides compute different things.
                        slack = 1e-2 * np.ptp(np.nan_to_num(b, neginf=0)) + 1e-4
                        np.testing.assert_allclose(a, b, 1e-2, slack)
                seconds = timing.race({"ours": ours, "theirs": theirs}, rounds=3)
                ratios[way, case] = seconds["theirs"] / seconds["ours"]
        yield summary(f"**{target}**", ratios)
        for way in dict.fromkeys(way for way, _ in ratios if way):
            yield summary(way, {key: x for key, x in ratios.items() if key[0] == way})
