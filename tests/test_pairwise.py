import functools
import re

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import pairwise
from jsoftmin._backend import blocks, pair_program, unrolling
from tests import oracle

N, M = 11, 7


@pytest.fixture(autouse=True)
def small_blocks(request, monkeypatch):
    """Blocks of 4 rows, so that the 11 need a loop and padding."""
    if "full_size" not in request.node.name:
        for name in "_VALUE_PAIRS", "_DERIVATIVE_PAIRS":
            monkeypatch.setattr(blocks, name, (5 * M, 5 * M))


def squared(a, b):
    return jnp.sum((a - b) ** 2)


def clouds(rng, dtype=np.float32, n=N, m=M):
    return rng.random((n, 2)).astype(dtype), rng.random((m, 2)).astype(dtype)


def table(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def gibbs(costs, inv_temp, weights=1.0):
    terms = weights * np.exp(-inv_temp * (costs - costs.min(1, keepdims=True)))
    return terms / terms.sum(1, keepdims=True)


def pulled_back(by_costs, x, y):
    """From a gradient in the squared distances to those in x and y."""
    terms = 2 * by_costs[..., None] * (x[:, None] - y[None])
    return terms.sum(1), -terms.sum(0)


def threshold_by_costs(costs, roots):
    """−(∂E/∂ρ)/(∂E/∂λ), where ∂E/∂λ = (Σ p·δ − E)/λ."""
    costs, roots = costs.astype(float), np.asarray(roots, float)[:, None]
    p, excess = gibbs(costs, roots), costs - costs.min(1, keepdims=True)
    slope = ((p * excess).sum(1, keepdims=True) - oracle.errors(costs, roots)[:, None]) / roots
    return -(p - (excess == 0)) / slope


def assert_close(actual, expected, tolerance=2e-5):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, tolerance, tolerance, equal_nan=False)


def test_values_against_the_oracle(dtype):
    @hypothesis.settings(max_examples=25)
    @hypothesis.given(st.integers(0, 2**32), st.sampled_from([0, 1e-6, 0.3, 40, 1e9, np.inf]))
    def check(seed, inv_temp):
        rng = np.random.default_rng(seed)
        x, y = (np.round(64 * a) for a in clouds(rng, dtype))  # The costs are exact.
        weights, where = rng.integers(1, 4, M), rng.random((N, M)) < 0.7
        where[:, seed % M] = True
        found = jsm.pairwise_softmin(squared, x, y, inv_temp, weights=weights, where=where)
        rows = zip(table(x, y), where, strict=True)
        exact = [oracle.Instance(c[k], weights[k]).value(inv_temp) for c, k in rows]
        assert found.dtype == dtype
        assert_allclose(found, oracle.floats(exact), 1e-5 if dtype is np.float32 else 1e-13)

    check()


@pytest.mark.parametrize(("n", "m"), [(0, M), (1, 1), (101, 2), (2, 101)])
def test_any_size(n, m, rng):
    x, y = clouds(rng, n=n, m=m)
    found = jsm.pairwise_softmin(squared, x, y, 3.0, maximize=True, normalize=False)
    chex.assert_shape(found, (n,))
    assert_close(found, np.log(np.exp(3 * table(x, y)).sum(1)) / 3)


def test_pytrees_and_bad_rows(rng):
    x, y = clouds(rng)
    kinds, prices = rng.integers(3, size=M), jnp.array([0.0, 0.5, np.inf])
    kinds[:2], x[3], inv_temp = (0, 2), np.nan, np.linspace(1, 5, N)
    found = jsm.pairwise_softmin(
        lambda a, b: squared(a["at"], b[0]) + prices[b[1]],
        {"at": x},
        (y, kinds),
        inv_temp,
        where=np.arange(N)[:, None] != 5,
    )
    costs = table(x, y) + np.asarray(prices)[kinds]
    expected = -np.log(np.exp(-inv_temp[:, None] * costs).mean(1)) / inv_temp
    expected[5] = np.inf
    assert_allclose(found, expected, 1e-5)
    assert np.flatnonzero(np.isnan(found)).tolist() == [3]


