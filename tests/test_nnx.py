import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jsoftmin as jsm
from tests.layer.helpers import RELATIVE, assert_same, draw, train

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
ocp = pytest.importorskip("orbax.checkpoint", exc_type=ImportError)

from jsoftmin.nnx import SoftMin, TemperatureStat  # noqa: E402

FIXTURES = Path(__file__).parent / "fixtures"


class Model(nnx.Module):
    def __init__(self, **options):
        self.gain = nnx.Param(jax.numpy.ones((), np.float32))
        self.softmin = SoftMin(**options)

    def __call__(self, costs):
        return self.softmin(self.gain[...] * costs)


def restore(path, *filters):
    model = Model()
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(model, checkpointer.restore(path, nnx.state(model, *filters)))
    model.eval()
    return model


def test_train_eval_and_view():
    softmin = SoftMin()
    assert_array_equal(softmin(draw()), train(draw())[0])
    trained = softmin.inv_temp
    nnx.view(softmin, use_running_average=True)(5 * draw())
    softmin(5 * draw(), use_running_average=True)
    softmin.eval()
    assert_allclose(softmin(5 * draw()), jsm.softmin(5 * draw(), trained), atol=1e-6)
    assert (softmin.kind, softmin.inv_temp) == ("running", trained)
    assert softmin.calibrate(draw(1)).inv_temp == softmin.inv_temp == trained
    met = jsm.relaxation_error(draw(2), softmin.inv_temp) <= softmin.tolerance()
    assert (softmin.kind, softmin.coverage(draw(2))) == ("certified", met.mean())
    softmin.train()
    softmin(5 * draw())
    assert softmin.kind == "running"
    assert softmin.inv_temp < trained


def test_it_passes_on_masks_and_priors():
    options = {"weights": np.arange(1.0, 9), "where": draw(1) < 1}
    softmin = SoftMin(inv_temp=2.0, output="weights", maximize=True)
    expected = jsm.gibbs_weights(draw(), 2.0, maximize=True, **options)
    assert_allclose(softmin(draw(), **options), expected, atol=1e-6)


def test_weight_decay_misses_the_temperature_and_per_example_vmap_never_retraces():
    model, traces = Model(), []
    optimizer = nnx.Optimizer(model, optax.adamw(0.1, weight_decay=1.0), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, costs):
        traces.append(1)
        each = nnx.vmap(Model.__call__, in_axes=(None, 0))
        optimizer.update(model, nnx.grad(lambda model: each(model, costs).mean())(model))

    for seed in range(3):
        expected = train(model.gain[...] * draw(seed), state=model.softmin.state)[1].inv_temp
        step(model, optimizer, draw(seed))
        assert_allclose(model.softmin.inv_temp, expected, rtol=1e-3)
    assert len(traces) == 1
    assert not jax.tree.leaves(nnx.state(model.softmin, nnx.Param))


def test_a_learned_temperature_is_a_parameter():
    softmin = SoftMin(temperature="learned", inv_temp=2.0)
    assert nnx.grad(lambda softmin: softmin(draw()).mean())(softmin)["log_inv_temp"][...] < 0
    assert softmin.inv_temp == 2
    assert_allclose(softmin.state.inv_temp, train(draw(), RELATIVE)[1].inv_temp, rtol=1e-5)


def test_orbax_round_trip_and_parameters_alone(tmp_path):
    model = Model()
    model(draw())
    model.softmin.calibrate(draw(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "all", nnx.state(model))
        checkpointer.save(tmp_path / "parameters", nnx.state(model, nnx.Param))
    assert_same(restore(tmp_path / "all").softmin.state, model.softmin.state)
    bare = restore(tmp_path / "parameters", nnx.Param)
    with pytest.raises(ValueError, match="restore its state too"):
        bare(draw())
    assert np.isnan(nnx.jit(Model.__call__)(bare, draw())).all()
    assert len(jax.tree.leaves(nnx.state(model, TemperatureStat))) == len(model.softmin.state)


@pytest.mark.parametrize(
    ("name", "kind", "inv_temp"),
    [("layer_orbax", "unverified", 11.357675), ("layer_orbax_v2", "certified", 1.9049084)],
)
def test_the_stored_checkpoints_still_load(name, kind, inv_temp):
    model = restore(FIXTURES / name)
    assert model.softmin.kind == kind
    assert_allclose(model(draw()), jsm.softmin(draw(), inv_temp), atol=1e-6)
    assert_allclose(model.softmin.calibrate(draw(1)).inv_temp, inv_temp, rtol=1e-6)
    assert (model.softmin.kind, model.softmin.state.version) == ("certified", 2)
    model.train()
    assert np.isfinite(model(draw(1))).all()


def test_it_converts_to_linen():
    module = nnx.bridge.to_linen(SoftMin, anneal_steps=800)
    variables = module.init(jax.random.key(0), np.zeros_like(draw()))
    values, variables = module.apply(variables, draw(), mutable=["TemperatureStat"])
    assert_array_equal(values, train(draw())[0])
    frozen = module.apply(variables, draw(), use_running_average=True)
    assert_allclose(frozen, values, atol=1e-6)


def test_the_examples_in_the_docs(capsys):
    # They have a fence of their own, as NNX does not import under every supported JAX.
    page = (Path(__file__).parents[1] / "docs" / "layers.md").read_text("utf-8")
    examples = re.findall(r"```py\n(.*?)```\s*```text\n(.*?)```", page, re.DOTALL)
    assert examples
    for code, output in examples:
        exec(code, {})
        assert capsys.readouterr().out == output
