"""Sharded input gives the single-device answer, and the costs stay where they are."""

import functools
import itertools
import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests import geometries
from tests.backend.functions import assert_close, every_function, with_gradient

every_mesh = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def two_devices(axis_type=AxisType.Explicit):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def traffic(compiled):
    """Each collective in a compiled program, with the number of elements that it carries."""
    return sorted(
        (kind, sum(math.prod(map(int, re.findall(r"\d+", x))) for x in shapes))
        for result, kind in COLLECTIVE.findall(compiled.as_text())
        for shapes in [re.findall(r"\[(.*?)\]", result)]
    )


@pytest.mark.slow_except("softmin", "calibrate-AxisType.Explicit")
@every_function
@every_mesh
def test_sharded_instances(f, axis_type, rng):
    mesh, costs = two_devices(axis_type), geometries.mixed(rng, 600, 7)
    expected = with_gradient(f)(costs, 0.1)
    with jax.set_mesh(mesh):
        sharded = put(mesh, costs, "x")
        compiled = jax.jit(with_gradient(f)).lower(sharded, 0.1).compile()
        assert_close(compiled(sharded, 0.1), expected)
    assert all(kind == "all-reduce" and size < 32 for kind, size in traffic(compiled))


def test_sharded_labels_find_the_temperature_of_their_group(rng):
    tracker, grid = jsm.online.tracker(0.1, num_groups=2), np.arange(30.0)
    scaled = jsm.ScaledCalibration(
        np.float32([[2, 3], [4, 5]]), np.float32(99), 1, 1, np.False_, np.False_
    )

    def by_group(costs, groups):
        return (
            tracker.update(costs, tracker.init(5, [1.0, 15.0]), groups=groups)[0],
            scaled.inv_temp(1.0, groups),
            jsm.baselines.global_fixed(costs, 0.1, groups=groups, num_groups=2, grid=grid),
        )

    mesh, arrays = two_devices(), (rng.random((40, 5), np.float32), np.arange(40, dtype="i") % 2)
    expected = jax.jit(by_group)(*arrays)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(by_group)(*(put(mesh, x, "x") for x in arrays)), expected)


@pytest.mark.slow_except("AxisType.Explicit")
@every_mesh
def test_a_sharded_candidate_axis(axis_type, rng):
    def operators(costs, weights, where):
        options = {"weights": weights, "where": where}
        value, gradient = jax.value_and_grad(lambda x: jsm.softmin(x, 3.0, **options).sum())(costs)
        plain = jsm.mellowmax(costs, 3.0), jsm.gibbs_weights(costs, 3.0), jsm.threshold(costs, 0.1)
        return value, gradient, plain, jsm.relaxation_error(costs, 1e-3, **options)

    mesh, costs = two_devices(axis_type), geometries.mixed(rng, 6, 400)
    weights, where = rng.random(400, np.float32), rng.random(costs.shape) < 0.7
    where[0, :200] = False  # One device holds none of this instance.
    sharded = put(mesh, costs, None, "x"), put(mesh, weights, "x"), put(mesh, where, None, "x")
    compiled = jax.jit(operators).lower(*sharded).compile()
    assert_close(compiled(*sharded), jax.jit(operators)(costs, weights, where))
    assert all(kind == "all-reduce" and size < 100 for kind, size in traffic(compiled))


@pytest.mark.slow_except("softmin", "threshold")
@every_function
def test_shard_map_treats_each_shard_alone(f, rng):
    mesh, costs = two_devices(), geometries.mixed(rng, 1200, 7)
    expected = np.concatenate([with_gradient(f)(x, 0.1)[1][0] for x in np.split(costs, 2)])
    gradient = jax.grad(lambda x: f(x, 0.1).sum())
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.jit(mapped)(put(mesh, costs, "x")), expected)