@pytest.mark.slow
def test_second_derivatives_in_every_argument(float64, rng):
    def lazy(x, y, inv_temp, weights, scale):
        return jsm.pairwise_softmin(
            lambda a, b: scale * squared(a, b), x, y, inv_temp, weights=weights
        )

    def dense(x, y, inv_temp, weights, scale):
        terms = weights * jnp.exp(-inv_temp * scale * table(x, y))
        return -jnp.log(terms.sum(1) / weights.sum()) / inv_temp

    at = (*clouds(rng, float), np.array(3.0), 1 + rng.random(M), np.array(1.5))
    along = tuple(rng.normal(size=a.shape) for a in at)

    def derivatives(f):
        gradient = jax.value_and_grad(lambda at: jnp.sin(f(*at)).sum())
        return jax.jit(lambda at: jax.jvp(gradient, (at,), (along,)))(at)

    assert_close(derivatives(lazy), derivatives(dense), 1e-11)


def test_dead_pairs_reach_no_gradient(rng):
    """A root has no slope at i == j, a barrier none at its wall, and the padding holds NaN."""
    points, walls = rng.random((N, 2), np.float32), np.ones(N, np.float32)
    real = np.arange(N) >= 4  # The first block is all padding.
    points[~real], walls[5] = np.nan, 0

    def lazy(points, scale):
        cloud = points, walls, np.arange(N)
        values = jsm.pairwise_softmin(
            lambda a, b: jnp.sqrt(scale * squared(a[0], b[0])) - scale * jnp.log(b[1]),
            cloud,
            cloud,
            2.0,
            where=lambda a, b: (a[2] != b[2]) & (a[2] >= 4) & (b[2] >= 4),
        )
        return jnp.where(real, values, 0).sum()

    value, (by_points, by_scale) = jax.jit(jax.value_and_grad(lazy, (0, 1)))(points, 1.0)
    kept, others = points[real], 1 - np.eye(real.sum())
    distances, prior = np.sqrt(table(kept, kept)), others * walls[real]
    p = gibbs(distances, 2.0, prior)
    assert_close(value, -np.log((prior * np.exp(-2 * distances)).sum(1) / others.sum(1)).sum() / 2)
    assert_close(by_points[real], sum(pulled_back(p / (2 * distances + 1 - others), kept, kept)))
    assert_close(by_scale, (p * distances).sum() / 2)
    assert_array_equal(by_points[~real], 0)


@pytest.mark.slow
def test_an_infinite_wide_cost_and_a_weightless_nan(rng):
    x, y = rng.random((N, 20), np.float32), rng.random((M, 20), np.float32)
    gates, weights = np.arange(M, dtype=np.float32), np.arange(M)[::-1]
    y[-1] = np.nan

    def total(x, y, power):
        def value(a, b):
            return a @ b[0] + power * jnp.log(b[1])

        return jsm.pairwise_softmin(value, x, (y, gates), 1.0, weights=weights, maximize=True).sum()

    with jax.checking_leaks():
        by_x, by_y, by_power = jax.jit(jax.grad(total, (0, 1, 2)))(x, y, 1.0)
    p = gibbs(-x @ y[1:-1].T, 1.0, (weights * gates)[1:-1])
    assert_close((by_x, by_y[1:-1]), (p @ y[1:-1], p.T @ x))
    assert_close(by_power, (p @ np.log(gates[1:-1])).sum())
    assert_array_equal(by_y[:: M - 1], 0)


