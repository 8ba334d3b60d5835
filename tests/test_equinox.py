from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests.layer.helpers import QUICK, assert_same, certify, draw, train

eqx = pytest.importorskip("equinox", exc_type=ImportError)

from jsoftmin.equinox import SoftMin  # noqa: E402

STORED_INV_TEMP = 11.357675
STORED = Path(__file__).parent / "fixtures" / "layer.eqx"
make = eqx.nn.make_with_state(SoftMin)


def test_training_and_inference():
    softmin, state = make()
    frozen = eqx.nn.inference_mode(softmin)
    with pytest.raises(ValueError, match="never calibrated"):
        frozen(draw(), state)
    values, state = softmin(draw(), state)
    assert_array_equal(values, train(draw())[0])
    result, state = softmin.calibrate(draw(1), state)
    values, state = frozen(5 * draw(), softmin(draw(), state, inference=True)[1])
    assert_allclose(values, jsm.softmin(5 * draw(), result.inv_temp), atol=1e-6)
    assert softmin.inv_temp(state) == certify(draw(1))[0].inv_temp
    met = jsm.relaxation_error(draw(2), result.inv_temp) <= softmin.tolerance(draw(2), state)
    assert (softmin.kind(state), softmin.coverage(draw(2), state)) == ("certified", met.mean())
    assert softmin.kind(softmin(draw(), state)[1]) == "running"
    assert not jax.tree.leaves(eqx.filter(softmin, eqx.is_array))


def test_per_example_vmap_in_a_sequential_model_never_retraces():
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([eqx.nn.Identity(), SoftMin()])
    traces = []

    @eqx.filter_jit(compiler_options=QUICK)
    def step(model, state, costs):
        traces.append(1)
        return jax.vmap(model, (0, None), (0, None))(costs, state)

    values, state = step(model, step(model, state, draw(1))[1], draw())
    expected = train(draw(), state=train(draw(1))[1])
    assert_allclose(values, expected[0], atol=1e-6)
    assert_same(state.get(model[1].index), expected[1])
    assert len(traces) == 1


def test_sharded_costs_with_a_state_that_is_not_on_the_mesh():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
    softmin, state = make()
    state = softmin(jax.device_put(draw(), jax.NamedSharding(mesh, jax.P("x"))), state)[1]
    assert_same(state.get(softmin.index), train(draw())[1])


def test_a_learned_temperature_is_a_parameter_and_masks_pass():
    softmin, state = make(temperature="learned", inv_temp=2.0, inference=True)
    options = {"weights": np.arange(1.0, 9), "where": draw(1) < 1}
    grads = eqx.filter_grad(lambda softmin: softmin(draw(), state, **options)[0].sum())(softmin)
    expected = jax.grad(lambda x: jsm.softmin(draw(), x, **options).sum())(2.0)
    assert_allclose(grads.log_inv_temp, 2 * expected, rtol=1e-5)


def test_serialisation_round_trip(tmp_path):
    softmin, state = make()
    state = softmin(draw(), state)[1]
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", (softmin, state))
    again, restored = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", make())
    assert_same(restored.get(again.index), train(draw())[1])


def test_the_stored_checkpoint_still_loads():
    softmin, state = eqx.tree_deserialise_leaves(STORED, make())
    assert softmin.kind(state) == "certified"
    values, _ = softmin(draw(), state, inference=True)
    assert_allclose(values, jsm.softmin(draw(), STORED_INV_TEMP), atol=1e-6)
    assert_allclose(softmin(draw(1), state)[0], train(draw(1))[0], atol=1e-6)
