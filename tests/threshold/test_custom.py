import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests import oracle

INF, NAN = np.inf, np.nan


def path_error(inv_temp, edges):
    """The soft shortest path through layers of nodes, less the shortest."""
    soft = hard = jnp.zeros_like(edges[..., 0, 0, :])
    for layer in jnp.moveaxis(edges, -3, 0):
        soft = jsm.softmin(layer + soft[..., None, :], inv_temp[..., None])
        hard = (layer + hard[..., None, :]).min(-1)
    return jsm.softmin(soft, inv_temp) - hard.min(-1)


def path_costs(edges):
    """The cost of every path through two layers. Nested soft minima equal one over these."""
    edges = np.float64(edges)
    return (edges[:, 0, None, :, :] + edges[:, 1, :, :, None]).reshape(len(edges), -1)


@pytest.mark.slow_except("float32")
def test_a_soft_shortest_path_against_all_its_paths_and_calibrated(rng, dtype):
    edges, tol = rng.random((4000, 2, 3, 3)).astype(dtype), 0.25
    roots = np.asarray(jsm.custom_threshold(path_error, tol, (0, 20), edges))
    assert roots.dtype == dtype
    paths, rtol = path_costs(edges), 1e-4 if dtype is np.float32 else 1e-12
    assert_array_equal(roots == 0, oracle.thresholds(paths, tol) == 0)
    errors = oracle.errors(paths[roots > 0], roots[roots > 0, None])
    assert tol * (1 - rtol) <= errors.min() <= errors.max() <= tol
    quantile = jax.vmap(lambda scores: jsm.conformal_quantile(scores, 0.1))
    inv_temps = np.asarray(quantile(roots[:1900].reshape(100, 19)))
    covered = np.mean([oracle.errors(paths[1900:], x) <= tol for x in inv_temps])
    assert 0.875 <= covered <= 0.925


@jax.jit
def awkward(tol, low, high, kind):
    """Each error is NaN outside the bracket."""

    def error(x):
        shapes = [1 / x, jnp.exp(-x), 1 / jnp.ceil(x), jnp.maximum(2 - x, 0)]
        return jnp.where((x < low) | (x > high), NAN, jnp.stack(shapes)[kind])

    root = jsm.custom_threshold(error, tol, (low, high))
    return root, error(root), error(root * (1 - 1e-4)), error(low), error(high)


@given(st.floats(-4, 0.5), st.sampled_from([0.0, 0.25, 3.0]), st.floats(3, 99), st.integers(0, 3))
def test_steps_and_kinks_are_solved_on_the_safe_side(log_tol, low, high, kind):
    tol = np.float32(np.exp(log_tol))
    root, error, before, at_low, at_high = map(float, awkward(tol, low, high, kind))
    if at_high > tol or (low > 0 and at_low < tol * (1 - 2e-5)):
        assert np.isnan(root)
    elif low == 0 and at_low <= tol:
        assert root == 0
    else:
        assert error <= tol
        assert error >= tol * (1 - 1e-4) or not before <= tol * (1 - 1e-4)


def soft_dtw(inv_temp, costs):
    above = [0.0] + [INF] * costs.shape[1]
    for row in costs:
        cells = [INF]
        for j, cost in enumerate(row):
            options = jnp.stack([above[j], above[j + 1], cells[j]])
            cells.append(cost + jsm.softmin(options, inv_temp, normalize=False))
        above = cells
    return above[-1]


def test_a_bracket_may_start_where_the_error_is_infinite_or_nan(dtype):
    costs, paths = dtype([[0, 0.25], [0.5, 1]]), dtype([1, 1.25, 1.5])
    root = jsm.custom_threshold(lambda x: 1 - soft_dtw(x, costs), 0.1)
    assert_allclose(np.log(np.exp(-root * (paths - 1)).sum()) / root, 0.1, 1e-4)

    def singular(at_zero):
        return jsm.custom_threshold(lambda x: jnp.where(x > 0, 1 / x, at_zero), 0.5, (0, 9))

    assert_allclose(singular(dtype([INF, NAN])), 2, 1e-4)


def test_no_evaluation_lies_outside_the_bracket():
    seen = []

    def total(scale):
        def error(x):
            jax.debug.callback(lambda x: seen.append(np.float64(x)), x)
            return scale / (jnp.floor(x * 8) + x + 1)

        return jnp.nansum(jsm.custom_threshold(error, 0.2, (low, 1.1)))

    low = np.array([0.35, 0.35, 0.35, 0])  # In float32 0.35 rounds down, and 1.1 up.
    gradient = jax.grad(total)(jnp.array([0.01, 1.3, 100, 0.01]))
    jax.effects_barrier()
    assert len(seen) > 20
    assert (np.array(seen) >= low).all()
    assert np.max(seen) <= 1.1
    assert_array_equal(gradient != 0, [False, True, False, False])