def test_gibbs_mean_and_its_gradient_ignore_masked_values(rng):
    (x, y), values, by_mean = clouds(rng), rng.random((M, 3, 2)), rng.random((N, 3, 2))
    mask = np.tri(N, M, -1, dtype=bool) & (np.arange(M) != 2)  # The first row has no candidate.
    prior = rng.normal(size=M)
    spoiled = np.float32(np.where(np.arange(M)[:, None, None] == 2, np.nan, values))

    @jax.jit
    def run(*arguments):
        mean = functools.partial(pairwise.gibbs_mean, squared, log_weights=prior, where=mask)
        means, backward = jax.vjp(mean, *arguments)
        return means, backward(np.float32(by_mean))

    p = np.concatenate([np.zeros((1, M)), gibbs(table(x, y)[1:], 3, np.exp(prior) * mask[1:])])
    by_p = np.einsum("iab,jab->ij", by_mean, values)
    by_logits = p * (by_p - (p * by_p).sum(1, keepdims=True))
    by_values, by_inv_temp = np.tensordot(p.T, by_mean, 1), -(by_logits * table(x, y)).sum()
    slopes = *pulled_back(-3 * by_logits, x, y), by_values, by_inv_temp
    assert_close(run(x, y, spoiled, 3.0), (np.tensordot(p, values, 1), slopes))
    spoiled[4, 0, 0] = np.inf
    assert_array_equal(np.isnan(run(x, y, spoiled, 3.0)[0]).all((1, 2)), mask[:, 4])
    with pytest.raises(ValueError, match="y has 7 points"):
        pairwise.gibbs_mean(squared, x, y, values[1:], 1.0)


