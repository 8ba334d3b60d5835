import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jsoftmin as jsm
import jsoftmin.equinox
from jsoftmin import layer
from jsoftmin.optax import anneal_to_calibrated, keep_calibrated


def calibration(inv_temp, worst_case=np.inf):
    return jsm.Calibration(*map(np.asarray, (inv_temp, worst_case, 18, 19, False)))


def stepper(optimizer):
    """A jitted step whose gradient pushes every parameter down."""

    @jax.jit
    def step(params, state, **extra):
        updates, state = optimizer.update(
            jax.tree.map(jnp.ones_like, params), state, params, **extra
        )
        return optax.apply_updates(params, updates), state

    return step


def descend(optimizer, params, steps=1, **extra):
    step, state = stepper(optimizer), optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state, **extra)
    return params


def floored(*arguments, **options):
    return optax.chain(optax.sgd(100.0), keep_calibrated(*arguments, **options))


def leaves(value=5.0):
    return {name: np.float32(value) for name in ("inv_temp", "log_inv_temp", "w")}


@pytest.mark.optimized
@pytest.mark.parametrize(
    "types",
    [
        ("float32", "float32", "float32"),
        ("float64", "float64", "float64"),
        ("float32", "float32", "float64"),
        ("bfloat16", "bfloat16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("float16", "float16", "float32"),
    ],
    ids="-".join,
)
def test_the_floor_holds_exactly_and_no_more_is_changed(rng, types):
    of_params, of_updates, of_floor = map(jnp.dtype, types)
    floor, start = np.exp(rng.uniform(-7, 7, (2, 4096)))
    floor, start = floor.astype(of_floor), {"inv_temp": start, "log_inv_temp": np.log(start)}
    params = {name: x.astype(of_params) for name, x in start.items()}
    aims = {"inv_temp": floor, "log_inv_temp": np.log(floor)}
    # Many of these land within a rounding error of the floor.
    miss = rng.normal(size=4096) * 10 ** rng.uniform(-18, 1, 4096)
    updates = {name: (aims[name] - start[name] + miss).astype(of_updates) for name in params}
    transform = keep_calibrated()

    @jax.jit
    def step(params, updates, floor):
        updates, _ = transform.update(updates, transform.init(params), params, calibrated=floor)
        return updates, optax.apply_updates(params, updates)

    with jax.enable_x64("float64" in types):
        bounded, after = jax.device_get(step(params, updates, floor))
        exponent = after["log_inv_temp"].astype(jnp.promote_types(of_params, "float32"))
        assert np.all(np.asarray(jnp.exp(exponent)) >= floor)
    assert np.all(np.exp(exponent.astype(np.longdouble)) >= floor)
    assert np.all(after["inv_temp"].astype(np.float64) >= floor)
    eps = max(float(jnp.finfo(x).eps) for x in (of_params, of_updates))
    for name, aim in aims.items():
        assert bounded[name].dtype == of_updates
        before, asked, got = (x[name].astype(np.float64) for x in (params, updates, bounded))
        slack = 8 * eps * (np.abs(aim) + np.abs(before) + (name != "inv_temp"))
        assert np.all(got >= asked)
        assert np.all((got == asked) | (before + got <= aim + slack))


def by_label(params):
    return {name: "rest" if name == "w" else "temperature" for name in params}


ADAMW = optax.adamw(0.5, weight_decay=0.1)
WRAPPED = {
    "chain": optax.chain(optax.clip_by_global_norm(9.0), ADAMW, keep_calibrated()),
    "masked": optax.chain(
        ADAMW, optax.masked(keep_calibrated(), lambda params: {k: k != "w" for k in params})
    ),
    "partition": optax.partition(
        {"rest": ADAMW, "temperature": optax.chain(ADAMW, keep_calibrated())}, by_label
    ),
    "inject": optax.inject_hyperparams(
        lambda rate: optax.chain(optax.sgd(rate), keep_calibrated())
    )(0.5),
    "multi_steps": optax.MultiSteps(optax.chain(ADAMW, keep_calibrated()), 2),
    "apply_if_finite": optax.apply_if_finite(optax.chain(ADAMW, keep_calibrated()), 3),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_composes_with_optax(name):
    after = descend(WRAPPED[name], leaves(), 40, calibrated=calibration(2.0), value=1.0)
    assert 2 <= after["inv_temp"] < 2.00001
    assert 2 <= jnp.exp(after["log_inv_temp"]) < 2.00001
    assert after["w"] < -1


def test_a_fixed_floor_can_be_overridden_or_scheduled():
    assert isinstance(keep_calibrated(), optax.GradientTransformationExtraArgs)
    assert descend(floored(calibration(2.0)), leaves())["inv_temp"] == 2
    assert descend(floored(2.0), leaves(), calibrated=1)["inv_temp"] == 1
    rising = optax.inject_hyperparams(keep_calibrated)(anneal_to_calibrated(8.0, 2))
    assert descend(optax.chain(optax.sgd(100.0), rising), leaves(), 3)["inv_temp"] == 8


@pytest.mark.parametrize(
    "floors",
    [
        {"a": 2.0, "b": [calibration(3.0), np.array([4.0, 6.0])]},
        {"a.inv_temp": 2.0, "a": 1.0, "b": 3.0, "b.1": np.array([4.0, 6.0]), "unused": 9.0},
    ],
    ids=["nested", "dotted"],
)
def test_each_layer_has_its_floor(floors):
    after = descend(floored(), {"a": leaves(), "b": [leaves(), leaves([5, 5])]}, calibrated=floors)
    layers = [after["a"], *after["b"]]
    assert [x["inv_temp"].tolist() for x in layers] == [2, 3, [4, 6]]
    np.testing.assert_allclose(np.exp(layers[2]["log_inv_temp"]), [4, 6], rtol=1e-5)


def test_a_layer_state_is_a_floor():
    state = layer.init(layer.configure())._replace(inv_temp=np.float32(2))
    assert descend(floored(state), leaves())["inv_temp"] == 2
    whole = {"a": {"stats": state._asdict(), "log_inv_temp": 9.0}, "b": 3.0, "kernel": -1.0}
    after = descend(floored(whole), {"a": leaves(), "b": leaves()})
    found = [np.exp(after[name]["log_inv_temp"]) for name in "ab"]
    np.testing.assert_allclose(found, [2, 3], rtol=1e-5)


# The loss is minus the soft-min, so it always asks for a lower λ.
COSTS = np.random.default_rng(0).random((32, 4), np.float32)
LEARNED = {"temperature": "learned", "inv_temp": 100.0, "window": 32}
TOLS = {"tight": 0.1, "loose": 0.3}


def assert_on_the_floor(inv_temp, floor):
    assert 0 < floor <= inv_temp < floor * 1.00001


def test_with_nnx_layers():
    # Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jsoftmin.nnx import SoftMin, TemperatureStat

    model = nnx.Dict({x: SoftMin(rtol=TOLS[x], **LEARNED) for x in TOLS})
    optimizer = nnx.Optimizer(model, WRAPPED["chain"], wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(lambda model: -sum(model[x](COSTS).sum() for x in TOLS))(model)
        optimizer.update(model, grads, calibrated=nnx.state(model, TemperatureStat))

    for _ in range(12):
        step(model, optimizer)
        assert all(model[x].inv_temp >= model[x].state.inv_temp for x in TOLS)
    assert model["tight"].inv_temp > 2 * model["loose"].inv_temp
    for name in TOLS:
        assert_on_the_floor(model[name].inv_temp, model[name].state.inv_temp)


def test_with_an_equinox_layer():
    model, state = eqx.nn.make_with_state(jsoftmin.equinox.SoftMin)(rtol=0.1, **LEARNED)
    optimizer = WRAPPED["chain"]

    def loss(model, state):
        values, state = model(COSTS, state)
        return -values.sum(), state

    @eqx.filter_jit
    def step(model, state, opt_state):
        grads, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        params, floor = eqx.filter(model, eqx.is_array), state.get(model.index)
        updates, opt_state = optimizer.update(grads, opt_state, params, calibrated=floor)
        return eqx.apply_updates(model, updates), state, opt_state

    opt_state = optimizer.init(eqx.filter(model, eqx.is_array))
    for _ in range(12):
        model, state, opt_state = step(model, state, opt_state)
    assert_on_the_floor(model.inv_temp(state), state.get(model.index).inv_temp)


def test_other_names():
    after = descend(floored(2.0, name="w"), leaves())
    assert (after["w"], after["inv_temp"]) == (2, -95)
    after = descend(floored(2.0, name=["w"], log=True), leaves())
    np.testing.assert_allclose(after["w"], np.log(2), atol=1e-5)


def test_an_unusable_floor_leaves_the_last_in_force():
    optimizer, params = floored(), leaves()
    step, state = stepper(optimizer), optimizer.init(params)
    for floor, in_force in [(np.nan, 0), (0, 0), (3, 3), (np.inf, 3), (np.nan, 3), (-1, 3), (2, 2)]:
        params, state = step(params, state, calibrated=np.float32(floor))
        assert params["inv_temp"] == state[1].floors["log_inv_temp"] == in_force
        assert np.isfinite(params["log_inv_temp"])
        np.testing.assert_allclose(np.exp(params["log_inv_temp"]), in_force, atol=1e-4)
    assert state[1].num_rejected == 4
    assert descend(floored(np.nan), leaves())["inv_temp"] == 0
    assert descend(floored(), leaves(), calibrated=calibration(2.0, 0.0))["inv_temp"] == 0
    assert descend(floored(1e6), {"inv_temp": np.float16(5)})["inv_temp"] == 0


def test_a_floor_that_optax_rounds_is_not_lost():
    optimizer = optax.chain(optax.sgd(100.0), optax.inject_hyperparams(keep_calibrated)(20.05))
    after = descend(optimizer, {"inv_temp": jnp.bfloat16(30)})
    assert 20.05 <= float(after["inv_temp"]) < 20.2


def test_with_a_line_search():
    def loss(params, calibrated=None):  # The line search hands it every extra argument.
        return params["inv_temp"] ** 2

    optimizer, params = optax.chain(optax.lbfgs(), keep_calibrated()), {"inv_temp": jnp.float32(5)}
    value, grad = jax.value_and_grad(loss)(params)
    extra = {"value": value, "grad": grad, "value_fn": loss, "calibrated": 4.5}
    updates, _ = optimizer.update(grad, optimizer.init(params), params, **extra)
    assert optax.apply_updates(params, updates)["inv_temp"] == 4.5


def test_a_step_can_be_differentiated():
    def after(start):
        return descend(floored(2.0), {"inv_temp": start})["inv_temp"]

    assert jax.vmap(jax.grad(after))(jnp.array([5.0, 500.0])).tolist() == [0, 1]


def test_the_state_keeps_its_type_and_sharding():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    optimizer = floored()
    with jax.set_mesh(mesh):
        params = jax.device_put(leaves([5, 5]), NamedSharding(mesh, P("data")))
        before = params, optimizer.init(params)
        after = stepper(optimizer)(*before, calibrated=2.0)
    assert jax.tree.map(jax.typeof, before) == jax.tree.map(jax.typeof, after)
    assert after[0]["inv_temp"].tolist() == [2, 2]
    mapped = optax.tree_map_params(optimizer, lambda _: None, after[1])
    assert mapped[1].floors.keys() == {"inv_temp", "log_inv_temp"}


def test_refuses_misuse():
    params, transform = leaves(), keep_calibrated()
    state = transform.init(params)
    with pytest.raises(ValueError, match=r"no parameter named .* among \['dense.w'\]"):
        transform.init({"dense": {"w": 1.0}})
    with pytest.raises(TypeError, match="inv_temp must be a float"):
        transform.init({"inv_temp": 1})
    with pytest.raises(TypeError, match="name must be"):
        keep_calibrated(name=len)
    with pytest.raises(ValueError, match="needs params"):
        transform.update(params, state, calibrated=1.0)
    for floor, message in [
        (None, "has no floor"),
        ({"layer": 1.0}, r"no floor for inv_temp, only for \['layer'\]"),
        (-0.5, "calibrated must be at least 0.*-0.5"),
        (np.ones(3), r"calibrated has shape \(3,\)"),
        (calibration(2.0, 0.0), "largest λ allowed"),
        (layer.init(layer.configure(tol=0.1, criterion="kl")), "largest λ allowed"),
    ]:
        with pytest.raises(ValueError, match=message):
            transform.update(params, state, params, calibrated=floor)


def test_the_schedule_is_geometric_and_ends_exactly(dtype, run):
    ends, steps = np.array([0, 1e-20, 0.37, 3e20, np.inf], dtype), np.arange(20)[:, None]

    def anneal(end, length, ratio, begin, step):
        schedule = anneal_to_calibrated(end, length, start_ratio=ratio, transition_begin=begin)
        return schedule(step)

    values = np.asarray(run(anneal, ends, 7, 0.01, 3, steps))
    shares = np.concatenate([[0.01] * 3, np.geomspace(0.01, 1, 8), [1] * 9])
    assert values.dtype == dtype
    np.testing.assert_allclose(values, shares[:, None] * ends, rtol=10 * np.finfo(dtype).eps)
    assert np.all(values[10:] == ends)
    sudden = np.asarray(run(anneal, ends, 0, 0.5, 3, steps))
    assert np.all(sudden == np.where(steps < 3, ends / 2, ends))


@pytest.mark.parametrize(
    "bad",
    [
        {"calibrated": -1.0},
        {"calibrated": np.nan},
        {"transition_steps": -1.0},
        {"start_ratio": 0.0},
        {"start_ratio": np.inf},
        {"transition_begin": -1.0},
    ],
    ids=str,
)
def test_the_schedule_refuses_nonsense(bad):
    good = {"calibrated": calibration(2.0), "transition_steps": 10}
    assert anneal_to_calibrated(**good)(2**31 - 1) == 2
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        anneal_to_calibrated(**good | bad)
    assert np.isnan(jax.jit(lambda bad: anneal_to_calibrated(**good | bad)(20))(bad))
