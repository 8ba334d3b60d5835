import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import jsoftmin as jsm

X = np.ones((4, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jsm.softmin(X, -1), ValueError, "inv_temp must be at least 0.*got -1"),
        (lambda: jsm.softmin(X, jnp.array([1, 1, nan, 1])), ValueError, r"got nan at index \[2\]"),
        (lambda: jsm.softmin(X, np.ones((4, 1))), ValueError, r"inv_temp has shape \(4, 1\)"),
        (lambda: jsm.softmin(X, 1j), TypeError, "inv_temp must hold real numbers"),
        (lambda: jsm.softmin(X, None), TypeError, "inv_temp must hold real numbers.*None"),
        (lambda: jsm.softmin(X + 1j, 1), TypeError, "costs must hold real numbers, got complex"),
        (lambda: jsm.softmin(["a"], 1), TypeError, "costs must hold real numbers"),
        (lambda: jsm.softmin([[1], [1, 2]], 1), ValueError, "costs must be rectangular"),
        (lambda: jsm.softmin([1e300], 1), ValueError, "costs holds finite values too large"),
        (lambda: jsm.softmin(np.ma.array([1.0]), 1), TypeError, "costs holds a masked array"),
        (lambda: jsm.softmin(1.0, 1), ValueError, "costs is a single number.*come before"),
        (lambda: jsm.softmin(X, 1, axis=2), ValueError, "axis=2 is not an axis"),
        (lambda: jsm.softmin(X, 1, axis=1.0), TypeError, "axis must be a static integer"),
        (lambda: jsm.softmin(list(np.ma.masked_equal(X, 0)), 1), TypeError, "masked array"),
        (lambda: jsm.softmin(X, 1, where=[1, 0, 1]), TypeError, "where must be Boolean"),
        (lambda: jsm.softmin(X, 1, where=[True] * 4), ValueError, r"where has shape \(4,\)"),
        (lambda: jsm.softmin(X, 1, weights=[1] * 4), ValueError, r"weights has shape \(4,\)"),
        (lambda: jsm.softmin(X, 1, weights=X.T), ValueError, r"weights has shape \(3, 4\)"),
        (lambda: jsm.softmin(X, 1, weights=[1, -2, 1]), ValueError, "weights must be.*got -2"),
        (lambda: jsm.softmin(X, 1, weights=[1, inf, 1]), ValueError, "weights must be.*got inf"),
        (lambda: jsm.softmin(X, 1, weights=[0, 0, 0]), ValueError, "weights are all 0"),
        (lambda: jsm.softmin(X, 1, weights=X, normalize=False), ValueError, "takes no weights"),
        (lambda: jsm.threshold(X), ValueError, "tol is required"),
        (lambda: jsm.threshold(X, 0), ValueError, "tol must be positive.*got 0"),
        (lambda: jsm.threshold(X, 1e-50), ValueError, "tol must be positive.*got 1e-50"),
        (lambda: jsm.threshold(X, 1, criterion="x"), ValueError, "criterion must be.*'x'"),
        (lambda: jsm.calibrate(X, 1, 90), ValueError, "alpha must lie.*got 90"),
        (lambda: jsm.calibrate(X, 1, nan), ValueError, "alpha must lie.*got nan"),
        (lambda: jsm.calibrate(X, 1, [0.1, 2]), ValueError, "alpha must lie.*got 2"),
        (lambda: jsm.coverage(X, 1, -1), ValueError, "tol must be positive"),
        (lambda: jsm.conformal_rank(-1, 0.1), ValueError, "n must be at least 0, got -1"),
        (lambda: jsm.conformal_rank(2.5, 0.1), TypeError, "n must hold integers"),
        (lambda: jax.jit(lambda x: jsm.softmin(x, -1))(X), ValueError, "inv_temp must be"),
    ],
)
def test_nonsense_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_calibration_is_not_read_as_five_temperatures(transform):
    result = jsm.Calibration(*jnp.ones(5))
    with pytest.raises(TypeError, match=r"inv_temp is a whole Calibration. Pass its \.inv_temp"):
        transform(jsm.softmin)(np.ones((5, 3), np.float32), result)


def test_a_data_frame_with_labels_is_told_how_to_convert():
    class Frame(list):
        select_dtypes = None

    with pytest.raises(TypeError, match=r"got object: a DataFrame.*to_numpy\(float\)"):
        jsm.softmin(Frame([[1.0, None]]), 1)


def test_too_many_instances_are_refused_before_any_work():
    with pytest.raises(ValueError, match="At most 2,147,483,646 instances"):
        jax.eval_shape(jsm.calibrate, jax.ShapeDtypeStruct((2**16, 2**15, 2), np.float32), 0.1)


def test_a_masked_weight_may_be_anything():
    assert jsm.softmin([1, 2, 3], 0, weights=[1, 1, nan], where=[True, True, False]) == 1.5


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_weights_outside_the_range_of_float32(scale):
    costs, weights = np.float32([[0, 4], [0, 4]]), np.array([[1, 3], [scale, 3 * scale]])
    assert_allclose(jsm.softmin(costs, 0, weights=weights), 3, 1e-6)
    assert_allclose(jsm.softmin(costs.T, 0, weights=weights[1], axis=0), 3, 1e-6)
    with jax.enable_x64():
        assert_allclose(jax.jit(lambda w: jsm.softmin(costs, 0, weights=w))(weights), 3, 1e-6)


def test_only_the_weights_present_set_their_scale():
    where = np.array([True, True, False])
    for weights in (np.exp([-200.0, -200, 0]), np.array([1, 1, 1e300]), np.float32([1e-39] * 3)):
        assert_allclose(jsm.softmin([0, 1, 2], 1, weights=weights, where=where), 0.379885, 5e-6)


@pytest.mark.parametrize("offset", [1e8, -1e15, 2**62, np.int32(2**30), np.uint64(2**63)])
@pytest.mark.parametrize("maximize", [False, True])
def test_an_offset_that_float32_would_swallow(offset, maximize):
    small = np.array([[0, 1, 3], [2, 0, 9]] * 10, np.asarray(offset).dtype)
    costs, where = small + offset, np.array([True, True, False])
    costs[:, 2] = 0  # Far from the others, and not to be measured from.
    for options in {"where": where}, {"weights": [1, 2, 0]}:
        options["maximize"] = maximize
        for f, value in (jsm.threshold, 0.1), (jsm.gibbs_weights, 2), (jsm.relaxation_error, 2):
            expected = f(np.float32(small), value, **options)
            assert expected.any()
            np.testing.assert_allclose(f(costs, value, **options), expected, 1e-6)
    expected = jsm.calibrate(np.float32(small), 0.1).inv_temp
    assert jsm.calibrate(small + offset, 0.1).inv_temp == expected
    np.testing.assert_allclose(
        jsm.calibrate_batches([small + offset], 0.1).inv_temp, expected, 1e-5
    )
    np.testing.assert_allclose(jsm.softmin(small + offset, 2), float(offset), 1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_offset_costs_nothing_under_a_traced_mask_or_prior(sign):
    costs, kept = sign * np.array([0, 1e9, 1e9 + 1, np.inf]), np.arange(4) > 0

    @jax.jit
    def weights(kept):
        options = {"where": kept}, {"weights": 1.0 * kept}
        return [jsm.gibbs_weights(costs, 1.0, maximize=sign < 0, **x) for x in options]

    np.testing.assert_allclose(weights(kept), [[0, 0.7310586, 0.2689414, 0]] * 2, 1e-6)