def test_full_size_gibbs_mean_stores_no_matrix():
    def loss(*arguments):
        return pairwise.gibbs_mean(squared, *arguments, 2.0).sum()

    points = jax.ShapeDtypeStruct((30_000, 3), np.float32)
    compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(points, points, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 30_000**2 / 100


def test_an_empty_sample(rng):
    x, y = clouds(rng, n=0)
    result = pairwise.calibrate(squared, x, y, 0.05)
    assert (result.is_fallback, result.num_instances) == (True, 0)
    assert_array_equal(jax.grad(lambda y: jsm.pairwise_softmin(squared, x, y, 1.0).sum())(y), 0)


def test_vmap_over_padded_clouds(rng):
    x, y = clouds(rng)
    where = np.arange(M) >= np.array([[2], [M]])  # The second cloud is empty.
    ys = np.where(where[..., None], y, np.nan)

    def total(x, ys, scale):
        def one(y, where):
            return jsm.pairwise_softmin(lambda a, b: scale * squared(a, b), x, y, 2.0, where=where)

        values = jax.vmap(one)(ys, where)
        return jnp.where(values < jnp.inf, values, 0).sum()

    by_x, by_ys, by_scale = jax.jit(jax.grad(total, (0, 1, 2)))(x, ys, 1.0)
    p = gibbs(table(x, y[2:]), 2.0)
    assert_close((by_x, by_ys[0, 2:]), pulled_back(p, x, y[2:]))
    assert_close(by_scale, (p * table(x, y[2:])).sum())
    assert_array_equal(by_ys[~where], 0)


def test_half_precision_gradients_are_summed_in_float32():
    x, y = jnp.ones(4000, jnp.bfloat16), jnp.ones(M, jnp.bfloat16)
    value, by_y = jax.jit(
        jax.value_and_grad(lambda y: jsm.pairwise_softmin(jnp.multiply, x, y, 1.0).sum())
    )(y)
    assert value.dtype == by_y.dtype == jnp.bfloat16
    assert_allclose(by_y.astype(float), 4000 / M, 0.02)


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_thresholds_are_on_the_safe_side(dtype, rng):
    x, y = (np.round(64 * a) for a in clouds(rng, dtype))
    tol = np.linspace(1, 100, N).astype(dtype)
    roots = pairwise.threshold(squared, x, y, tol)
    errors = [oracle.Instance(c).error(at) for c, at in zip(table(x, y), roots, strict=True)]
    assert all(error <= float(limit) for error, limit in zip(errors, tol, strict=True))
    assert_allclose(oracle.floats(errors), tol, 1e-4 if dtype is np.float32 else 1e-12)


def test_threshold_gradient(rng, monkeypatch):
    monkeypatch.setattr(blocks, "_SLOW_COLUMNS", M)
    x, y = clouds(rng)
    gradient = jax.jit(jax.grad(lambda xy: pairwise.threshold(squared, *xy, 0.05).sum()))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = gradient((x, y))
        products = re.findall(r"dot_general.*", gradient.lower((x, y)).as_text())
    assert products
    assert all("[HIGHEST, HIGHEST]" in product for product in products)
    by_costs = threshold_by_costs(table(x, y), oracle.thresholds(table(x, y), 0.05))
    assert_close(found, pulled_back(by_costs, x, y), 1e-3)


def test_calibration_by_group_and_its_gradient(rng):
    x, y = clouds(rng)
    groups, real = np.arange(N) % 2, np.arange(N) > 0
    padded = np.where(real[:, None], x, np.nan)

    def total(xy):
        options = {"where": real[:, None], "groups": groups, "num_groups": 2}
        result = pairwise.calibrate(squared, *xy, 0.05, 0.4, **options)
        return result.inv_temp.sum(), result

    gradient, result = jax.jit(jax.grad(total, has_aux=True))((padded, y))
    roots = oracle.thresholds(table(x, y), 0.05)
    expected = [np.sort(roots[real & (groups == group)])[3] for group in (0, 1)]
    assert_allclose(result.inv_temp, expected, 1e-4)
    assert (result.rank.tolist(), result.num_instances.tolist()) == ([4, 4], [5, 5])
    by_costs = threshold_by_costs(table(x, y), roots) * np.isin(roots, expected)[:, None]
    assert_close(gradient, pulled_back(by_costs, x, y), 1e-3)


def test_coverage_fallback_and_a_named_pair(rng):
    x, y = clouds(rng)
    result = pairwise.calibrate(squared, x, y, 0.05, 0.25)
    assert_allclose(result.inv_temp, np.sort(oracle.thresholds(table(x, y), 0.05))[8], 1e-4)
    assert_allclose(pairwise.coverage(squared, x, y, result.inv_temp, 0.05), 9 / N)
    too_few = pairwise.calibrate(squared, x, y, 0.05, 0.01)
    assert too_few.is_fallback
    assert_allclose(too_few.inv_temp, np.log(M) / 0.05, 1e-4)
    x[6, 1] = np.nan
    assert np.isnan(pairwise.coverage(squared, x, y, result.inv_temp, 0.05))
    with pytest.raises(ValueError, match=r"cost_fn\(x\[6\], y\[0\]\) is nan"):
        pairwise.calibrate(squared, x, y, 0.05, 0.25)


def test_another_criterion_pooled_over_a_mapped_axis(rng):
    x, y = clouds(rng, n=2 * N)
    calibrate = functools.partial(
        pairwise.calibrate, squared, y=y, tol=0.8, alpha=0.2, criterion="ess", axis_name="part"
    )
    result = jax.vmap(calibrate, axis_name="part", out_axes=None)(x.reshape(2, N, 2))
    sizes = 1 / (M * (gibbs(table(x, y), float(result.inv_temp)) ** 2).sum(1))
    assert (result.rank, result.num_instances) == (19, 2 * N)
    assert_allclose(np.sort(sizes)[-19], 0.8, 1e-4)


@pytest.mark.slow_except("Explicit")
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
def test_sharded_rows_stay_put(kind, rng):
    axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])
    x, y = clouds(rng, n=2 * N)
    real = np.arange(2 * N) < N + 4  # The second device has a block of nothing but padding.

    def values(x, real, y, scale):
        def cost(a, b):
            return scale * squared(a, b)

        return jnp.where(real, jsm.pairwise_softmin(cost, x, y, 2.0, where=real[:, None]), 0)

    specs = jax.P("rows"), jax.P("rows"), jax.P(), jax.P()
    if kind == "shard_map":
        values = jax.shard_map(values, mesh=mesh, in_specs=specs, out_specs=jax.P("rows"))
    given = np.where(real[:, None], x, np.nan), real, y, np.float32(1)
    given = jax.device_put(given, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda *given: values(*given).sum(), (0, 2, 3)))
        compiled = gradient.lower(*given).compile()
    p = gibbs(table(x, y), 2.0) * real[:, None]
    assert_close(compiled(*given), (*pulled_back(p, x, y), (p * table(x, y)).sum()))
    text = compiled.as_text()
    assert not re.search(r"all-gather|all-to-all|collective-permute", text)
    assert re.search(r'"known_trip_count":\{"n":"3"\}', text), "each device loops over its 11 rows"


