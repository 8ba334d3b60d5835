"""The other public functions, each beside the plain JAX that a user would write for it.

The plain forms have no masks, limits or safe side. Both are jitted.
"""

import math
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np

import jsoftmin as jsm
from benchmarks import inputs, peers, timing
from benchmarks.inputs import ALPHA, INV_TEMP, TOL, Case
from jsoftmin import baselines, bounds, experts, geometry, online, rl

CASES = {"small": (613, 11), "cached": (6007, 43), "large": (41_017, 83)}
GRID = np.linspace(1, 120, 50, dtype=np.float32)
LOW = 0.03  # An ε below the tolerance.


def excess(x):
    return x - x.min(-1, keepdims=True)


def error(x, inv_temp=INV_TEMP):
    return peers.softmin(excess(x), inv_temp)


def gibbs(x):
    return jax.nn.softmax(-INV_TEMP * x)


def entropy(x):
    return -(gibbs(x) * jax.nn.log_softmax(-INV_TEMP * x)).sum(-1)


def near(x, epsilon=LOW):
    return (excess(x) <= epsilon).mean(-1)


def gap(x):
    return jnp.where(excess(x) > 0, excess(x), jnp.inf).min(-1)


def two_levels(share, level):
    return -jnp.log(share + (1 - share) * jnp.exp(-INV_TEMP * level)) / INV_TEMP


def conformal(scores):
    return jnp.sort(scores)[peers.rank(scores) - 1]


def best_bound(x):
    shares = jnp.arange(1, x.shape[-1] + 1) / x.shape[-1]
    return (jnp.sort(excess(x)) - jnp.log(shares) / INV_TEMP).min(-1)


def mean_root(x, extra=0):
    """The λ at which the mean error, with `extra` worst cases added, is the tolerance."""
    n, nats = len(x), math.log(x.shape[-1])
    return peers.bisect(
        lambda t: (error(x, t).sum() + extra * nats / t) / (n + extra) <= TOL,
        jnp.zeros(()),
        nats / TOL,
    )


def curve(x):
    return jax.lax.map(lambda t: conformal(error(x, t)), GRID)


def objective(x, q):
    q = q / q.sum(-1, keepdims=True)
    return (q * x + jax.scipy.special.xlogy(q, q * x.shape[-1]) / INV_TEMP).sum(-1)


def hedge(x):
    before = jnp.cumsum(x, 0) - x
    return (jax.nn.softmax(-0.01 * before) * x).sum(-1)


def as_mdp(x):
    successors = (np.arange(x.size, dtype=np.int32) * 7919 % len(x)).reshape(*x.shape, 1)
    return rl.make_mdp(x, jnp.ones((*x.shape, 1)), 0.5, next_states=successors), successors[..., 0]


def soft_values(x):
    successors = as_mdp(x)[1]

    def back_up(values):
        return peers.softmin(x + 0.5 * values[0][successors], INV_TEMP), values[0]

    start = jnp.zeros(len(x)), jnp.ones(len(x))
    return jax.lax.while_loop(lambda v: jnp.abs(v[0] - v[1]).max() > 1e-6, back_up, start)[0]


def tracked(x):
    tracker = online.tracker(TOL)
    return tracker.update(x, tracker.init(x, INV_TEMP))[0]


def at(f, *arguments):
    return lambda x: f(x, *arguments)


