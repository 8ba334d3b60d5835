import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from jsoftmin import segments
from tests import oracle

# Ordinary, empty, single, tied, with +inf, all +inf, with −inf, with NaN, and padding.
GROUPS = [[0.3, 0.1, 0.9], [], [5], [2, 2], [0, 1, inf], [inf, inf], [1, -inf], [nan, 1], [nan, 0]]
COUNT = len(GROUPS) - 1


def shuffled(rng, groups, dtype):
    ids = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    order = rng.permutation(len(ids))
    return np.concatenate(groups).astype(dtype)[order], ids[order]


@pytest.mark.slow_except("log_weights")
@pytest.mark.parametrize("option", ["normalize", "log_weights"])
def test_edge_cases_and_gradients_are_those_of_masked_rows(option, rng):
    costs, ids = shuffled(rng, GROUPS, np.float32)
    ids[np.isnan(costs) & (ids == COUNT)] = -1
    costs, member = np.stack([-costs, -2 * costs], 1), ids == np.arange(COUNT)[:, None]
    options = {"maximize": True, option: option != "normalize" and rng.uniform(1, 2, len(ids))}
    shared = {name: x for name, x in options.items() if name != "normalize"}

    def ragged(costs, inv_temp):
        given = costs, ids, inv_temp
        weights = segments.gibbs_weights(*given, num_segments=COUNT, **shared)
        return segments.softmin(*given, num_segments=COUNT, **options), weights

    def dense(costs, inv_temp):
        rows, where = jnp.where(member[:, None], costs.T, 0), member[:, None]
        weights = jsm.gibbs_weights(rows, inv_temp, where=where, **shared)
        values = jsm.softmin(rows, inv_temp, where=where, **options)
        return values, jnp.where(where, weights, 0).sum(0).T

    @functools.partial(jax.jit, static_argnums=0)
    def run(function, *arguments):
        values, backward, weights = jax.vjp(function, *arguments, has_aux=True)
        return values, weights, *backward(jnp.ones_like(values))

    for scale in 0, 1e-6, 3, inf:
        inv_temp = np.float32(scale * rng.uniform(1, 2, (COUNT, 2)))
        for a, b in zip(run(ragged, costs, inv_temp), run(dense, costs, inv_temp), strict=True):
            assert_allclose(a, b, 1e-5, 1e-6)


@pytest.mark.slow_except("float32")
@pytest.mark.optimized
def test_a_long_segment_among_many_short_ones_keeps_its_digits(dtype, rng):
    """Equal terms round the same way each time, so a plain scatter is 0.1% off here."""
    groups = [[0] + [0.7] * 200_000, *[[0, 1]] * 50_000]
    costs, ids = shuffled(rng, groups, dtype)
    options, long = {"num_segments": len(groups)}, oracle.Instance(dtype(groups[0]))
    rtol = 1e-5 if dtype is np.float32 else 1e-13
    for inv_temp in dtype([1e-4, 0.5, 3]):
        found = segments.softmin(costs, ids, inv_temp, **options)[:2]
        exact = [x.value(inv_temp) for x in (long, oracle.Instance([0, 1]))]
        assert_allclose(found, oracle.floats(exact), rtol)
    root = segments.threshold(costs, ids, dtype(0.3), **options)[0]
    oracle.assert_safe(long, root, dtype(0.3), dtype)


@pytest.mark.slow_except("entropy")
@pytest.mark.parametrize("criterion", ["regret", "kl", "ess", "entropy"])
def test_thresholds_are_on_the_safe_side(criterion, rng):
    groups = [np.float32(rng.permutation(n) * rng.uniform(1, 2, n)) for n in (4, 9, 40, 300)]
    costs, ids = shuffled(rng, [*groups, [], [nan, 1]], np.float32)
    tol = np.float32([0.6, 0.5, 0.4, 0.3, 0.5, 0.5])
    roots = np.asarray(segments.threshold(costs, ids, tol, num_segments=6, criterion=criterion))
    assert_array_equal(roots[4:], [0, nan])
    for group, root, limit in zip(groups, roots, tol, strict=False):
        used = oracle.measure(criterion, oracle.Instance(group), root) / oracle.exact(limit)
        used = 1 / used if criterion in ("ess", "entropy") else used
        assert 1 - 1e-4 <= used <= 1


