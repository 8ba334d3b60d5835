"""Every schedule and every JAX transformation gives the same answers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests import geometries, oracle
from tests.backend.functions import FUNCTIONS, assert_close, every_function, with_gradient


@pytest.mark.slow_except("8192x20", "17x33001")
@pytest.mark.optimized
@pytest.mark.parametrize(
    "shape",
    [
        (1500, 3),
        (4097, 2),
        (140_001, 4),
        (8192, 20),
        (22_001, 25),
        (9001, 63),
        (5300, 100),
        (17, 33_001),
    ],
)
def test_tiles_cover_every_row(shape, rng):
    costs = geometries.mixed(rng, *shape)
    inv_temp = np.float32(np.exp(rng.uniform(-6, 4, (shape[0], 1))))
    errors = oracle.errors(costs, inv_temp)
    assert_allclose(jsm.relaxation_error(costs, inv_temp[:, 0]), errors, 1e-5, 1e-30)
    weights = np.exp(-inv_temp * (np.float64(costs) - costs.min(-1, keepdims=True)))
    weights /= weights.sum(-1, keepdims=True)
    assert_allclose(jsm.gibbs_weights(costs, inv_temp[:, 0]), weights, 2e-5, 1e-11)

    roots = np.asarray(jsm.threshold(costs, 0.1))
    errors = oracle.errors(costs, np.maximum(roots, 1e-30)[:, None])
    assert (errors <= np.float32(0.1)).all()
    assert (errors[roots > 0] >= 0.1 * (1 - 1e-4)).all()


@pytest.mark.slow_except("900x33x20")
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((7, 90_001), 0),
        ((300, 2001), 0),
        ((40_001, 17), 0),
        ((2, 30, 70, 131), 1),
        ((900, 33, 20), 1),
    ],
)
def test_candidates_on_an_earlier_axis(shape, axis, rng):
    rows = geometries.mixed(rng, np.prod(shape) // shape[axis], shape[axis])
    rows = rows.reshape(*np.delete(shape, axis), -1)
    costs, inv_temp = np.moveaxis(rows, -1, axis), np.exp(rng.uniform(-4, 4, rows.shape[:-1]))
    inv_temp = np.float32(inv_temp)
    errors = oracle.errors(rows, inv_temp[..., None])
    assert_allclose(jsm.relaxation_error(costs, inv_temp, axis=axis), errors, 1e-5, 1e-30)
    if axis:
        where = np.moveaxis(np.arange(shape[axis]) < np.full((*rows.shape[:-1], 1), 9), -1, axis)
        errors = oracle.errors(rows[..., :9], inv_temp[..., None])
        masked = jsm.relaxation_error(costs, inv_temp, axis=axis, where=where)
        assert_allclose(masked, errors, 1e-5, 1e-30)
    assert_allclose(
        np.moveaxis(jsm.gibbs_weights(costs, inv_temp, axis=axis), axis, -1),
        jax.nn.softmax(-inv_temp[..., None] * (rows - rows.min(-1, keepdims=True))),
        2e-5,
        1e-11,
    )
    roots = np.asarray(jsm.threshold(costs, 0.1, axis=axis))
    errors = oracle.errors(rows, np.maximum(roots, 1e-30)[..., None])
    assert (errors <= np.float32(0.1)).all()
    assert (errors[roots > 0] >= 0.1 * (1 - 1e-4)).all()
    if len(shape) == 2:
        result = jsm.calibrate(costs, 0.1, axis=axis)
        assert_allclose(result.inv_temp, np.sort(roots)[result.rank - 1], 1e-5)


@pytest.mark.parametrize("shape", [(30, 1001, 20), (3, 2001, 100)])
def test_tiles_with_partly_shared_masks_and_priors(shape, rng):
    costs = rng.random(shape, np.float32)
    where, weights = rng.random((shape[0], 1, shape[2])) < 0.8, rng.random(shape[2])
    mass = weights * where / (weights * where).sum(-1, keepdims=True)
    expected = -np.log((mass * np.exp(-5.0 * costs)).sum(-1)) / 5
    assert_allclose(jsm.softmin(costs, 5, weights=weights, where=where), expected, 1e-5)


@pytest.mark.slow_except("threshold")
@every_function
def test_vmap_scan_and_checkpoint(f, rng):
    costs, values = rng.random((3, 12, 5), np.float32), np.float32([0.05, 0.1, 0.2])
    g = with_gradient(f)

    def looped(pairs):
        return jax.tree.map(lambda *x: np.stack(x), *(g(x, t) for x, t in pairs))

    expected = looped(zip(costs, values, strict=True))
    assert_close(jax.vmap(g)(costs, values), expected)
    assert_close(
        jax.lax.map(lambda x: with_gradient(jax.checkpoint(f))(*x), (costs, values)), expected
    )
    assert_close(jax.vmap(g, (None, 0))(costs[0], values), looped((costs[0], t) for t in values))


@pytest.mark.slow_except("softmin")
@pytest.mark.parametrize("name", ["softmin", "threshold"])
def test_second_derivatives_through_scan_and_vmap(name, rng):
    f, costs = FUNCTIONS[name], rng.random((2, 4), np.float32)
    expected = jax.hessian(lambda x: f(x, 0.1).sum())(costs)
    assert_close(jax.hessian(lambda x: jax.lax.map(lambda r: f(r, 0.1), x).sum())(costs), expected)
    assert_close(jax.hessian(lambda x: jax.vmap(f, (0, None))(x, 0.1).sum())(costs), expected)


def test_an_empty_vmap():
    chex.assert_shape(
        jax.vmap(jsm.softmin, (None, 0))(np.ones((3000, 100)), jnp.zeros(0)), (0, 3000)
    )


@pytest.mark.slow_except("softmin")
@pytest.mark.parametrize("name", ["softmin", "calibrate"])
def test_vmap_over_large_input(name, rng):
    f, costs = FUNCTIONS[name], geometries.mixed(rng, 6000, 100).reshape(2, 3000, 100)
    values = np.float32([0.1, 0.3])
    assert_close(
        jax.vmap(f)(costs, values), np.stack([f(*x) for x in zip(costs, values, strict=True)])
    )
    assert_close(
        jax.vmap(f, (None, 0))(costs[0], values), np.stack([f(costs[0], t) for t in values])
    )


@pytest.mark.slow_except("softmin")
@every_function
def test_export_for_every_platform(f, rng):
    costs, value = geometries.mixed(rng, 3000, 100), np.float32(0.1)
    g = jax.jit(with_gradient(f))
    exported = jax.export.export(g, platforms=("cpu", "cuda", "tpu"))(costs, value)
    assert "callback" not in exported.mlir_module()
    assert "dot_general" not in exported.mlir_module()
    assert_close(exported.call(costs, value), g(costs, value))


@pytest.mark.slow_except("softmin", "calibrate")
@every_function
def test_export_with_a_symbolic_batch(f, rng):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: f(x, 0.1)))(shape)
    costs = geometries.mixed(rng, 30, 6)
    assert_close(exported.call(costs), f(costs, 0.1))


@pytest.mark.slow
def test_without_jit(rng):
    costs = geometries.mixed(rng, 12, 5)
    with jax.disable_jit():
        result = jsm.calibrate(costs, 0.1)
    assert_close(result, jsm.calibrate(costs, 0.1))


@pytest.mark.slow_except("threshold")
@every_function
def test_strict_promotion_and_nan_checks(f, rng):
    costs, weights = jnp.asarray(geometries.mixed(rng, 3000, 100)), jnp.arange(100.0)
    expected = f(costs, 0.1, weights=weights)
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(),
    ):
        value, _ = jax.value_and_grad(lambda x, t, w: f(x, t, weights=w).sum(), (0, 1, 2))(
            costs, 0.1, weights
        )
    assert_close(value, expected.sum())


@pytest.mark.slow_except("softmin", "threshold")
@every_function
def test_float32_stays_float32_when_float64_is_on(f, float64, rng):
    value, (gradient, _) = with_gradient(f)(geometries.mixed(rng, 3000, 100), 0.1)
    chex.assert_type([value, gradient], jnp.float32)


def test_new_values_compile_nothing(rng, caplog):
    costs = jnp.asarray(rng.random((31, 11)))

    def everything(value):
        for f in FUNCTIONS.values():
            f(costs, value)
        jsm.calibrate(costs, 0.1, 1 / (2 + value))
        jsm.coverage(costs, value, value)

    with jax.log_compiles():
        everything(0.25)
        assert "Compiling" in caplog.text
        caplog.clear()
        for value in (0.5, 3, np.float32(0.7), np.float64(1e-3)):
            everything(value)
    assert not caplog.records


@every_function
def test_new_values_trace_nothing_and_a_new_shape_does(f, rng, monkeypatch):
    costs = rng.random((12, 5), np.float32)
    first = f(costs, 0.05)
    # Every kernel's input passes this barrier, inside the library's own jit.
    never_traced = chex.assert_max_traces(jax.lax.optimization_barrier, n=0)
    monkeypatch.setattr(jax.lax, "optimization_barrier", never_traced)
    chex.clear_trace_counter()
    assert not np.array_equal(first, f(costs, 0.2))
    with pytest.raises(AssertionError, match="is traced > 0 times"):
        f(rng.random((13, 59), np.float32), 0.2)


class TestVariants(chex.TestCase):
    @chex.all_variants(with_pmap=False)
    def test_shapes_types_and_traced_values(self):
        costs = np.random.default_rng(0).random((12, 5), np.float32)
        for name, f in FUNCTIONS.items():
            variant = self.variant(f)
            results = [variant(costs, value) for value in (0.05, 0.2)]
            chex.assert_shape(results, () if name == "calibrate" else (12,))
            chex.assert_type(results, jnp.float32)
            assert not np.array_equal(*results)
            assert_close(results[0], f(costs, 0.05))
