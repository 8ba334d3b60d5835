from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests.layer.helpers import assert_same, draw, train

eqx = pytest.importorskip("equinox", exc_type=ImportError)

from jsoftmin.equinox import SoftMin  # noqa: E402

FIXTURES = Path(__file__).parent / "fixtures"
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
    assert softmin.inv_temp(state) == train(draw())[1].inv_temp
    met = jsm.relaxation_error(draw(2), result.inv_temp) <= softmin.tolerance(None, state)
    assert (softmin.kind(state), softmin.coverage(draw(2), state)) == ("certified", met.mean())
    assert softmin.kind(softmin(draw(), state)[1]) == "running"
    assert not jax.tree.leaves(eqx.filter(softmin, eqx.is_array))


def test_per_example_vmap_in_a_sequential_model_never_retraces():
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)([eqx.nn.Identity(), SoftMin()])
    traces = []

    @eqx.filter_jit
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


@pytest.mark.parametrize(
    ("name", "kind", "inv_temp"),
    [("layer.eqx", "unverified", 11.357675), ("layer_v2.eqx", "certified", 1.9049084)],
)
def test_the_stored_checkpoints_still_load(name, kind, inv_temp):
    softmin, state = eqx.tree_deserialise_leaves(FIXTURES / name, make())
    assert softmin.kind(state) == kind
    values, _ = softmin(draw(), state, inference=True)
    assert_allclose(values, jsm.softmin(draw(), inv_temp), atol=1e-6)
    values, state = softmin(draw(1), state)
    assert np.isfinite(values).all()
    assert (softmin.kind(state), state.get(softmin.index).version) == ("running", 2)


def test_the_stored_certificates_keep_their_meaning():
    softmin, state = eqx.tree_deserialise_leaves(FIXTURES / "layer_v2.eqx", make())
    assert_allclose(softmin.tolerance(None, state), 1.0074031, rtol=1e-6)
    for rtol, kind in (0.1, "certified"), (0.2, "unverified"):
        like = make(tol=0.25, rtol=rtol)
        softmin, state = eqx.tree_deserialise_leaves(FIXTURES / "layer_v2_tol.eqx", like)
        assert softmin.kind(state) == kind