@pytest.mark.slow
def test_weights_to_second_order_under_vmap(float64, rng):
    ids = np.array([[0, 1, 0, 1, 1, 7], [1, 1, 0, 0, 0, 1]])

    def loss(costs, inv_temp, weights):
        one = functools.partial(segments.gibbs_weights, num_segments=3, weights=weights)
        return (jax.vmap(one, (0, 0, None))(costs, ids, inv_temp) ** 2).sum()

    point = rng.random((2, 6)), np.array([0.3, 4, 0.5]), rng.uniform(1, 2, 6)
    check_grads(jax.jit(jax.value_and_grad(loss)), point, order=1, modes=["fwd"], eps=1e-6)


def test_the_gradient_of_a_threshold():
    costs, ids = np.float32([0, 3, 1, 3, nan]), [0, 1, 0, 1, 5]
    slopes = jax.grad(lambda x: segments.threshold(x, ids, 0.1, num_segments=3).sum())(costs)
    assert_allclose(slopes, [-0.068875, 0, 0.068875, 0, 0], 1e-3)


def test_memory_does_not_depend_on_the_longest_segment():
    size = 1_000_000
    arguments = (jax.ShapeDtypeStruct((size,), x) for x in (np.float32, np.int32))
    weights = jax.jit(lambda *x: segments.gibbs_weights(*x, 1.0, num_segments=size // 2))
    assert weights.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 16 * 4 * size


def test_no_entries_half_precision_and_ids_beyond_int32():
    assert_array_equal(segments.softmin([], np.int32([]), 1.0, num_segments=2), [inf, inf])
    ids = np.array([2**32, 0, -(2**32), 0])
    weights = segments.gibbs_weights(np.float16([1, 2, 3, 2]), ids, 1.0, num_segments=1)
    assert weights.dtype == np.float16
    assert_array_equal(weights, [0, 0.5, 0, 0.5])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"segment_ids": [0.0, 1.0]}, TypeError, "segment_ids must hold integers"),
        ({"segment_ids": [0]}, ValueError, "one id for each entry"),
        ({"num_segments": None}, TypeError, "static integer"),
        ({"inv_temp": [1, 2]}, ValueError, r"batch shape, \(3,\)"),
        ({"inv_temp": -1}, ValueError, "at least 0"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        segments.softmin(
            [1, 2], **{"segment_ids": [0, 1], "inv_temp": 1, "num_segments": 3} | change
        )


def test_each_segment_keeps_its_gaps_under_its_own_offset():
    ids, options = [0, 0, 1, 1, 1, -1], {"num_segments": jnp.int32(2), "where": np.arange(6) != 4}
    near, far = np.float32([0, 1, 0, 1, 0, 0]), np.array([0, 1, 2**31, 2**31 + 1, 0, 0])
    weights = segments.gibbs_weights(near, ids, 1.0, **options)
    for costs in far, far + 0.1:
        assert_allclose(segments.gibbs_weights(costs, ids, 1.0, **options), weights, 1e-6)
        assert_allclose(segments.threshold(costs, ids, 0.1, **options), 6.9216, 1e-4)
    held, tracing = jnp.ones(6), jax.jit(lambda f, x: f(x), static_argnums=0)
    for f, x in [
        (lambda x: segments.gibbs_weights(far, ids, x, weights=held, **options), 1.0),
        (lambda x: segments.gibbs_weights(far, x, 1.0, **options), jnp.array(ids)),
        (
            lambda x: segments.gibbs_weights(near, x, 0.0, log_weights=-far, **options),
            jnp.array(ids),
        ),
    ]:
        assert_allclose(tracing(f, x), weights, 1e-6)
    logs = np.r_[-far[:5], nan]  # The padding may hold anything.
    found = segments.gibbs_weights(0 * near, ids, 1.0, log_weights=logs, **options)
    assert_allclose(found, weights, 1e-6)


def test_a_vector_masks_entries_and_not_features():
    found = segments.softmin([[1, 2], [0, 0]], [0, 0], 1.0, num_segments=1, where=[True, False])
    assert_array_equal(found, [[1, 2]])


@pytest.mark.slow
def test_export_with_any_number_of_entries():
    size = jax.export.symbolic_shape("n")
    kinds = (jax.ShapeDtypeStruct(size, x) for x in (np.float32, np.int32))
    f = jax.jit(lambda *x: segments.softmin(*x, inf, num_segments=2))
    found = jax.export.export(f)(*kinds).call(np.float32([3, 1, 2]), np.int32([0, 1, 0]))
    assert_array_equal(found, [2, 1])