@pytest.mark.slow
def test_full_size_memory_and_export():
    def loss(x, y):
        return jsm.pairwise_softmin(squared, x, y, 30.0).mean()

    shapes = [jax.ShapeDtypeStruct((n, 3), np.float32) for n in (20_000, 100_000)]
    traced = jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*shapes)
    assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 256e6
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    sizes = [np.prod(list(map(int, x.split("x")))) for x in set(re.findall(r"<([\dx]+)x\D", text))]
    assert 2**22 < max(sizes) <= 2**24


def test_full_size_a_branch_does_not_copy_a_shared_matrix():
    def planned(choose):
        def loss(w, x, y):
            return jsm.pairwise_softmin(functools.partial(choose, w), x, y, 1.0).sum()

        shapes = [jax.ShapeDtypeStruct((n, 128), np.float32) for n in (128, 4000, 4000)]
        return jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    branch = planned(lambda w, a, b: jax.lax.cond(a[0] > b[0], lambda: a @ w @ b, lambda: 0.0))
    assert branch < 64 * 2**20


def test_a_branch_that_is_not_taken_reaches_no_gradient(rng):
    """Its root is of a negative number, or its point holds NaN."""
    x, y, w = (rng.normal(size=(n, 5)).astype(np.float32) for n in (N, M, 5))
    y[2] = np.nan

    def cost(w, a, b):
        def known():
            return jax.lax.cond(a @ w @ b > 0, lambda: jnp.sqrt(a @ w @ b), lambda: 0.0)

        return jax.lax.cond(jnp.isnan(b[0]), lambda: 1.0, known)

    def total(w, x):
        return jsm.pairwise_softmin(functools.partial(cost, w), x, y, 1.0).sum()

    by_w, by_x = jax.jit(jax.grad(total, (0, 1)))(w, x)
    filled = np.nan_to_num(y)
    costs = np.sqrt(np.maximum(x @ w @ filled.T, 0))
    slopes = gibbs(costs + np.isnan(y[:, 0]), 1.0) / np.where(costs > 0, 2 * costs, np.inf)
    assert_close((by_w, by_x), (x.T @ slopes @ filled, slopes @ filled @ w.T), 1e-4)


def distance(a, b):
    return abs(a - b)


SECONDS = 1.7e9 + np.arange(5.0)
BIG, INDEX = np.int64(2**32 + 5), np.arange(5)


@pytest.mark.parametrize(
    ("cost", "x", "y", "message"),
    [
        (distance, np.array([BIG]), np.array([5]), "x must be within int32"),
        (distance, SECONDS[4:], SECONDS[:1], "x with y holds float64"),
        (distance, np.ones(1), np.r_[np.zeros(20), SECONDS, 1e30, np.nan], "y holds float64"),
        (distance, np.ones(1), 1.7e9 + np.linspace(0, 3e7, 99), "y holds float64"),
        (squared, np.ones((1, 2)), np.c_[INDEX, 1e6 + INDEX / 7], "y holds float64"),
        (distance, np.array([1.7e9 + 5]), np.array([1_700_000_000]), "x with y holds float64"),
    ],
)
def test_numbers_that_32_bits_would_spoil_are_refused(cost, x, y, message):
    with pytest.raises(ValueError, match=f"{message}.*jax_enable_x64"):
        jsm.pairwise_softmin(cost, x, y, 1.0)