def test_each_shard_can_have_its_own_weighted_quantile(rng):
    def quantile(x):
        return jsm.conformal_quantile(x, 0.2, sample_weight=x, test_weight=1.0)[None]

    mesh, scores = two_devices(), rng.random(100, np.float32)
    mapped = jax.shard_map(quantile, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    expected = np.concatenate([quantile(x) for x in np.split(scores, 2)])
    assert_allclose(jax.jit(mapped)(put(mesh, scores, "x")), expected)


def pooled(costs, labels, ratios, **pool):
    def calibrate(x):
        result = jsm.calibrate(x, 0.1, confidence=0.9, **pool)
        return result.inv_temp, result

    gradient, result = jax.grad(calibrate, has_aux=True)(costs)
    shifted = {"groups": labels, "num_groups": 3, "sample_weight": ratios, "test_weight": 2.0}
    by_group = jsm.conformal_quantile(ratios, 0.2, **shifted, **pool)
    return (result, by_group, jsm.coverage(costs, result.inv_temp * 0.99, 0.1, **pool)), gradient


@pytest.mark.slow_except("shard_map")
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_calibration_pools_the_shards_and_sends_only_counts(how, rng):
    mesh = two_devices(AxisType.Auto if how == "auto" else AxisType.Explicit)
    f = pooled
    if how == "shard_map":
        f = jax.shard_map(
            lambda *x: pooled(*x, axis_name="x"),
            mesh=mesh,
            in_specs=P("x"),
            out_specs=(P(), P("x")),
        )
    data = rng.random((600, 7), np.float32), rng.integers(3, size=600), rng.random(600, np.float32)
    data[0][:300] *= 0.4  # The shards differ,
    data[0][:100] = np.inf  # also in their number of instances.
    sharded = [put(mesh, x, "x") for x in data]
    compiled = jax.jit(f).lower(*sharded).compile()
    assert_close(compiled(*sharded), jax.jit(pooled)(*data))

    sent = traffic(compiled)
    assert {kind for kind, _ in sent} == {"all-reduce"}
    assert max(size for _, size in sent) < 100


@pytest.mark.slow_except("explicit")
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_each_shard_skips_its_own_rows(how, rng, small_tiles):
    def calibrate(x, alpha, **pool):
        return jax.value_and_grad(lambda x: jsm.calibrate(x, 0.1, alpha, **pool).inv_temp)(x)

    mesh, f = two_devices(AxisType.Auto if how == "auto" else AxisType.Explicit), calibrate
    if how == "shard_map":
        specs = {"in_specs": (P("x"), P()), "out_specs": (P(), P("x"))}
        f = jax.shard_map(functools.partial(calibrate, axis_name="x"), mesh=mesh, **specs)
    base = geometries.mixed(rng, 6006, 7)
    lowered = jax.jit(f).lower(put(mesh, base, "x"), 0.1)
    assert "popcnt" in lowered.as_text(), "no rows are gathered"
    compiled = lowered.compile()
    assert all(kind == "all-reduce" and size < 100 for kind, size in traffic(compiled))
    ordered = base[np.argsort(jsm.threshold(base, 0.1))]  # One shard holds all the near rows.
    half_empty = np.where(np.arange(6006)[:, None] < 3003, np.inf, base)
    for costs, alpha in itertools.product((base, ordered, half_empty), (0.3, 0.6)):
        roots = np.sort(jsm.threshold(costs, 0.1)[np.isfinite(costs[:, 0])])
        value, gradient = compiled(put(mesh, costs, "x"), alpha)
        assert_allclose(value, roots[jsm.conformal_rank(len(roots), alpha) - 1], 1e-5)
        (row,) = np.flatnonzero(np.any(np.asarray(gradient), 1))
        assert_allclose(jsm.threshold(costs, 0.1)[row], value, 1e-5)


def test_pooling_over_a_vmap_axis(rng):
    def each(costs, tol):
        return jsm.calibrate(costs, tol, axis_name="i")

    costs, mapped = geometries.mixed(rng, 600, 7), jax.vmap(each, axis_name="i")
    tol = np.full(600, 0.1, np.float32)
    assert_close(jax.tree.map(lambda x: x[7], mapped(costs, tol)), jsm.calibrate(costs, 0.1))
    tol[0] = 0.2
    assert np.isinf(mapped(costs, tol).worst_case).all()
    costs[0, 0] = np.nan
    assert np.isnan(mapped(costs, tol).inv_temp).all()


def test_an_unknown_axis_name():
    with pytest.raises(ValueError, match="axis_name='x' is not an axis"):
        jsm.calibrate([[0.0, 1.0]], 0.1, axis_name="x")


@pytest.mark.slow
@pytest.mark.skipif(
    not socket.gethostbyname(socket.gethostname()).startswith("127."),
    reason="Gloo listens on the host's own address, which here is not loopback",
)
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.backend.host", str(port), str(i)],
            cwd=Path(__file__).parents[2],
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        printed = [host.communicate(timeout=300)[0].splitlines()[-1].split() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    expected = jsm.calibrate(np.random.default_rng(0).random((600, 7), np.float32), 0.1)
    assert printed[0] == printed[1]
    assert_allclose(np.float32(printed[0]), [expected.inv_temp, expected.rank, 600], 1e-5)


@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_shards_that_disagree_get_the_strictest_rule(how, rng):
    def quantile(x, alpha, **pool):
        return jsm.conformal_quantile(x, alpha.min(), sample_weight=x, test_weight=x.max(), **pool)

    scores, alphas = rng.random((2, 50), np.float32), np.float32([0.25, 0.5])
    scores[1, 0] = 5
    each = functools.partial(quantile, axis_name="x")
    if how == "vmap":
        found = jax.vmap(each, out_axes=None, axis_name="x")(scores, alphas)
    else:
        mapped = jax.shard_map(each, mesh=two_devices(), in_specs=P("x"), out_specs=P())
        found = jax.jit(mapped)(*(put(two_devices(), x, "x") for x in (scores, alphas)))
    assert found == quantile(scores, alphas)
