"""Which rtol trains best, and how noisy each gradient through the temperature is.

Run it as ``python -m benchmarks.layer_trials``. It needs scikit-learn.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits
from tabulate import tabulate

from jsoftmin import layer

RTOLS = [0.01, 0.03, 0.1, 0.2, 0.25, 0.3, 0.5]
GRADIENT_TASKS = ["digits, lower half", "digits, k-means", "four branches", "blobs, k-means"]
SEEDS, STEPS, BATCH, HIDDEN, TRAINING_ROWS = 6, 600, 64, 32, 1200


class Task(NamedTuple):
    """Each head predicts y from x. With no x, the heads are the centres of k-means."""

    x: np.ndarray
    y: np.ndarray
    heads: int
    rate: float
    starts_on_data: bool = False

    def init(self, key):
        first, second, third = jax.random.split(key, 3)
        inputs, outputs = self.x.shape[1], self.heads * self.y.shape[1]
        on_data = jax.random.choice(third, self.y[:TRAINING_ROWS], (self.heads,), replace=False)
        return (
            jax.random.normal(first, (inputs, HIDDEN)) / max(inputs, 1) ** 0.5,
            0.1 * jax.random.normal(second, (HIDDEN, outputs)) / HIDDEN**0.5,
            on_data.ravel() if self.starts_on_data else 0.1 * jax.random.normal(third, (outputs,)),
        )

    def costs(self, params, rows):
        x, y = jnp.asarray(self.x, "float32")[rows], jnp.asarray(self.y, "float32")[rows]
        guesses = jnp.tanh(x @ params[0]) @ params[1] + params[2] if x.size else params[2]
        return jnp.square(guesses.reshape(-1, self.heads, y.shape[1]) - y[:, None]).mean(-1)


def tasks():
    rng = np.random.default_rng(0)
    digits = rng.permutation(load_digits().data) / 16
    size, nothing = len(digits), np.zeros((len(digits), 0))
    x = rng.uniform(-1, 1, (size, 2))
    branches = np.sin(2 * x[:, :1]) + rng.choice([-2, 0, 1, 3], (size, 1)) * (1 + x[:, 1:] / 2)
    blobs = rng.normal(0, 2, (16, 4))[rng.integers(16, size=size)] + rng.normal(4, 0.3, (size, 4))
    return {
        "digits, lower half": Task(digits[:, :32], digits[:, 32:], 8, 1e-2),
        "digits, lower half, 2 heads": Task(digits[:, :32], digits[:, 32:], 2, 1e-2),
        "digits, k-means": Task(nothing, digits, 16, 2e-2),
        "digits, 40-means from data points": Task(nothing, digits, 40, 2e-2, True),
        "four branches": Task(x, branches + rng.normal(0, 0.1, (size, 1)), 4, 3e-2),
        "blobs, k-means": Task(nothing, blobs, 16, 1e-1),
        "blobs, k-means from data points": Task(nothing, blobs, 16, 1e-1, True),
        "blobs, 48-means from data points": Task(nothing, blobs, 48, 1e-1, True),
    }


def train(task: Task, reduce: Callable, state, seed, steps=STEPS):
    """Adam on the mean of ``reduce(state, costs)``, which also returns the next state."""
    optimizer = optax.adam(optax.cosine_decay_schedule(task.rate, STEPS))
    start, order = jax.random.split(jax.random.key(seed))

    def loss(params, state, rows):
        values, state = reduce(state, task.costs(params, rows))
        return values.mean(), state

    def step(carry, rows):
        params, moments, state = carry
        grads, state = jax.grad(loss, has_aux=True)(params, state, rows)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, state), None

    params, batches = task.init(start), jax.random.randint(order, (steps, BATCH), 0, TRAINING_ROWS)
    return jax.lax.scan(step, (params, optimizer.init(params), state), batches)[0][0]


def train_layer(task, seed, steps=STEPS, **options):
    settings = layer.configure(**options)

    def reduce(state, costs):
        return layer.apply(settings, state, costs, training=True)

    return train(task, reduce, layer.init(settings), seed, steps)


def held_out_loss(task, params):
    return task.costs(params, slice(TRAINING_ROWS, None)).min(-1).mean()


def over_seeds(function):
    """The mean over the seeds, as a function of the other arguments."""
    jitted = jax.jit(function)
    return lambda *arguments: np.mean([jitted(seed, *arguments) for seed in range(SEEDS)])


def tolerance_row(task):
    """The best head's held-out loss, as a multiple of that after training on the hard minimum."""
    hard = over_seeds(
        lambda seed: held_out_loss(task, train(task, lambda _, x: (x.min(-1), None), None, seed))
    )()
    soft = over_seeds(lambda seed, rtol: held_out_loss(task, train_layer(task, seed, rtol=rtol)))
    return {str(rtol): soft(rtol) / hard for rtol in RTOLS}


def gradient_row(task, batch=256, draws=256):
    """Against "stop": the variance of a batch's gradient early in training, and the final loss."""
    params = jax.jit(lambda: train_layer(task, 0, STEPS // 6))()
    batches = jax.random.randint(jax.random.key(1), (draws, batch), 0, TRAINING_ROWS)

    def gradients(gradient):
        settings = layer.configure(gradient=gradient)

        def loss(params, rows):
            costs = task.costs(params, rows)
            return layer.apply(settings, layer.init(settings), costs, training=True)[0].mean()

        return np.array(jax.lax.map(lambda x: ravel_pytree(jax.grad(loss)(params, x))[0], batches))

    variance = {x: gradients(x).var(0).sum() for x in ("stop", "implicit", "smooth")}
    loss = {x: final_loss(task, x) for x in variance}
    return {
        f"{name}, {x}": found[x] / found["stop"]
        for name, found in (("variance", variance), ("loss", loss))
        for x in ("implicit", "smooth")
    }


def final_loss(task, gradient):
    return over_seeds(
        lambda seed: held_out_loss(task, train_layer(task, seed, gradient=gradient))
    )()


def main():
    every = tasks()
    tables = ("rtol", tolerance_row, every), ("gradient", gradient_row, GRADIENT_TASKS)
    for title, row, names in tables:
        rows = [{"task": name, **row(every[name])} for name in names]
        print(f"\n### {title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}", flush=True)


if __name__ == "__main__":
    main()