def test_ends_and_traced_nonsense():
    cases = np.array(
        [  # tol, low, high, scale, Λ
            [0.5, 0, 8, 1, 1],
            [0.5, 0, 1, 1, 1],
            [0.5, 1, 8, 1, 1],
            [0.5, 1, 1, 1, 1],
            [1.0, 0, 8, 1, 0],
            [INF, 0, 8, 1, 0],
            [0.5, 2, 8, 1, NAN],
            [0.5, 0, 0.5, 1, NAN],
            [0.5, 0, 8, NAN, NAN],
            [0.0, 0, 8, 0, NAN],
            [0.5, -0.5, 8, 1, NAN],
            [0.5, 8, 0, 1, NAN],
            [0.5, 0, INF, 1, 1],
            [0.5, 0, INF, 1e20, 2e20],
            [0.5, 3, INF, 50, 99],
            [0.5, 0, INF, INF, INF],
            [0.5, 0, INF, NAN, NAN],
        ],
        np.float32,
    )

    def one(tol, low, high, scale):
        return jsm.custom_threshold(lambda x: scale / (1 + x), tol, (low, high))

    for f in (one, jax.vmap(one)):
        assert_allclose(jax.jit(f)(*cases.T[:4]), cases[:, 4], 1e-4)


def test_an_error_that_moves_the_wrong_way_has_no_root():
    assert np.isnan(jsm.custom_threshold(lambda x: x, 0.3))


def test_an_error_that_rises(dtype):
    cases = [  # tol, low, high, scale, Λ
        [0.5, 0, INF, 1, 1],
        [0.2, 0, INF, 1e-9, 2.5e8],
        [0.2, 0, INF, 1e9, 2.5e-10],
        [0.2, 0.1, 8, 1, 0.25],
        [0.2, 0, 8, 1, 0.25],
        [2.0, 0, INF, 1, INF],
        [1e-4, 0, INF, 1, 0],
        [0.2, 0, 0.2, 1, NAN],
        [0.2, 0.3, INF, 1, NAN],
        [0.2, 0, INF, NAN, NAN],
    ]
    tol, low, high, scale, expected = dtype(cases).T

    def error(x, scale):
        return jnp.maximum(1 - 1 / (1 + scale * jnp.minimum(x, 1e20)), 1e-3)

    roots, slopes = jax.jvp(
        lambda scale: jsm.custom_threshold(error, tol, (low, high), scale, rises=True),
        (scale,),
        (np.nan_to_num(scale),),
    )
    assert_allclose(roots, expected, 1e-4)
    assert (error(roots, scale) <= tol)[:6].all()
    assert_allclose(slopes[:7], [*-expected[:5], 0, 0], 1e-4)


def test_an_eager_call_with_a_new_function_and_new_numbers_compiles_nothing(caplog):
    def solve(gap, shift):
        costs = np.float32([0, gap])
        return jsm.custom_threshold(lambda x: jsm.softmin(costs + shift, x) - shift, 0.1 * gap)

    solve(1.0, 0.0)
    with jax.log_compiles():
        root = solve(2.0, 0.25)
    assert "Compiling" not in caplog.text
    assert_allclose(root, 6.921614 / 2, 1e-4)


def test_inside_shard_map_only_the_error_need_vary():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def roots(scale):
        return jsm.custom_threshold(lambda x: scale / x, 0.5)

    assert_allclose(jax.jit(roots)(np.float32([1, 300])), [2, 600], 1e-4)


def test_second_derivatives_in_tol_arguments_and_closed_over_values_inside_a_scan(float64):
    def root(point):
        def error(x, given):
            return jnp.exp(-point[2] * x) * given["scale"] / x ** given["power"]

        def step(carry, power):
            arguments = {"scale": carry, "power": power}
            return jsm.custom_threshold(error, point[0], (0.01, 50), arguments), None

        return jax.lax.scan(step, point[1], jnp.array([1]))[0]

    def exact(tol, scale, rate):
        return mp.lambertw(scale * rate / tol) / rate

    point, unit = (0.1, 2.0, 0.7), np.eye(3, dtype=int)
    slope = functools.partial(mp.diff, exact, point)
    first = oracle.floats([slope(tuple(i)) for i in unit])
    second = oracle.floats([[slope(tuple(i + j)) for i in unit] for j in unit])
    both = jax.jacfwd(lambda x: (jax.grad(root)(x),) * 2, has_aux=True)
    hessian, gradient = jax.jit(both)(np.array(point))
    assert_allclose(gradient, first, 1e-10)
    assert_allclose(hessian, second, 1e-10)


def test_an_eager_derivative_in_a_python_number():
    slope = jax.grad(lambda tol: jsm.custom_threshold(jnp.reciprocal, tol, (0, 9)))(0.5)
    assert_allclose(slope, -4, 1e-4)


def test_a_changed_closure_is_seen_and_float32_stays_float32(float64):
    def error(x):
        return jnp.array(scale, np.float32) / x

    for scale in (1, 2):
        root = jsm.custom_threshold(error, 0.5, (0, 9))
        assert root.dtype == np.float32
        assert_allclose(root, 2 * scale, 1e-4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0.1, 0.1, (0, 1)), TypeError, "error_fn must be a function"),
        ((jnp.negative, 0, (0, 1)), ValueError, "tol must be positive"),
        ((jnp.negative, 1, 5), TypeError, "bracket must be a pair"),
        ((jnp.negative, 1, (-1, 1)), ValueError, "bracket must be finite"),
        ((jnp.negative, 1, (INF, INF)), ValueError, "bracket must be finite"),
        ((jnp.negative, 1, (2, 1)), ValueError, "high end must be at least"),
        ((jnp.negative, [1, 2], (0, [1, 2, 3])), ValueError, "do not broadcast"),
        ((jnp.sum, [1, 2], (0, 1)), ValueError, "one error for each inv_temp"),
        ((lambda x: 1j * x, 1, (0, 1)), TypeError, "error_fn must hold real"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jsm.custom_threshold(*arguments)