def test_64_bits_hold_those_numbers(float64):
    assert jsm.pairwise_softmin(distance, np.array([BIG]), np.array([5]), 1.0) == 2**32
    assert jsm.pairwise_softmin(distance, SECONDS[4:], SECONDS[:1], 1.0) == 4


def test_numbers_that_merely_round_are_accepted(rng):
    y = np.c_[1e9 * rng.random(M), 290 + rng.random(M), 1 + 1e-15 * rng.random(M), [1e30] * M]
    prices = np.array([0.1, 0.2, 1e15])

    def cost(a, b):
        return a[1] - b[1] + jnp.asarray(prices)[0] * jnp.asarray(SECONDS - SECONDS[0])[1]

    assert_close(jsm.pairwise_softmin(cost, y, y, np.inf), y[:, 1] - y[:, 1].max() + 0.1, 1e-4)


def test_export_with_symbolic_sizes(rng):
    n, m = jax.export.symbolic_shape("n, m")
    shapes = [jax.ShapeDtypeStruct((size, 2), np.float32) for size in (n, m)]
    softmin = jax.jit(lambda x, y: jsm.pairwise_softmin(squared, x, y, 2.0))
    exported = jax.export.export(softmin, platforms=("cpu", "cuda", "tpu"))(*shapes)
    x, y = clouds(rng)
    assert_close(exported.call(x, y), -np.log(np.exp(-2 * table(x, y)).mean(1)) / 2)


@pytest.mark.parametrize("loop", ["scan", "while"])
def test_a_changed_closure_is_seen_and_compiles_nothing(loop, rng, caplog):
    x, y = clouds(rng)
    state = {}

    def cost(a, b):
        scale, gaps = state["scale"], a - b + state["shift"]
        if loop == "scan":
            total = jax.lax.scan(lambda c, gap: (c + scale * gap, None), 0.0, jax.nn.relu(gaps))[0]
        else:
            factor = jax.lax.while_loop(lambda c: c < scale, lambda c: c + scale, 0.0)
            total = factor * jnp.maximum(gaps, 0).sum()
        return jax.lax.cond(a[0] > 0.5, lambda: scale * total, lambda: scale)

    for scale in 1.0, 2.0, 3.0:
        state.update(scale=scale, shift=np.full(2, scale / 9, np.float32))
        with jax.log_compiles(scale > 1):
            found = jsm.pairwise_softmin(cost, x, y, np.inf)
        total = np.maximum(x[:, None] - y + scale / 9, 0).sum(-1)
        assert_close(found, np.where(x[:, 0] > 0.5, scale**2 * total.min(1), scale))
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


def with_slope(slope):
    cost = jax.custom_jvp(lambda a, b: a[0] - b[0])
    cost.defjvp(lambda primals, tangents: (cost(*primals), slope * tangents[0][0]))
    return cost


@pytest.mark.parametrize(
    "family",
    [
        lambda k: lambda a, b: (a - b)[k],
        lambda k: lambda a, b: a[0] ** (k + 0.5),
        lambda k: lambda a, b: jax.lax.fori_loop(0, 2, lambda _, c: c ** (k + 2), a[0]),
        with_slope,
    ],
)
def test_programs_are_equal_only_if_they_compute_the_same(family, rng):
    x, y = map(jnp.asarray, clouds(rng))
    first, again, other = (pair_program.trace("cost_fn", family(k), x, y)[0] for k in (0, 0, 1))
    assert first == again
    assert hash(first) == hash(again)
    assert first != other


