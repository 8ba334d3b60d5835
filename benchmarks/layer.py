"""The layer against a fixed temperature: a training step of an MLP, and a call in eval."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jsoftmin as jsm
from benchmarks import timing
from jsoftmin import layer

# Layer widths, heads and batch size. Each head predicts TARGETS numbers.
MODELS = [
    ((64, 256, 256), 8, 256),
    ((64, 256, 256), 8, 2048),
    ((64, 256, 256), 8, 32),
    ((64, 64), 8, 128),
]
EVAL_SHAPES = [(256, 8), (100_003, 8), (4001, 1000)]
TARGETS = 4


def head_costs(params, x, y):
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    guesses = (x @ params[-1][0] + params[-1][1]).reshape(len(x), -1, y.shape[-1])
    return jnp.square(guesses - y[:, None]).mean(-1)


def _stepper(settings, params, x, y, traces):
    """A call that takes one more Adam step each time."""
    optimizer = optax.adam(1e-5)

    def loss(params, state, x, y):
        values, state = layer.apply(settings, state, head_costs(params, x, y), training=True)
        return values.mean(), state

    @functools.partial(jax.jit, donate_argnums=0)
    def step(carry, x, y):
        traces.append(settings)
        params, moments, state = carry
        grads, state = jax.grad(loss, has_aux=True)(params, state, x, y)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, state

    carry = jax.tree.map(jnp.array, (params, optimizer.init(params), layer.init(settings)))

    def call():
        nonlocal carry
        carry = step(carry, x, y)
        return carry

    return call


def _row(name, calls, retraces):
    jax.block_until_ready([call() for call in calls.values()])
    seconds = timing.race(calls)
    return {
        "input": name,
        "fixed ms": 1e3 * seconds["fixed"],
        **{f"{x} / fixed": seconds[x] / seconds["fixed"] for x in calls if x != "fixed"},
        "retraces": retraces(),
    }


def _training(widths, heads, batch):
    rng = np.random.default_rng(0)
    params = [
        (rng.standard_normal((m, n), np.float32) / m**0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise([*widths, heads * TARGETS])
    ]
    x, y = (jnp.asarray(rng.standard_normal((batch, n), np.float32)) for n in (widths[0], TARGETS))
    traces = []
    options = {"fixed": {"inv_temp": 10.0}, "layer": {}, "rtol": {"rtol": 0.2}}
    choices = {name: layer.configure(**x) for name, x in options.items()}
    calls = {name: _stepper(settings, params, x, y, traces) for name, settings in choices.items()}
    name = f"step, MLP {'-'.join(map(str, widths))}, {heads} heads, batch {batch}"
    return _row(name, calls, lambda: len(traces) - len(calls))


def _evaluation(shape):
    costs, settings, traces = jax.random.uniform(jax.random.key(0), shape), layer.configure(), []
    calibration, state = layer.calibrate(settings, layer.init(settings), costs[:256])

    @jax.jit
    def frozen(state, costs):
        traces.append(settings)
        return layer.apply(settings, state, costs, training=False)[0]

    calls = {
        "fixed": functools.partial(jax.jit(jsm.softmin), costs, calibration.inv_temp),
        "layer": functools.partial(frozen, state, costs),
    }
    return _row(f"eval, {shape[0]}x{shape[1]}", calls, lambda: len(traces) - 1)


def measure():
    yield from itertools.starmap(_training, MODELS)
    yield from map(_evaluation, EVAL_SHAPES)
