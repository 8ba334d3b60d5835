"""What a GPU or TPU would be given, for every public kernel, and that schedule run on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jsoftmin as jsm
from jsoftmin import baselines, bounds, experts, geometry, online, rl
from tests.backend import emulation
from tests.backend.functions import assert_close


def core(x):
    return (
        [f(x, 3.0) for f in (jsm.softmin, jsm.gibbs_weights, jsm.log_gibbs_weights)],
        jsm.mellowmax(x, 3.0, normalize=False),
        [
            f(jnp.where(x < 0.02, -jnp.inf, x), 3.0)
            for f in (jsm.relaxation_error, jsm.gibbs_weights)
        ],
        jsm.relaxation_error(x, 3.0, weights=x, where=x < 0.9),
        jsm.threshold(x, rtol=0.2),
        jsm.calibrate(x, 0.1, confidence=0.8).inv_temp,
    )


def criteria(x):
    solved = [jsm.threshold(x, 0.5, criterion=name) for name in ("regret", "kl", "ess", "entropy")]
    return solved, jsm.threshold(x, 0.1, normalize=False)


def rules(x):
    first, groups = x[:, 0], (x[:, 1] * 12).astype(jnp.int32)
    return (
        jsm.conformal_quantile(first, 0.5, groups=groups, num_groups=12).clip(max=2),
        jsm.conformal_quantile(first, 0.1, sample_weight=x[:, 2], test_weight=1),
        jsm.smooth_quantile(first, 0.1),
        jsm.coverage(x, 9.0, 0.1),
        jsm.certified_tol(x, 9.0),
        jsm.calibrate_risk(x, 0.1),
        jsm.conformal_quantile(x, 0.2, episode_axis=0, confidence=0.9),
        jsm.calibrate_scaled(x, 0.1, scale=1 + first).factor,
        jsm.diagnose(x, 9.0, 0.1).error_q90,
        jsm.custom_threshold(lambda t, gap: gap / t, 0.1, (1e-3, 1e3), 1 + first),
    )


def landscape(x):
    at_temperature = "cost_variance effective_sample_size entropy kl_to_prior mean_cost mean_excess"
    return (
        [getattr(geometry, name)(x, 3.0) for name in at_temperature.split()],
        [f(x) for f in (geometry.excess_costs, geometry.spread, geometry.top_two_gap)],
        geometry.relative_effective_sample_size(x, 3.0),
        geometry.near_optimal_mass(x, 0.2),
        geometry.log_odds(x, 3.0, 0, 1),
        geometry.variational_objective(x, 3.0, x / x.sum(-1, keepdims=True)),
    )


def error_bounds(x):
    names = "asymptote asymptote_remainder best_near_optimal cost_range top_two_gap worst_case"
    return (
        [getattr(bounds, name)(x, 3.0) for name in names.split()],
        [f(x, 3.0, 0.1) for f in (bounds.near_optimal, bounds.near_optimal_lower)],
        bounds.near_optimal_inv_temp(x, 0.2, 0.1),
    )


def other_rules(x):
    grid, groups = jnp.linspace(1, 40, 5, dtype=x.dtype), (x[:, 1] * 2).astype(jnp.int32)
    return (
        baselines.calibration_curve(x, grid),
        baselines.global_fixed(x, 0.1, groups=groups, num_groups=2),
        baselines.grid_conformal(x, 0.1, grid=grid),
        baselines.mean_risk(x, 0.1),
    )


def streams(x):
    tracker, test, rule = online.tracker(0.1), online.martingale(0.1), experts.squared_loss()
    return (
        tracker.update(x, tracker.init(x))[1].inv_temp,
        test.update(x, test.init(jax.random.key(0)))[1].log_martingale,
        rule.run(x[None].repeat(3, 0), x[None, :, 0].repeat(3, 0))[0].losses,
    )


def planning(x):
    transitions = jnp.ones_like(x)[..., None] * jnp.full((1, 1, len(x)), 1 / len(x), x.dtype)
    mdp = rl.make_mdp(x, transitions, 0.5)
    solution = rl.value_iteration(mdp, 3.0)
    values = rl.policy_values(mdp, solution.policy)
    return values, rl.certificate(mdp, solution.values, solution.policy).regret


KERNELS = [core, criteria, rules, landscape, error_bounds, other_rules, streams, planning]


def total(f):
    return lambda x: sum(y.sum() for y in jax.tree.leaves(f(x)) if y.dtype.kind == "f")


@pytest.mark.slow_except("core")
@pytest.mark.parametrize("f", KERNELS)
def test_values_and_gradients_export_for_accelerators(f):
    costs = jax.ShapeDtypeStruct((100_003, 50), np.float32)
    function = jax.jit(jax.value_and_grad(total(f)))
    # A martingale has no costs to take its state's type from, so it takes JAX's default.
    with jax.enable_x64(f is not streams):
        text = jax.export.export(function, platforms=("cuda", "tpu"))(costs).mlir_module()
        for_tpu = function.trace(costs).lower(lowering_platforms=("tpu",)).as_text()
    assert not re.search(r"stablehlo\.(log|log_plus_one|logistic) .*f32>", for_tpu)
    # JAX puts an unused plain exp before each accurate one.
    assert not re.search(r"stablehlo\.exponential[^{\n]*f32>\n(?!.*HIGHEST)", for_tpu)
    for reducer in re.findall(r"reducer\(.*?stablehlo\.return", text + for_tpu, re.DOTALL):
        assert "call @" not in reducer, "XLA crashes on this if its results are unused"
    assert not re.search("callback|infeed|outfeed", text)
    assert not re.search(r"\d\dxf64>", text), "an array of float64"
    assert not re.search(r"dynamic_slice.*\(tensor<100003x50x", text), "a loop over tiles"
    dots = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert bool(dots) == (f is planning)
    assert all("precision = [HIGHEST, HIGHEST]" in dot for dot in dots)


@pytest.mark.slow_except("core")
@pytest.mark.parametrize("f", KERNELS)
def test_that_schedule_gives_the_same_answers(f, rng):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    costs = rng.random((200, 30), np.float32)
    sharded = jax.device_put(costs, jax.NamedSharding(mesh, jax.P("x")))
    expected = jax.jit(f)(costs)
    with emulation.as_accelerator():
        assert_close(jax.jit(f)(sharded), expected)
