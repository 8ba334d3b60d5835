"""The layer under vmap, on meshes, and inside shard_map and pmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

from jsoftmin import layer
from tests.layer.helpers import DEFAULT, RELATIVE, ROWS, assert_same, certify, draw, running, train


def two_devices(axis_type=AxisType.Explicit):
    return jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu"))


def uneven(rows=ROWS):
    """Costs whose two halves would calibrate very differently."""
    return draw(rows=rows) * np.repeat(np.float32([1, 5]), rows // 2)[:, None]


def test_a_vmap_over_instances_is_a_batch():
    def loss(costs):
        values, state = jax.vmap(train, out_axes=(0, None))(costs)
        return values.sum(), state

    costs = uneven()
    (total, state), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(costs)
    values, expected = train(costs)
    assert_same(state, expected)
    assert_allclose(total, values.sum(), rtol=1e-5)
    assert_allclose(gradient.sum(-1), 1, rtol=1e-5)


@pytest.mark.slow
def test_ensembles_and_independent_runs_stay_apart():
    costs, fresh = np.stack([draw(), 100 * draw()]), layer.init(DEFAULT)
    states = jax.jit(jax.vmap(train))(costs)[1]
    assert_allclose(states.inv_temp, running(draw()) / np.array([1, 100]), rtol=1e-3)
    assert layer.kind(DEFAULT, states) == ["running", "running"]
    members = jax.tree.map(lambda x: jnp.stack([x, x]), fresh)
    step = jax.jit(jax.vmap(lambda x, y: train(x, state=y)[1]))
    first, second = step(costs[:, 0], members).inv_temp
    assert_allclose(first / second, 100, rtol=1e-3)


@pytest.mark.slow
def test_a_named_vmap_pools_batches_and_their_gradients():
    costs = uneven().reshape(8, 8, -1)
    named = layer.configure(gradient="implicit", axis_name="batch")

    def loss(costs):
        call = jax.vmap(lambda x: train(x, named), out_axes=(0, None), axis_name="batch")
        values, state = call(costs)
        return values.sum(), state

    (total, state), gradient = jax.jit(jax.value_and_grad(loss, has_aux=True))(costs)
    assert_same(state, train(uneven(), RELATIVE)[1])
    # With λ moving, the output is homogeneous in the costs, and Euler's identity holds.
    assert_allclose(np.sum(gradient * costs), total, rtol=1e-4)
    with pytest.raises(ValueError, match="same axis_name"):
        jax.jit(jax.vmap(lambda x: train(x, layer.configure(gradient="implicit"))))(costs[0])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_costs_are_not_gathered_and_nothing_retraces(axis_type):
    mesh, costs, traces = two_devices(axis_type), uneven(16 * ROWS), []
    expected = jax.jit(train)(costs)[1]

    @jax.jit
    def step(state, costs):
        traces.append(1)
        return train(costs, state=state)[1]

    with jax.set_mesh(mesh):
        fresh = jax.device_put(layer.init(DEFAULT), NamedSharding(mesh, P()))
        sharded = jax.device_put(costs, NamedSharding(mesh, P("x")))
        state = step(fresh, sharded)
        assert step(state, sharded).inv_temp.sharding.is_fully_replicated
        assert "all-gather" not in step.lower(fresh, sharded).compile().as_text()
    assert_same(state, expected)
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [DEFAULT, RELATIVE], ids=["annealed", "rtol"])
def test_replicas_in_shard_map_agree_without_being_told(chosen):
    def replica(state, costs, held_out):
        state = train(costs, chosen, state)[1]
        return certify(held_out, chosen, state)

    costs = uneven(16 * ROWS)
    mapped = jax.shard_map(
        replica, mesh=two_devices(), in_specs=(P(), P("x"), P("x")), out_specs=P()
    )
    shards = (jax.device_put(x, NamedSharding(two_devices(), P("x"))) for x in (costs, uneven()))
    result, state = jax.jit(mapped)(layer.init(DEFAULT), *shards)
    expected = certify(uneven(), chosen, train(costs, chosen)[1])
    assert_same(result, expected[0])
    assert_same(state, expected[1])


@pytest.mark.slow
def test_pmap_must_be_told():
    def replicas(chosen):
        step = jax.pmap(lambda x: train(x, chosen)[1], "x", devices=jax.devices("cpu"))
        return step(uneven().reshape(2, ROWS // 2, -1))

    found = replicas(layer.configure(axis_name="x")).inv_temp
    assert_allclose(found, [train(uneven())[1].inv_temp] * 2, rtol=1e-5)
    with pytest.raises(ValueError, match="axis_name="):
        replicas(DEFAULT)