def test_unrolled_operations_equal_the_originals(rng):
    metric, wide = rng.random((3, 3), np.float32), rng.random((3, 40), np.float32)
    key, split = jax.random.key(0), lambda i, key: jax.random.fold_in(key, i)
    costs = [
        lambda a, b: jnp.linalg.norm(a[0] - b),
        lambda a, b: (a[1] - b) @ metric @ (a[0] - b),
        lambda a, b: jnp.einsum("ij,ij->i", a, a * b)[1] + (a.T @ a[:, 0]) @ b,
        lambda a, b: jnp.where(a > b, a, 2).mean(0)[::2].sum() + jnp.any(a[1] < b / 2),
        lambda a, b: jnp.concatenate([a.reshape(-1), b])[4:7] @ b + sum(b),
        lambda a, b: jnp.tanh(b @ wide).max() * jnp.sort(a[0] - b)[1] + a[jnp.argmax(b) // 2, 0],
        lambda a, b: jax.lax.scan(lambda c, v: (c * v + 0.5, (c, v)), b, a, reverse=True)[1][
            0
        ].sum(),
        lambda a, b: jax.lax.scan(lambda c, v: ((c[0], c[1] * v[0]), v), (b, 2.0), a)[0][1],
        lambda a, b: jax.lax.switch(jnp.argmax(b), [jnp.sin, jnp.cos, lambda _: 1.5], a[0, 0]),
        lambda a, b: jax.lax.cond(b[0] > 0.5, lambda: (b @ wide).max(), lambda: a[0] @ wide[:, 0]),
        lambda a, b: jax.random.uniform(jax.lax.fori_loop(0, 2, split, key), dtype=a.dtype),
    ]

    def all_costs(a, b):
        return [cost(a, b) for cost in costs]

    def unrolled(x, y):
        points = [unrolling.split(x)], [unrolling.split(y)]
        traced = [pair_program.trace("cost_fn", cost, x, y) for cost in costs]
        return [jax.vmap(functools.partial(*pair))(*points) for pair in traced]

    x, y = rng.random((5, 2, 3), np.float32), rng.random((5, 3), np.float32)
    assert_close(jax.jit(unrolled)(x, y), jax.jit(jax.vmap(all_costs))(x, y))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cost_fn": None}, TypeError, "cost_fn must be a function"),
        ({"cost_fn": jnp.subtract}, ValueError, r"one scalar .* got shape \(2,\)"),
        ({"cost_fn": lambda a, b: 1j * a[0]}, TypeError, "real number"),
        ({"x": [0.0, 1.0]}, ValueError, "x must be an array"),
        ({"y": (np.ones(2), np.ones(3))}, ValueError, "y must be an array"),
        ({"y": np.ma.masked_equal(np.eye(2), 0)}, TypeError, "masked array"),
        ({"y": list(np.ma.masked_equal(np.eye(2), 0))}, TypeError, "masked array"),
        ({"y": np.ones((0, 2))}, ValueError, "no candidates"),
        ({"inv_temp": -1.0}, ValueError, "inv_temp must be"),
        ({"inv_temp": np.ones(M)}, ValueError, "inv_temp has shape"),
        ({"weights": np.ones(N)}, ValueError, "weights has shape"),
        ({"weights": -np.ones(M)}, ValueError, "non-negative"),
        ({"weights": np.ones(M), "normalize": False}, ValueError, "no weights"),
        ({"where": np.ones(N, bool)}, ValueError, "where has shape"),
        ({"where": squared}, TypeError, "must return a Boolean"),
    ],
)
def test_bad_arguments(change, error, message, rng):
    x, y = clouds(rng)
    with pytest.raises(error, match=message):
        jsm.pairwise_softmin(**{"cost_fn": squared, "x": x, "y": y, "inv_temp": 1.0, **change})