PAIRS = {
    "mellowmax": (at(jsm.mellowmax, INV_TEMP), lambda x: peers.softmin(x, -INV_TEMP)),
    "log_gibbs_weights": (
        at(jsm.log_gibbs_weights, INV_TEMP),
        lambda x: jax.nn.log_softmax(-INV_TEMP * x),
    ),
    "relaxation_error": (at(jsm.relaxation_error, INV_TEMP), error),
    "coverage": (at(jsm.coverage, INV_TEMP, TOL), lambda x: (error(x) <= TOL).mean()),
    "certified_tol": (at(jsm.certified_tol, INV_TEMP), lambda x: conformal(error(x))),
    "conformal_quantile": (
        lambda x: jsm.conformal_quantile(x[:, 0], ALPHA),
        lambda x: conformal(x[:, 0]),
    ),
    "smooth_quantile": (
        lambda x: jsm.smooth_quantile(x[:, 0], ALPHA),
        lambda x: jnp.sort(x[:, 0])[peers.rank(x) - 11 : peers.rank(x) + 10].mean(),
    ),
    "calibrate_risk": (at(jsm.calibrate_risk, TOL), at(mean_root, 1)),
    "calibrate_scaled": (
        lambda x: jsm.calibrate_scaled(x, TOL, scale=1 + x[:, 0] ** 2).factor,
        lambda x: conformal(peers.bisection_threshold(x, TOL) / (1 + x[:, 0] ** 2)),
    ),
    "custom_threshold": (
        lambda x: jsm.custom_threshold(lambda t: jsm.relaxation_error(x, t), TOL, (0, 200)),
        lambda x: peers.bisect(lambda t: jsm.relaxation_error(x, t) <= TOL, jnp.zeros(len(x)), 200),
    ),
    "diagnose": (
        lambda x: jsm.diagnose(x, INV_TEMP, TOL)[:4],
        lambda x: ((error(x) <= TOL).mean(), *jnp.quantile(error(x), jnp.array([0.5, 0.9, 0.99]))),
    ),
    "geometry.excess_costs": (geometry.excess_costs, excess),
    "geometry.top_two_gap": (geometry.top_two_gap, gap),
    "geometry.near_optimal_mass": (at(geometry.near_optimal_mass, LOW), near),
    "geometry.spread": (geometry.spread, lambda x: excess(x).mean(-1)),
    "geometry.mean_excess": (
        at(geometry.mean_excess, INV_TEMP),
        lambda x: (gibbs(x) * excess(x)).sum(-1),
    ),
    "geometry.mean_cost": (at(geometry.mean_cost, INV_TEMP), lambda x: (gibbs(x) * x).sum(-1)),
    "geometry.cost_variance": (
        at(geometry.cost_variance, INV_TEMP),
        lambda x: (gibbs(x) * (x - (gibbs(x) * x).sum(-1, keepdims=True)) ** 2).sum(-1),
    ),
    "geometry.entropy": (at(geometry.entropy, INV_TEMP), entropy),
    "geometry.kl_to_prior": (
        at(geometry.kl_to_prior, INV_TEMP),
        lambda x: math.log(x.shape[-1]) - entropy(x),
    ),
    "geometry.effective_sample_size": (
        at(geometry.effective_sample_size, INV_TEMP),
        lambda x: 1 / (gibbs(x) ** 2).sum(-1),
    ),
    "geometry.relative_effective_sample_size": (
        at(geometry.relative_effective_sample_size, INV_TEMP),
        lambda x: 1 / (gibbs(x) ** 2).sum(-1) / x.shape[-1],
    ),
    "geometry.variational_objective": (
        lambda x: geometry.variational_objective(x, INV_TEMP, gibbs(x)),
        lambda x: objective(x, gibbs(x)),
    ),
    "bounds.near_optimal": (
        at(bounds.near_optimal, INV_TEMP, LOW),
        lambda x: LOW - jnp.log(near(x)) / INV_TEMP,
    ),
    "bounds.best_near_optimal": (at(bounds.best_near_optimal, INV_TEMP), best_bound),
    "bounds.top_two_gap": (
        lambda x: bounds.top_two_gap(x, INV_TEMP).lower,
        lambda x: two_levels(near(x, 0), gap(x)),
    ),
    "bounds.cost_range": (
        at(bounds.cost_range, INV_TEMP),
        lambda x: two_levels(near(x, 0), excess(x).max(-1)),
    ),
    "bounds.asymptote": (at(bounds.asymptote, INV_TEMP), lambda x: -jnp.log(near(x, 0)) / INV_TEMP),
    "baselines.mean_risk": (at(baselines.mean_risk, TOL), mean_root),
    "baselines.calibration_curve": (at(baselines.calibration_curve, GRID), curve),
    "baselines.grid_conformal": (
        lambda x: baselines.grid_conformal(x, TOL, grid=GRID),
        lambda x: jnp.asarray(GRID)[jnp.argmax(curve(x) <= TOL)],
    ),
    "experts: run": (lambda x: experts.bounded_loss(0.01, low=-9, high=99).run(x)[0].losses, hedge),
    "online: Tracker.update": (tracked, lambda x: (error(x) <= TOL).mean()),
    "rl.value_iteration": (
        lambda x: rl.value_iteration(as_mdp(x)[0], INV_TEMP).values,
        soft_values,
    ),
}


SUMMARIES = {"geometry and bounds": ("geometry.", "bounds."), "experts": ("experts",)}


def measure():
    data = {size: jax.device_put(inputs.make(Case("mixed", *x))) for size, x in CASES.items()}
    rows = [compare(name, data) for name in PAIRS]
    yield from rows
    for topic, prefixes in SUMMARIES.items():
        chosen = [row for row in rows if row["function"].startswith(prefixes)]
        for label, summary in (("geometric mean", geometric_mean), ("worst", min)):
            ratios = {key: summary(x[key] for x in chosen) for key in rows[0] if " vs " in key}
            yield {"function": f"**{topic}, {label}**", **ratios}


def compare(name, data):
    row = {"function": name}
    for size, costs in data.items():
        ours, plain = (timing.compile_timed(f, costs) for f in PAIRS[name])
        for a, b in zip(*map(jax.tree.leaves, (ours[0](), plain[0]())), strict=True):
            a, b = np.float64(a), np.float64(b)
            assert np.median(np.abs(a - b)) <= 0.02 * np.median(np.abs(b)), name
        seconds = timing.race({"ours": ours[0], "plain": plain[0]}, rounds=3)
        row[f"{size} ms"] = 1e3 * seconds["ours"]
        row[f"{size} vs plain"] = seconds["plain"] / seconds["ours"]
    return row | {"compile s": ours[1]}
